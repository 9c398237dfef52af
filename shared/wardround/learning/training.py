"""Trains one domain's adapter against the federation's prototypes, which are held fixed."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from wardround.learning.augmentation import augment, choose_views, drop_patches
from wardround.learning.losses import contrastive_loss
from wardround.learning.merge import fuse, fusion_alpha
from wardround.model.adapter import DynamicRank
from wardround.model.embedding import autocast, join_views
from wardround.model.encoder import Encoder
from wardround.model.prototypes import Head
from wardround.protocol.recipe import Recipe

_WARM_UP_SHARE = 0.1
_RANK_SETTLES_AT = 0.7
_SCORE_TRAVEL = 8.0
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class TrainingSet:
    """`read` gives [cases, inputs, views, 3, size, size] for indices into `labels`, which holds label ids."""

    read: Callable[[Sequence[int]], Tensor]
    labels: Tensor
    may_mirror: bool


@dataclass(frozen=True)
class Inheritance:
    """What the federation has learnt so far: the shared A, the merged B, and the prototypes under them."""

    a: Tensor
    merged_b: Tensor
    head: Head


class Objective:
    """Cross-entropy plus the contrastive terms, for a domain with these `labels`."""

    def __init__(self, head: Head, labels: Tensor, contrastive_weight: float) -> None:
        self.head = head
        self.contrastive_weight = contrastive_weight
        own_counts = (labels[:, None] == head.label_ids).sum(dim=0)
        # A class that the domain lacks gets minus infinity, so nothing pushes its prototype away.
        self.log_prior = (own_counts / own_counts.sum()).log()
        self.local = own_counts > 0
        self.earlier = head.counts > own_counts

    def __call__(self, embeddings: Tensor, labels: Tensor, progress: float) -> Tensor:
        columns = torch.searchsorted(self.head.label_ids, labels)
        points = self.head.whiten(embeddings)
        cosines = points @ self.head.prototypes.T
        entropy = F.cross_entropy(self.head.scale * cosines + self.log_prior, columns)
        contrast = contrastive_loss(points, cosines, columns, self.local, self.earlier, progress)
        return entropy + self.contrastive_weight * contrast


def train_adapter(
    encoder: Encoder,
    inherited: Inheritance,
    cases: TrainingSet,
    recipe: Recipe,
    seed: int,
    on_step: Callable[[int, int], None],
) -> DynamicRank:
    """`on_step` gets the steps done and their total, and may raise to stop the training."""
    device, generator = encoder.device, Generator().manual_seed(seed)
    a, merged_b, labels = (tensor.to(device) for tensor in (inherited.a, inherited.merged_b, cases.labels))
    adapter = DynamicRank(encoder.shape.depth, encoder.shape.width, a.shape[2], recipe.min_rank).to(device)
    objective = Objective(inherited.head.to(device), labels, recipe.contrastive_weight)
    batches = list(_batches(len(labels), recipe, generator))
    optimizer, schedule = _optimizer(adapter, recipe.learning_rate, len(batches))
    choose_patches = functools.partial(drop_patches, share=recipe.patch_share, generator=generator)
    for step, batch in enumerate(batches):
        on_step(step, len(batches))
        progress = (step + 1) / len(batches)
        pixels = choose_views(cases.read(batch.tolist()), generator).to(device, non_blocking=True)
        pictures = augment(pixels.flatten(0, 2), cases.may_mirror, generator)
        b = fuse(adapter(), merged_b, fusion_alpha(progress, recipe.initial_alpha))
        with autocast(device):
            features = encoder(pictures, a, b, choose_patches)
        embeddings = join_views(features.unflatten(0, pixels.shape[:3]))
        loss = objective(embeddings, labels[batch], progress) + recipe.sparsity_weight * adapter.sparsity()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapter.parameters(), _MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
    return adapter.cpu()


def _batches(cases: int, recipe: Recipe, generator: Generator) -> Iterator[Tensor]:
    for _ in range(recipe.epochs):
        yield from torch.randperm(cases, generator=generator).tensor_split(math.ceil(cases / recipe.batch_size))


def _optimizer(
    adapter: DynamicRank, learning_rate: float, steps: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    steps = max(steps, 1)

    def for_weights(step: int) -> float:
        warm_up = min(1, (step + 1) / (_WARM_UP_SHARE * steps))
        return warm_up * (1 + math.cos(math.pi * step / steps)) / 2

    def for_rank(step: int) -> float:
        # A score means nothing while U is still zero, and the last steps must fit the rank that is kept.
        return float(_WARM_UP_SHARE <= step / steps < _RANK_SETTLES_AT)

    optimizer = torch.optim.AdamW(
        [
            {"params": [adapter.u, adapter.v], "lr": learning_rate},
            # Scores can travel equally far in a short training and a long one.
            {"params": [adapter.scores], "lr": _SCORE_TRAVEL / steps},
            {"params": [adapter.thresholds], "lr": 0.01 * _SCORE_TRAVEL / steps},
        ],
        weight_decay=0,
        fused=True,
    )
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, [for_weights, for_rank, for_rank])
