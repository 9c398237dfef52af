"""A DRDN version at work. It computes in float32, so that every machine gives the same answer."""

import torch
from torch import Tensor

from wardround.model.device import best_device
from wardround.model.drdn.network import SCALE, join_tasks, unpack
from wardround.model.prototypes import Head, TrainedHead
from wardround.protocol.study import Study
from wardround.protocol.whole_network import WholeNetwork

_PATCHES_PER_BATCH = {"cpu": 1024, "cuda": 25_000}


class ServedNetwork:
    def __init__(self, study: Study, weights: WholeNetwork) -> None:
        self._device = best_device()
        self._network = unpack(study, weights).requires_grad_(False).to(self._device)

    def cases_per_batch(self, study: Study) -> int:
        patches = len(study.inputs) * study.views * self._network.backbone.grid**2
        return max(1, _PATCHES_PER_BATCH[self._device.type] // patches)

    def embed(self, pixels: Tensor) -> Tensor:
        return self._network.embed(pixels.to(self._device)).cpu()

    embed_plainly = embed_exactly = embed

    def close_calls(self, head: Head, embeddings: Tensor) -> list[int]:
        return []

    def evidence(self, head: Head, pixels: Tensor, column: int) -> Tensor:
        """Each patch's gradient times its difference from the picture's mean patch.

        Patches are read as they enter, since a task's tokens draw on every layer. One picture is traced at a time,
        so that a volume takes no more memory than a photograph.
        """
        backbone = self._network.backbone
        entered = backbone.enter(backbone.cut(pixels.flatten(0, 1).to(self._device))).split(1)
        fused = torch.cat([self._fused(each) for each in entered]).requires_grad_()
        logits = head.logits(join_tasks(fused.unflatten(0, (1, *pixels.shape[:2]))).cpu())[0]
        log_odds = logits[column] - logits[torch.arange(len(logits)) != column].logsumexp(dim=0)
        (pulls,) = torch.autograd.grad(log_odds, fused)
        evidence = torch.cat([self._traced(*each) for each in zip(entered, pulls.split(1), strict=True)])
        return evidence.view(*pixels.shape[:2], backbone.grid, backbone.grid).cpu()

    def _fused(self, entered: Tensor) -> Tensor:
        backbone = self._network.backbone
        return backbone.fuse(backbone(entered, self._network.stacked_tokens()))

    def _traced(self, entered: Tensor, pull: Tensor) -> Tensor:
        traced = entered.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(self._fused(traced), traced, pull)
        content = entered - self._network.backbone.positions
        return (gradient * (content - content.mean(dim=1, keepdim=True))).sum(dim=-1)


def open_network(study: Study, backbone_sha256: str, weights: WholeNetwork) -> ServedNetwork:
    return ServedNetwork(study, weights)


def network_shape(study: Study, weights: WholeNetwork) -> tuple[int, int]:
    """An embedding has a part for each input and task."""
    return len(study.inputs) * len(weights.tokens), weights.tokens.shape[2]


def trained_head(study: Study, weights: WholeNetwork, counts: Tensor) -> Head:
    """The network's own heads, in order of label id. `counts` is [labels]."""
    label_ids, rows = torch.tensor(weights.classes).sort()
    return TrainedHead(
        label_ids=label_ids,
        counts=counts[label_ids],
        centre=torch.empty(0),
        projection=torch.empty(0),
        prototypes=unpack(study, weights).class_directions().detach()[rows],
        scale=torch.tensor(SCALE),
        log_prior=study.recipe.prior_weight * (counts[label_ids] / counts.sum()).log(),
    )
