"""DRDN's network: a backbone that all tasks share, and for each task its tokens and its head. It travels as arrays."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from wardround.model.drdn.blocks import LocalBlock, draw_weights, grid_places
from wardround.protocol.recipe import DrdnRecipe
from wardround.protocol.study import Study
from wardround.protocol.whole_network import WholeNetwork

# Training's logits are this many times the cosines. A served model's scale is fitted on held-out patients.
SCALE = 10.0
TOKEN_SPREAD = 0.02


class Backbone(nn.Module):
    def __init__(self, recipe: DrdnRecipe, size_px: int) -> None:
        super().__init__()
        self.patch_px, self.grid = recipe.patch_px, size_px // recipe.patch_px
        self.embedding = nn.Linear(3 * recipe.patch_px**2, recipe.width)
        self.positions = nn.Parameter(torch.zeros(self.grid**2, recipe.width))
        self.blocks = nn.ModuleList(LocalBlock(recipe.width, recipe.heads) for _ in range(recipe.depth))
        self.fusion = nn.Parameter(torch.zeros(recipe.token_layers))

    def cut(self, pictures: Tensor) -> Tensor:
        """[pictures, 3, size, size] from 0 to 255 to [pictures, patches, 3 * patch_px^2] from -2 to 2."""
        cells = pictures.reshape(-1, 3, self.grid, self.patch_px, self.grid, self.patch_px)
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2) / 63.75 - 2

    def enter(self, patches: Tensor) -> Tensor:
        return self.embedding(patches) + self.positions

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        """Entered patches and task `tokens` [layers, tasks, width] to [layers, pictures, tasks, width].

        The tokens are those of the last `layers` blocks.
        """
        places, outputs = grid_places(self.grid).to(x.device)[None], []
        for above, block in zip(range(len(self.blocks), 0, -1), self._blocks, strict=True):
            qkv = block.project(x)
            if above <= len(tokens):
                outputs.append(block.task_path(tokens[-above], qkv))
            if above > 1:
                x = block.patch_path(x, qkv, places)
        return torch.stack(outputs).float()

    def encode(self, patches: Tensor, kept: Tensor) -> Tensor:
        """[pictures, count, width] for the patches that `kept` [pictures, count] indexes. No task token takes part."""
        x = self.enter(patches).take_along_dim(kept[..., None], dim=1)
        places = grid_places(self.grid).to(x.device)[kept]
        for block in self._blocks:
            x = block.patch_path(x, block.project(x), places)
        return x

    def fuse(self, outputs: Tensor) -> Tensor:
        """[layers, ...] to their mean, under learned weights that sum to 1."""
        return (self.fusion.softmax(dim=0)[:, None, None, None] * outputs).sum(dim=0)

    @property
    def _blocks(self) -> list[LocalBlock]:
        return [block for block in self.blocks if isinstance(block, LocalBlock)]


class TaskNetwork(nn.Module):
    """A class's score is the cosine between its row of its task's head and that task's fused token.

    `tokens` holds [layers, width] for each task, and `heads` [its classes, inputs * width]. `label_ids` names the
    rows of all heads, in order.
    """

    def __init__(self, recipe: DrdnRecipe, size_px: int, inputs: int) -> None:
        super().__init__()
        self.recipe, self.inputs = recipe, inputs
        self.backbone = Backbone(recipe, size_px)
        self.tokens, self.heads = nn.ParameterList(), nn.ParameterList()
        self.label_ids: list[int] = []

    def draw_backbone(self, generator: Generator) -> None:
        draw_weights(self.backbone, generator)
        nn.init.normal_(self.backbone.positions, std=TOKEN_SPREAD, generator=generator)

    def add_task(self, generator: Generator) -> None:
        self.tokens.append(TOKEN_SPREAD * torch.randn(self.recipe.token_layers, self.recipe.width, generator=generator))
        self.heads.append(torch.empty(0, self.inputs * self.recipe.width))

    def add_classes(self, label_ids: Sequence[int], generator: Generator) -> None:
        """To the last task."""
        rows = F.normalize(torch.randn(len(label_ids), self.heads[-1].shape[1], generator=generator), dim=1)
        self.heads[-1] = nn.Parameter(torch.cat([self.heads[-1].detach(), rows]))
        self.label_ids += label_ids

    def forward(self, pixels: Tensor) -> Tensor:
        """[cases, inputs, views, 3, size, size] to the cosines [cases, classes]."""
        return self.cosines(self.embed(pixels))

    def embed(self, pixels: Tensor) -> Tensor:
        fused = self.backbone.fuse(self.token_outputs(self.backbone.cut(pixels.flatten(0, 2))))
        return join_tasks(fused.unflatten(0, pixels.shape[:3]))

    def token_outputs(self, patches: Tensor) -> Tensor:
        """[pictures, patches, pixels] to [layers, pictures, tasks, width]."""
        return self.backbone(self.backbone.enter(patches), self.stacked_tokens())

    def stacked_tokens(self) -> Tensor:
        return torch.stack(list(self.tokens), dim=1)

    def cosines(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return embeddings @ self.class_directions().T

    def class_directions(self) -> Tensor:
        """[classes, features]: zero outside the class's own task, and of a length that makes products cosines."""
        return torch.block_diag(*(F.normalize(head, dim=1) for head in self.heads)) * self.inputs**-0.5


def join_tasks(fused: Tensor) -> Tensor:
    """[cases, inputs, views, tasks, width] to [cases, tasks * inputs * width], in parts of length 1.

    Views are averaged. A new task only appends to the embedding.
    """
    return F.normalize(fused.mean(dim=2), dim=-1).transpose(1, 2).flatten(1)


def recipe_of(study: Study) -> DrdnRecipe:
    if not study.drdn:
        raise ValueError(f"The study {study.name} does not use DRDN.")
    return study.drdn


def empty_network(study: Study) -> TaskNetwork:
    """With no task, and a backbone that has yet to be drawn or loaded."""
    return TaskNetwork(recipe_of(study), study.size_px, len(study.inputs))


@torch.no_grad()
def pack(network: TaskNetwork) -> WholeNetwork:
    return WholeNetwork(
        backbone=flatten(network.backbone),
        tokens=torch.stack(list(network.tokens)).cpu().numpy(),
        heads=torch.cat(list(network.heads)).cpu().numpy(),
        classes=np.array(network.label_ids, np.int64),
        task_sizes=np.array([len(head) for head in network.heads], np.int64),
    )


def unpack(study: Study, weights: WholeNetwork) -> TaskNetwork:
    network = empty_network(study)
    unflatten(network.backbone, weights.backbone)
    network.tokens.extend(torch.tensor(each) for each in weights.tokens)
    network.heads.extend(torch.tensor(each) for each in np.split(weights.heads, weights.task_sizes.cumsum()[:-1]))
    network.label_ids = weights.classes.tolist()
    return network


def flatten(module: nn.Module) -> np.ndarray:
    """Its parameters in the order in which they are declared, which is therefore part of the stored format."""
    return parameters_to_vector(module.parameters()).detach().cpu().numpy()


def unflatten(module: nn.Module, values: np.ndarray) -> None:
    vector_to_parameters(torch.tensor(values), module.parameters())
    for weight in module.parameters():
        # As views of one vector they could not be saved in a checkpoint.
        weight.data = weight.data.clone()


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
