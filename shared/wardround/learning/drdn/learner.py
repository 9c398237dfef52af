"""The network with all that only training needs: the decoder, the auxiliary heads, and the teacher."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from wardround.learning.drdn import losses
from wardround.learning.drdn.decoder import Decoder, choose_masks
from wardround.model.drdn.blocks import draw_weights
from wardround.model.drdn.network import SCALE, TaskNetwork, join_tasks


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
        if weight := recipe.reconstruction_weight:
            terms["reconstruction"] = weight * self._reconstruction(patches, generator)
        if (weight := recipe.distillation_weight) and self.teacher:
            terms["distillation"] = weight * losses.distillation(logits, SCALE * self.teacher(pixels))
        if (weight := recipe.diversity_weight) and self.auxiliary:
            terms["diversity"] = weight * self._diversity(outputs[-1].unflatten(0, pixels.shape[:3]), columns)
        return terms

    def _reconstruction(self, patches: Tensor, generator: Generator) -> Tensor:
        masks = choose_masks(len(patches), patches.shape[1], self.network.recipe.masked_share, generator)
        visible, masked = (each.to(patches.device, non_blocking=True) for each in masks)
        predicted = self.decoder(self.network.backbone.encode(patches, visible), masked)
        return losses.reconstruction(predicted, patches.take_along_dim(masked[..., None], dim=1))

    def _diversity(self, last_layer: Tensor, columns: Tensor) -> Tensor:
        by_task = join_tasks(last_layer).chunk(len(self.auxiliary), dim=1)
        logits = torch.stack([head(SCALE * each) for head, each in zip(self.auxiliary, by_task, strict=True)])
        return losses.diversity(logits.float(), columns, self.old_classes)
