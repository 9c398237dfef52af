"""Histograms of a class's probability, exact or protected, and the thresholds that held-out patients' ones give.

Noise on each bin would drown a small class. But one smooth sum over n patients exposes them by only about 1 / 3n, so a
protected histogram is made of a few: the first cosines of each case's place on the scale. It is the one of most
entropy that has those sums, as far as their noise lets them be believed.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wardround.learning.exposure import NoisySum, SecretNoise, noisy_sum
from wardround.protocol.tallies import BINS, THRESHOLDS, Histogram

_WAVES = 8
# Each wave is this much weaker than the last, so noise takes the fine detail first.
_FADING = 0.5
_ORDERS = torch.arange(1, _WAVES + 1).double()
COSINES = torch.cos(math.pi * _ORDERS * (torch.arange(BINS)[:, None] + 0.5) / BINS) * _FADING ** (_ORDERS - 1)
# Of what one patient adds. An exact sum of real numbers could be matched against sets of candidates.
_LEAST_NOISE = 0.2
_LEAST_DEVIATION = 0.01
# With more noise than leaves this, a histogram would say more of the smoothing than of the cases.
_LEAST_WORTH_SHARE = 0.25
# How strongly each wave is drawn towards a flat histogram. The first two set the place and the width, and drawing
# those would make classes seem to overlap more than they do.
_DOUBTS = torch.where(_ORDERS <= 2, 0.3, 2).double()
_NEWTON_STEPS = 200
_DECIMALS = 4


def bins_of(probabilities: Tensor) -> Tensor:
    return torch.bucketize(probabilities.double(), torch.from_numpy(THRESHOLDS), right=True) - 1


def exact_histogram(bins: Tensor, patients: Tensor) -> Histogram:
    """Of the cases' `bins` [cases]."""
    count = len(patients.unique())
    return Histogram(cases=len(bins), patients=count, worth=count, counts=_filled(bins.bincount()))


def noisy_waves(bins: Tensor, patients: Tensor, allowance: float, noise: SecretNoise) -> NoisySum:
    """The sums [waves] that stand for the histogram of `bins` [cases]."""
    waves = COSINES[bins]
    distinct, places = patients.unique(return_inverse=True)
    offsets = waves.new_zeros(len(distinct), _WAVES).index_add(0, places, waves - waves.mean(dim=0))
    least_deviation = max(_LEAST_NOISE * float(offsets[:, 0].std()), _LEAST_DEVIATION)
    # The offsets add up to nothing, so their noisy sum is the noise alone.
    drawn = noisy_sum(offsets, allowance, noise, least_deviation)
    return NoisySum(waves.sum(dim=0) + drawn.total, drawn.deviation, drawn.exposure)


def smoothed_histogram(waves: NoisySum, cases: int, patients: int) -> Histogram | None:
    """None where there is too much noise for one."""
    noise_variance = (waves.deviation / cases) ** 2
    shares = _of_most_entropy(waves.total / cases, noise_variance)
    variance = float(_covariance(shares)[0, 0])
    worth = patients / (1 + patients * noise_variance / variance)
    if worth < _LEAST_WORTH_SHARE * patients:
        return None
    return Histogram(
        cases=cases, patients=patients, worth=round(worth, 1), counts=_filled(cases * shares), is_smoothed=True
    )


def threshold_for(sensitivity: float, histograms: Sequence[Histogram]) -> float | None:
    """The probability that this share of new patients of a class reach, going by held-out patients of that class.

    It is the split-conformal threshold, and None where the patients are too few for one.
    """
    patients = sum(each.patients for each in histograms)
    if patients < patients_needed(sensitivity):
        return None
    shares = np.average([each.shares for each in histograms], axis=0, weights=[each.worth for each in histograms])
    rank = math.floor(round((1 - sensitivity) * (patients + 1), 6))
    return float(THRESHOLDS[np.searchsorted(shares.cumsum(), (rank - 0.5) / patients)])


def patients_needed(sensitivity: float) -> int:
    return math.ceil(round(sensitivity / (1 - sensitivity), 6))


def _of_most_entropy(means: Tensor, noise_variance: float) -> Tensor:
    """The shares [BINS] whose waves have about these `means` [waves], by Newton's method on the convex dual."""

    penalties = noise_variance * _DOUBTS

    def cost(weights: Tensor) -> Tensor:
        return (COSINES @ weights).logsumexp(dim=0) - weights @ means + penalties @ weights**2 / 2

    weights = torch.zeros_like(means)
    for _ in range(_NEWTON_STEPS):
        shares = (COSINES @ weights).softmax(dim=0)
        slope = shares @ COSINES - means + penalties * weights
        step = torch.linalg.solve(_covariance(shares) + penalties.diag(), slope)
        if step @ slope < 1e-10:
            break
        while cost(weights - step) > cost(weights):
            step /= 2
        weights -= step
    return shares


def _covariance(shares: Tensor) -> Tensor:
    offsets = COSINES - shares @ COSINES
    return offsets.T @ (shares[:, None] * offsets)


def _filled(counts: Tensor) -> dict[int, float]:
    rounded = counts.double().round(decimals=_DECIMALS).tolist()
    return {place: count for place, count in enumerate(rounded) if count}
