"""The network with all that only training needs: the decoder, the auxiliary heads, the teacher and the losses."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from wardround.model.drdn.blocks import Block, draw_weights
from wardround.model.drdn.network import SCALE, TOKEN_SPREAD, TaskNetwork, join_tasks
from wardround.protocol.recipe import DrdnRecipe

TEMPERATURE = 2.0
# A blank patch, as around most scans, has no variance to divide by.
_VARIANCE_FLOOR = 1e-4


class Decoder(nn.Module):
    """Masked reconstruction: one block over the visible patches and a learned token for each masked place.

    It reads the backbone's patch path alone, so its gradient reaches no token and no head.
    """

    def __init__(self, recipe: DrdnRecipe, size_px: int) -> None:
        super().__init__()
        self.mask_tokens = nn.Parameter(torch.zeros((size_px // recipe.patch_px) ** 2, recipe.width))
        self.block = Block(recipe.width, recipe.heads)
        self.norm = nn.LayerNorm(recipe.width)
        self.pixels = nn.Linear(recipe.width, 3 * recipe.patch_px**2)

    def draw(self, generator: Generator) -> None:
        draw_weights(self, generator)
        nn.init.normal_(self.mask_tokens, std=TOKEN_SPREAD, generator=generator)

    def forward(self, encoded: Tensor, masked: Tensor) -> Tensor:
        """[pictures, visible, width] to the pixels of the patches that `masked` [pictures, count] indexes."""
        x = self.block(torch.cat([encoded, nn.functional.embedding(masked, self.mask_tokens)], dim=1))
        return self.pixels(self.norm(x[:, encoded.shape[1] :])).float()


def choose_masks(pictures: int, patches: int, masked_share: float, generator: Generator) -> tuple[Tensor, Tensor]:
    """The indices of each picture's visible patches and of its masked ones. Neither is empty."""
    order = torch.rand(pictures, patches, generator=generator).argsort(dim=1)
    masked = min(max(round(masked_share * patches), 1), patches - 1)
    return order[:, masked:], order[:, :masked]


class Learner(nn.Module):
    """Grows `network` for those of `label_ids` that are new to it, and freezes the tokens and heads of old tasks.

    New classes open a task, or join the last one if it `is_open`. With no new class only the backbone learns.
    """

    def __init__(
        self, network: TaskNetwork, decoder: Decoder, label_ids: Sequence[int], is_open: bool, generator: Generator
    ) -> None:
        super().__init__()
        self.teacher = copy.deepcopy(network).requires_grad_(False) if network.label_ids else None
        self.network, self.decoder = network, decoder
        recipe, new = network.recipe, sorted(set(label_ids) - set(network.label_ids))
        is_open = bool(network.label_ids) and (is_open or recipe.task_tokens == "shared")
        if new and not is_open:
            network.add_task(generator)
        if new:
            network.add_classes(new, generator)
        old_tasks = len(network.tokens) - (bool(new) or is_open)
        for task in range(old_tasks):
            network.tokens[task].requires_grad_(False)
            network.heads[task].requires_grad_(False)
        self.old_classes = sum(len(network.heads[task]) for task in range(old_tasks))
        new_classes = len(network.label_ids) - self.old_classes
        helped = len(network.tokens) if self.old_classes and new_classes else 0
        self.auxiliary = nn.ModuleList(nn.Linear(network.inputs * recipe.width, 1 + new_classes) for _ in range(helped))
        draw_weights(self.auxiliary, generator)

    def forward(self, pixels: Tensor, columns: Tensor, log_prior: Tensor, generator: Generator) -> dict[str, Tensor]:
        """Each loss that applies, by name and with its weight.

        `pixels` is [cases, inputs, views, 3, size, size], `columns` [cases] indexes the network's classes, and
        `log_prior` is [classes].
        """
        network, recipe = self.network, self.network.recipe
        patches = network.backbone.cut(pixels.flatten(0, 2))
        outputs = network.token_outputs(patches)
        logits = SCALE * network.cosines(join_tasks(network.backbone.fuse(outputs).unflatten(0, pixels.shape[:3])))
        terms = {"classification": F.cross_entropy(logits + log_prior, columns)}
        if recipe.reconstruction_weight:
            terms["reconstruction"] = recipe.reconstruction_weight * self._reconstruction(patches, generator)
        if recipe.distillation_weight and self.teacher:
            terms["distillation"] = recipe.distillation_weight * distillation(logits, SCALE * self.teacher(pixels))
        if recipe.diversity_weight and self.auxiliary:
            last_layer = outputs[-1].unflatten(0, pixels.shape[:3])
            terms["diversity"] = recipe.diversity_weight * self._diversity(last_layer, columns)
        return terms

    def _reconstruction(self, patches: Tensor, generator: Generator) -> Tensor:
        masks = choose_masks(len(patches), patches.shape[1], self.network.recipe.masked_share, generator)
        visible, masked = (each.to(patches.device, non_blocking=True) for each in masks)
        predicted = self.decoder(self.network.backbone.encode(patches, visible), masked)
        return reconstruction(predicted, patches.take_along_dim(masked[..., None], dim=1))

    def _diversity(self, last_layer: Tensor, columns: Tensor) -> Tensor:
        by_task = join_tasks(last_layer).chunk(len(self.auxiliary), dim=1)
        logits = torch.stack([head(SCALE * each) for head, each in zip(self.auxiliary, by_task, strict=True)])
        return diversity(logits.float(), columns, self.old_classes)


def reconstruction(predicted: Tensor, patches: Tensor) -> Tensor:
    """The mean squared error against patches [..., pixels] that are each brought to mean 0 and variance 1."""
    return F.mse_loss(predicted, F.layer_norm(patches, patches.shape[-1:], eps=_VARIANCE_FLOOR))


def distillation(logits: Tensor, taught: Tensor) -> Tensor:
    """T^2 KL(teacher || student) at temperature T, over the teacher's classes, which are the first of `logits`."""
    student, teacher = (F.log_softmax(each / TEMPERATURE, dim=1) for each in (logits[:, : taught.shape[1]], taught))
    return TEMPERATURE**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def diversity(logits: Tensor, columns: Tensor, old_classes: int) -> Tensor:
    """Each task's auxiliary cross-entropy, averaged. `logits` is [tasks, cases, 1 + new classes].

    All `old_classes`, which are the first `columns` [cases], count as class 0.
    """
    targets = (columns - old_classes + 1).clamp(min=0)
    return F.cross_entropy(logits.flatten(0, 1), targets.repeat(len(logits)))
