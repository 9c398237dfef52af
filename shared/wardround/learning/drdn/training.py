"""One domain's turn with the network: its cases and the site's exemplars, and then a short balanced stage."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor

from wardround.learning.augmentation import choose_views, jitter
from wardround.learning.drdn.learner import Learner
from wardround.learning.drdn.lessons import Lessons, distort
from wardround.learning.resuming import place_of, return_to
from wardround.model.vit.embedding import autocast, halving

_WARM_UP_SHARE = 0.05
_LAST_RATE = 1e-6
_BALANCING_RATE_SHARE = 0.1
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class _Stage:
    cases: Tensor
    epochs: int
    batches: int
    peak_rate: float
    log_prior: Tensor

    @property
    def steps(self) -> int:
        return self.epochs * self.batches


@dataclass(frozen=True)
class _Batch:
    """`pixels` is [cases, inputs, views, 3, size, size]. From `random_state`, every try masks the same patches."""

    pixels: Tensor
    columns: Tensor
    log_prior: Tensor
    random_state: Tensor


class DrdnTraining:
    """A step at a time. Restored from its `state`, it goes on exactly as it would have."""

    def __init__(self, learner: Learner, lessons: Lessons, seed: int, device: torch.device) -> None:
        self.learner, self._lessons, self._seed, self._device = learner.to(device), lessons, seed, device
        self._recipe = recipe = learner.network.recipe
        self._columns = (lessons.labels[:, None] == torch.tensor(learner.network.label_ids)).int().argmax(dim=1)
        self._stages = (
            self._stage(torch.arange(len(lessons.labels)), recipe.epochs, recipe.learning_rate),
            self._stage(lessons.balanced, recipe.balancing_epochs, _BALANCING_RATE_SHARE * recipe.learning_rate),
        )
        self._generator = Generator().manual_seed(seed)
        self._weights = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
        matrices = {name for name, weight in self._weights.items() if name.endswith(".weight") and weight.ndim == 2}
        decayed = [weight for name, weight in self._weights.items() if name in matrices]
        others = [weight for name, weight in self._weights.items() if name not in matrices]
        groups = [{"params": decayed, "weight_decay": _WEIGHT_DECAY}, {"params": others, "weight_decay": 0.0}]
        self._optimizer = torch.optim.AdamW(groups, fused=True)
        self.steps, self.done = sum(stage.steps for stage in self._stages), 0
        self._at_once = recipe.batch_size

    def step(self) -> None:
        first, second = self._stages
        stage, step = (first, self.done) if self.done < first.steps else (second, self.done - first.steps)
        epoch, place = divmod(step, stage.batches)
        order = torch.randperm(len(stage.cases), generator=Generator().manual_seed(self._seed + 1 + epoch))
        batch = self._draw(stage.cases[order.tensor_split(stage.batches)[place]], stage.log_prior)
        _, self._at_once = halving(partial(self._find_gradient, batch), self._at_once)
        torch.nn.utils.clip_grad_norm_(self._weights.values(), _MAX_GRADIENT_NORM, foreach=True)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(stage.peak_rate, step, stage.steps)
        self._optimizer.step()
        self.done += 1

    def state(self) -> dict[str, Tensor]:
        weights = {name: weight.detach() for name, weight in self._weights.items()}
        return place_of(self.done, self._generator, self._optimizer) | weights

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.learner.load_state_dict({name: state[name] for name in self._weights}, strict=False)
        # A weight that no loss reaches, such as an unused decoder's, has no moments.
        reached = (index for index in range(len(self._weights)) if f"{index} step" in state)
        self.done = return_to(state, self._generator, self._optimizer, reached)

    def _stage(self, cases: Tensor, epochs: int, peak_rate: float) -> _Stage:
        counts = self._columns[cases].bincount(minlength=len(self.learner.network.label_ids))
        # A class that the site lacks gets minus infinity, so nothing pushes its score down.
        log_prior = counts.log() if self._recipe.adjust_logits else torch.zeros(len(counts))
        batches = math.ceil(len(cases) / self._recipe.batch_size)
        return _Stage(cases, epochs, batches, peak_rate, log_prior.to(self._device))

    def _draw(self, indices: Tensor, log_prior: Tensor) -> _Batch:
        device, generator = self._device, self._generator
        pixels = choose_views(self._lessons.read(indices.tolist()), generator).to(device, non_blocking=True)
        pictures = jitter(pixels.flatten(0, 2), self._lessons.may_mirror, generator)
        pixels = distort(pictures, self._recipe.distortion, generator).unflatten(0, pixels.shape[:3])
        return _Batch(pixels, self._columns[indices].to(device, non_blocking=True), log_prior, generator.get_state())

    def _find_gradient(self, batch: _Batch, at_once: int) -> None:
        """Every loss is a mean over cases, so the gradients of a batch's parts add up to that of the whole."""
        self._optimizer.zero_grad()
        self._generator.set_state(batch.random_state)
        for pixels, columns in zip(batch.pixels.split(at_once), batch.columns.split(at_once), strict=True):
            with _fast_arithmetic(self._device):
                terms = self.learner(pixels, columns, batch.log_prior, self._generator)
            share = len(columns) / len(batch.columns)
            (share * torch.stack(list(terms.values())).sum()).backward()


def learning_rate(peak: float, step: int, steps: int) -> float:
    """A linear warm-up, and half a cosine down."""
    warm_up = min(1, (step + 1) / (_WARM_UP_SHARE * steps))
    return warm_up * (_LAST_RATE + (peak - _LAST_RATE) * (1 + math.cos(math.pi * step / steps)) / 2)


def _fast_arithmetic(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cpu":
        return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))
    return autocast(device)
