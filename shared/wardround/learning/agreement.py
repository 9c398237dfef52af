"""What the statistics alone say of an arrival: whether its labels mean anything, and mean what the others' do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from wardround.learning.estimate import Estimate
from wardround.learning.judging import USUAL_SHARPNESS
from wardround.model.prototypes import Head
from wardround.protocol.replies import Projection, Summary
from wardround.protocol.tasks import Statistics

# Labels dealt at random give an F of about 1, and seldom this much.
_CLEARLY_NOT_CHANCE = 4.0
# With less than this to expect, a true domain could not be told from a random one.
_MIN_EXPECTED_F = 5.0
_MIN_EXPECTED_NOISY_F = 8.0
_MIN_SHARE_OF_EXPECTED = 0.15
_REVERSED_SLOPE = -0.2
_CHANCE_OF_A_FALSE_REVERSAL = 0.002
_SIMULATED_PATIENTS = 200


@dataclass(frozen=True)
class Separation:
    """Fisher's F is about 1 + `power` * the squared distance between classes, in units of their variance."""

    f: float
    power: float
    is_noisy: bool = False

    @classmethod
    def of(cls, summary: Summary) -> Self:
        patients, classes = int(summary.patients.sum()), np.count_nonzero(summary.patients)
        if classes < 2 or summary.between is None:
            return cls(f=1.0, power=0.0)
        shares = summary.patients / patients
        f = 1 + summary.between / summary.within * (patients - 1) / (classes - 1)
        power = patients * float(1 - shares @ shares) / (classes - 1)
        return cls(f, power, is_noisy=not summary.is_exact)

    def expected_f(self, others: Sequence[Self]) -> float:
        """What F would be if the classes lay as far apart here as they do at the `others`."""
        power = sum(each.power for each in others)
        return 1 + self.power * sum(each.f - 1 for each in others) / power if power else 1.0

    def looks_random(self, others: Sequence[Self]) -> bool:
        expected = self.expected_f(others)
        least = min(_CLEARLY_NOT_CHANCE, 1 + _MIN_SHARE_OF_EXPECTED * (expected - 1))
        can_tell = expected >= (_MIN_EXPECTED_NOISY_F if self.is_noisy else _MIN_EXPECTED_F)
        return can_tell and self.f < least


@dataclass(frozen=True)
class Agreement:
    """For each of the `pairs` [pairs, 2] of labels that an arrival shares with the others, how its two means differ.

    A slope [pairs] is 1 if they differ as the others' do, and -1 if they are swapped. It has these `errors` [pairs].
    """

    pairs: Tensor
    slopes: Tensor
    errors: Tensor

    @classmethod
    def of(cls, arrival: Statistics, others: Estimate) -> Self:
        patients = torch.tensor(arrival.summary.patients)
        shared = (patients[others.label_ids] > 0).nonzero().flatten()
        first, second = torch.combinations(shared).T
        pairs = torch.stack([others.label_ids[first], others.label_ids[second]], dim=1)
        gaps = others.means[first] - others.means[second]
        axes = torch.linalg.solve(others.total, gaps, left=False)
        axes = axes / (axes * gaps).sum(dim=1, keepdim=True).clamp(min=1e-12)
        slopes, noise = _least_noisy_gaps(arrival, pairs, axes @ others.span)
        own_axes = torch.tensor(arrival.summary.axes).double() @ others.span.T
        spread = torch.maximum((axes @ others.total * axes).sum(dim=1), (axes @ own_axes.T).square().sum(dim=1))
        sampling = spread * (1 / patients[pairs]).sum(dim=1)
        return cls(pairs, slopes, (sampling + noise).sqrt().clamp(min=1e-12))

    def reversed_pair(self) -> tuple[int, int] | None:
        """Two labels whose means clearly lie the other way round, if any do."""
        if not len(self.pairs):
            return None
        deviates = self.slopes / self.errors
        is_reversed = (self.slopes < _REVERSED_SLOPE) & (deviates < ndtri(_CHANCE_OF_A_FALSE_REVERSAL / len(deviates)))
        first, second = self.pairs[deviates.where(is_reversed, 0).argmin()].tolist()
        return (first, second) if is_reversed.any() else None

    def is_confirmed(self) -> bool:
        """Whether the slopes, taken together, are above zero by a standard error."""
        weights = self.errors**-2
        pairs_of_a_class = len(self.pairs.unique()) / 2
        return bool(weights @ self.slopes / (weights.sum() * pairs_of_a_class).sqrt() > 1)


def _gaps(release: Summary | Projection, pairs: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """How far each pair's means lie apart along its direction [pairs, width], and the variance of that noise."""
    means, deviations = torch.tensor(release.means).double(), torch.tensor(release.deviations).double()
    gaps = (directions * (means[pairs[:, 0]] - means[pairs[:, 1]])).sum(dim=1)
    return gaps, directions.square().sum(dim=1) * deviations[pairs].square().sum(dim=1)


def _least_noisy_gaps(arrival: Statistics, pairs: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """As `_gaps`. A projection shows most of each direction [pairs, features], with far less noise than a summary."""
    gaps, noise = _gaps(arrival.summary, pairs, directions)
    if arrival.projection is None:
        return gaps, noise
    basis = torch.tensor(arrival.projection.basis).double()
    seen = directions @ torch.linalg.pinv(basis)
    seen_gaps, seen_noise = _gaps(arrival.projection, pairs, seen)
    rest_gaps, rest_noise = _gaps(arrival.summary, pairs, directions - seen @ basis)
    is_better = seen_noise + rest_noise < noise
    return (seen_gaps + rest_gaps).where(is_better, gaps), noise.minimum(seen_noise + rest_noise)


def expected_accuracy(estimate: Estimate, domains: Sequence[int], head: Head, among: Tensor) -> float:
    """The share of these `domains`' patients that `head` would get right `among` some label ids, were they Gaussian."""
    rows = estimate.rows
    draws = torch.randn(_SIMULATED_PATIENTS, len(estimate.span), generator=torch.Generator().manual_seed(0)).double()
    offsets = draws @ torch.linalg.cholesky(estimate.within).T @ estimate.span
    usual = head.sharpened(USUAL_SHARPNESS)
    chosen = torch.isin(rows.domains, torch.tensor(domains)).nonzero().flatten().tolist()
    right = 0.0
    for row in chosen:
        patients = estimate.centre + estimate.domain_means[row] @ estimate.span + offsets
        right += float(
            rows.patients[row] * (usual.classify(patients.float(), among) == rows.labels[row]).float().mean()
        )
    return right / float(rows.patients[chosen].sum())
