"""Trains one domain's adapter, starting from the federation's prototypes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from wardround.learning.augmentation import augment, choose_patches
from wardround.learning.losses import contrastive_loss
from wardround.learning.merge import fuse, fusion_alpha
from wardround.learning.resuming import place_of, return_to
from wardround.model.bells import centre_weights
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import DynamicRank
from wardround.model.vit.embedding import embed_with_gradient, halving
from wardround.model.vit.encoder import Encoder
from wardround.model.vit.fast_training import for_training
from wardround.model.vit.pooling import pooling_of
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study

_WARM_UP_SHARE = 0.1
_RANK_SETTLES_AT = 0.7
_SCORE_TRAVEL = 8.0
_MAX_GRADIENT_NORM = 1.0
# An embedding's coordinates vary by about a twentieth, so a head on them learns this much faster.
_HEAD_SPEED = 20
# Tokens times width times depth. Their gradient takes about 2 GB.
_CPU_VALUES_AT_ONCE = 32_000_000


@dataclass(frozen=True)
class TrainingSet:
    """`read` gives [cases, inputs, views, 3, size, size] for indices into `labels`, which holds label ids.

    `embeddings` [cases, features] are those that the prototypes were made of.
    """

    read: Callable[[Sequence[int]], Tensor]
    labels: Tensor
    study: Study
    embeddings: Tensor


@dataclass(frozen=True)
class Inheritance:
    """What the federation has learnt so far: the merged B as its factors `a` and `b`, and the prototypes under it."""

    a: Tensor
    b: Tensor
    head: Head


@dataclass(frozen=True)
class _Batch:
    """`pixels` is [cases, inputs, views, 3, size, size], `kept` [pictures, patches kept], and `indices` [cases]."""

    pixels: Tensor
    kept: Tensor
    indices: Tensor


class Objective(nn.Module):
    """Cross-entropy plus the contrastive terms, for a domain with these `labels`.

    A linear `correction` to the federation's head learns too, so the adapter need not fit a head that was made for
    other embeddings. It stays at the site.
    """

    def __init__(self, head: Head, labels: Tensor, contrastive_weight: float) -> None:
        super().__init__()
        self.head = head
        self.contrastive_weight = contrastive_weight
        self.correction = nn.Parameter(head.centre.new_zeros(len(head.label_ids), len(head.centre)))
        own_counts = (labels[:, None] == head.label_ids).sum(dim=0)
        # A class that the domain lacks gets minus infinity, so nothing pushes its prototype away.
        self.log_prior = (own_counts / own_counts.sum()).log()
        self.local = own_counts > 0
        self.earlier = head.counts > own_counts

    def forward(self, embeddings: Tensor, labels: Tensor, progress: float) -> Tensor:
        head = self.head
        columns = torch.searchsorted(head.label_ids, labels)
        offsets = embeddings - head.centre
        logits = head.scale * head.cosines(embeddings) + offsets @ self.correction.T + self.log_prior
        points = F.normalize(offsets @ head.projection, dim=1)
        cosines = points @ F.normalize(head.prototypes[:, :-1], dim=1).T
        contrast = contrastive_loss(points, cosines, columns, self.local, self.earlier, progress)
        return F.cross_entropy(logits, columns) + self.contrastive_weight * contrast


class Training:
    """One domain's training, a step at a time. Restored from its `state`, it goes on exactly as it would have."""

    def __init__(self, encoder: Encoder, inherited: Inheritance, cases: TrainingSet, recipe: Recipe, seed: int) -> None:
        device = encoder.device
        self._encoder = for_training(encoder)
        self._cases = cases
        self._recipe = recipe
        self._merged = inherited.a.to(device), inherited.b.to(device)
        self._labels = cases.labels.to(device)
        self._anchors = cases.embeddings.to(device)
        self._generator = Generator().manual_seed(seed)
        self._batches = list(_batches(len(cases.labels), recipe, self._generator))
        self._objective = Objective(inherited.head.to(device), self._labels, recipe.contrastive_weight)
        weight_rms = encoder.weight_rms().cpu()
        self.adapter = DynamicRank(weight_rms, encoder.shape.width, recipe.max_rank, recipe.min_rank, self._generator)
        self._learnt = nn.ModuleDict({"adapter": self.adapter, "objective": self._objective}).to(device)
        groups = [{"params": [weight], "name": name.split(".")[1]} for name, weight in self._learnt.named_parameters()]
        self._optimizer = torch.optim.Adam(groups, fused=True)
        self.steps = len(self._batches)
        self.done = 0
        self._at_once = 0

    def step(self) -> None:
        """It never waits for a GPU, so the next batch is read while this one is computed."""
        batch = self._draw(self._batches[self.done])
        _, self._at_once = halving(partial(self._find_gradient, batch), self._at_once or self._room(batch))
        torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), _MAX_GRADIENT_NORM)
        rates = _learning_rates(self._recipe.learning_rate, self.done, self.steps)
        for group in self._optimizer.param_groups:
            group["lr"] = rates[group["name"]]
        self._optimizer.step()
        self.done += 1

    def state(self) -> dict[str, Tensor]:
        return place_of(self.done, self._generator, self._optimizer) | self._learnt.state_dict()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._learnt.load_state_dict({name: state[name] for name in self._learnt.state_dict()})
        self.done = return_to(state, self._generator, self._optimizer, range(len(self._optimizer.param_groups)))

    def _draw(self, indices: Tensor) -> _Batch:
        device, generator = self._encoder.device, self._generator
        pixels = self._cases.read(indices.tolist())
        pixels = (pixels.pin_memory() if device.type == "cuda" else pixels).to(device, non_blocking=True)
        pixels = augment(pixels, self._cases.study, generator)
        weights = centre_weights(pixels.shape[-1] // self._encoder.shape.patch_px).expand(pixels.shape[:3].numel(), -1)
        kept = choose_patches(weights, self._recipe.patch_share, generator)
        kept, indices = (each.to(device, non_blocking=True) for each in (kept, indices))
        return _Batch(pixels, kept, indices)

    def _room(self, batch: _Batch) -> int:
        """How many pictures to try at once. A CPU cannot find out by trying, since its system would end the process."""
        shape = self._encoder.shape
        values = batch.kept.shape[1] * shape.width * shape.depth
        return max(1, _CPU_VALUES_AT_ONCE // values) if self._encoder.device.type == "cpu" else len(batch.kept)

    def _find_gradient(self, batch: _Batch, at_once: int) -> None:
        self._learnt.zero_grad()
        progress, recipe = (self.done + 1) / self.steps, self._recipe
        a, b = fuse(self.adapter(), self._merged, fusion_alpha(progress, recipe.initial_alpha))
        pooling = replace(pooling_of(self._cases.study), measured_inputs=0)
        embeddings = embed_with_gradient(self._encoder, batch.pixels, pooling, a, b, batch.kept, at_once)
        embeddings = self._anchored(embeddings, batch.indices)
        sparsity = recipe.sparsity_weight * self.adapter.sparsity()
        (self._objective(embeddings, self._labels[batch.indices], progress) + sparsity).backward()

    def _anchored(self, embeddings: Tensor, batch: Tensor) -> Tensor:
        """Without the batch's common shift.

        Dropped patches and the fading inheritance move every case alike. An adapter that learnt to undo that would
        distort whole pictures, and each merge would add those distortions up. No adapter changes the measurements, so
        the stored ones serve.
        """
        anchors, measured = self._anchors[batch].tensor_split([embeddings.shape[1]], dim=1)
        return torch.cat([embeddings - (embeddings - anchors).mean(dim=0), measured], dim=1)


def _batches(cases: int, recipe: Recipe, generator: Generator) -> Iterator[Tensor]:
    for _ in range(recipe.epochs):
        yield from torch.randperm(cases, generator=generator).tensor_split(math.ceil(cases / recipe.batch_size))


def _learning_rates(peak: float, step: int, steps: int) -> dict[str, float]:
    warm_up = min(1, (step + 1) / (_WARM_UP_SHARE * steps))
    for_weights = peak * warm_up * (1 + math.cos(math.pi * step / steps)) / 2
    # A score means nothing while U is still zero, and the last steps must fit the rank that is kept.
    # Scores can travel equally far in a short training and a long one.
    for_rank = _SCORE_TRAVEL / steps * (_WARM_UP_SHARE <= step / steps < _RANK_SETTLES_AT)
    return {
        "u": for_weights,
        "v": for_weights,
        "scores": for_rank,
        "thresholds": 0.01 * for_rank,
        "correction": _HEAD_SPEED * for_weights,
    }
