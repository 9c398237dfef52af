"""How far a release gives its patients away, and the least noise that keeps that under a limit.

Every release is a sum of one vector for each patient, with Gaussian noise. Its exposure is d^2, where d is the number
of standard deviations by which the best test's score is higher for a patient who is in the sum than for one who is
not. That test has an AUC of Phi(d / sqrt 2), and the exposures of a patient's releases add up to at least their
joint one.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import log_ndtr, ndtr, ndtri
from torch import Tensor

DELTA = 1e-5
# The others in a sum hide a patient too. An attacker is taken to hold as many more patients of the same hospital, so
# the error of what he expects hides as much again. Half as much more corrects for a covariance that is estimated.
COVER = 3.0
MAX_MEASURED_PATIENTS = 800
_SEARCH_STEPS = 40
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class Protection:
    """`limit` bounds a patient's exposure over all releases: for the worst case if `proven`, and else as measured."""

    limit: float
    proven: bool = False

    @classmethod
    def at_auc(cls, auc: float) -> Self:
        return cls(2 * float(ndtri(auc)) ** 2)

    @classmethod
    def at_epsilon(cls, epsilon: float) -> Self:
        """(epsilon, DELTA) differential privacy, by the exact curve of the Gaussian mechanism."""
        from scipy.optimize import brentq  # Slow to import, and few sites need it.

        def excess(d: float) -> float:
            return ndtr(d / 2 - epsilon / d) - math.exp(epsilon + log_ndtr(-d / 2 - epsilon / d)) - DELTA

        return cls(brentq(excess, 1e-4, 100) ** 2, proven=True)


def auc_at(exposure: float) -> float:
    return float(ndtr(math.sqrt(exposure / 2)))


class SecretNoise:
    """Gaussian noise that nobody can predict without `key`. The same key gives the same draws."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._draws = 0

    def normal(self, *shape: int) -> Tensor:
        self._draws += 1
        stream = hashlib.shake_256(self._key + self._draws.to_bytes(8)).digest(8 * math.prod(shape))
        uniform = ((np.frombuffer(stream, "<u8") >> 12) + 0.5) / 2**52
        return torch.from_numpy(ndtri(uniform)).view(shape)


class Influence:
    """What some patients add to a sum, as the spectrum of their vectors' Gram matrix [patients, patients].

    With the others' vectors g and noise of variance s, a patient's exposure is g_i^T (cover * sum of g_j g_j^T + s)^-1
    g_i. That is h / (1 - h) / cover, for the leverage h of patient i.
    """

    def __init__(self, gram: Tensor) -> None:
        sizes, axes = torch.linalg.eigh(gram.double())
        self._sizes = sizes.clamp(min=0)
        self._shares = axes.square()
        self._scale = max(float(self._sizes.sum()), _LEAST_VARIANCE)

    def exposures(self, variance: float, summed: float) -> Tensor:
        """[patients], in a sum of so many patients like these."""
        cover = COVER * summed / len(self._sizes)
        hidden = cover * self._sizes
        leverages = self._shares @ (hidden / (hidden + max(variance, _LEAST_VARIANCE * self._scale)))
        return leverages / (1 - leverages).clamp(min=_LEAST_VARIANCE) / cover

    def exposure(self, variance: float, summed: float, share: float, among: Tensor | None = None) -> float:
        """The mean of the most exposed `share` of the patients, or of those `among` them."""
        exposures = self.exposures(variance, summed)
        exposures = exposures if among is None else exposures[among]
        return float(exposures.topk(math.ceil(share * len(exposures))).values.mean())

    def least_variance(self, allowance: float, summed: float, share: float, among: Tensor | None = None) -> float:
        """The noise at which that `exposure` is `allowance`."""
        low, high = _LEAST_VARIANCE * self._scale, self._scale / allowance
        for _ in range(_SEARCH_STEPS):
            middle = math.sqrt(low * high)
            if self.exposure(middle, summed, share, among) > allowance:
                low = middle
            else:
                high = middle
        return high


def measured_rows(labels: Tensor) -> Tensor:
    """The indices of a sample that is small enough to measure on, in which every class keeps its share or more."""
    counts = labels.bincount()
    share = MAX_MEASURED_PATIENTS / len(labels)
    kept = (counts * share).ceil().clamp(min=MAX_MEASURED_PATIENTS // (2 * len(counts)) + 1).long()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.cat([order[labels[order] == label][:count] for label, count in enumerate(kept.tolist())]).sort().values


@dataclass(frozen=True)
class NoisySum:
    """`total` holds noise of this `deviation` on each entry, and cost its patients this `exposure`."""

    total: Tensor
    deviation: float
    exposure: float


def noisy_sum(
    vectors: Tensor, allowance: float, noise: SecretNoise, least_deviation: float = 0, share: float = 1
) -> NoisySum:
    """The sum of `vectors` [patients, entries], with the least noise that keeps the most exposed `share` of the
    patients within `allowance`.
    """
    total = vectors.double().sum(dim=0)
    if math.isinf(allowance):
        return NoisySum(total, 0, 0)
    centred = (vectors.double() - total / len(vectors))[measured_rows(torch.zeros(len(vectors), dtype=torch.long))]
    influence = Influence(centred @ centred.T)
    variance = max(influence.least_variance(allowance, len(vectors), share), least_deviation**2)
    exposure = influence.exposure(variance, len(vectors), share)
    return NoisySum(total + math.sqrt(variance) * noise.normal(*total.shape), math.sqrt(variance), exposure)
