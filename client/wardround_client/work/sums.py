"""Histograms and counts of a domain's cases as they may leave: exact, with noise, or not at all."""

import torch
from torch import Tensor

from wardround.learning.blurring import count_noise
from wardround.learning.exposure import COVER, NoisySum, SecretNoise
from wardround.learning.histograms import bins_of, exact_histogram, noisy_waves, smoothed_histogram
from wardround.protocol.counts import MIN_CASES, Count
from wardround.protocol.tallies import Histogram
from wardround_client.work.allowances import Allowance

# Of what is left. A version's histograms are asked for once, where its counts are asked for in every round.
HISTOGRAM_SHARE = 0.5
# Twice the most that sampling can give. A count with more noise would only blur the other domains'.
_MOST_NOISE_VARIANCE_A_CASE = 0.5


def histogram(
    allowance: Allowance, probabilities: Tensor, patients: Tensor, share: float = HISTOGRAM_SHARE
) -> Histogram | None:
    """Of the `probabilities` [cases] of one class."""
    bins, patient_count = bins_of(probabilities), len(patients.unique())
    if not allowance.is_protected:
        return exact_histogram(bins, patients) if patient_count else None
    if patient_count < MIN_CASES:
        return None

    def release(allowed: float, noise_key: bytes) -> NoisySum:
        return noisy_waves(bins, patients, allowed, SecretNoise(noise_key))

    waves = allowance.spend(_statistic("histogram", bins, patients), release, share)
    return smoothed_histogram(waves, len(bins), patient_count)


def count(allowance: Allowance, hits: Tensor, patients: Tensor) -> Count | None:
    """Of the `hits` [cases]."""
    return counts(allowance, hits, patients, torch.zeros_like(patients)).get(0)


def counts(allowance: Allowance, hits: Tensor, patients: Tensor, groups: Tensor) -> dict[int, Count]:
    """The `hits` [cases] in each of the cases' `groups` [cases]. A patient is taken to be in one group."""
    exact = {group: _exact(hits[groups == group], patients[groups == group]) for group in groups.unique().tolist()}
    if not allowance.is_protected or not exact:
        return exact
    shown = {group: exact[group] for group in not_thin(patients, groups)}
    # The groups' sizes leave too, and they are counts like any other.
    of_sizes = max(len(shown) - 1, 0) / (COVER * len(patients.unique()))
    noisy: dict[int, Count] = {}

    def release(allowed: float, noise_key: bytes) -> NoisySum:
        noise, exposure = SecretNoise(noise_key), 0.0
        for group, each in shown.items() if allowed > of_sizes else ():
            deviation, cost = count_noise(each.cases * each.independence, allowed - of_sizes)
            deviation /= each.independence
            right = round(each.right + deviation * float(noise.normal(1)))
            if deviation**2 * each.independence <= _MOST_NOISE_VARIANCE_A_CASE * each.cases:
                noisy[group] = each.model_copy(update={"right": min(max(right, 0), each.cases), "deviation": deviation})
                exposure = max(exposure, cost + of_sizes)
        return NoisySum(torch.zeros(0), 0, exposure)

    allowance.spend(_statistic("counts", hits, patients, groups), release)
    return noisy


def not_thin(patients: Tensor, groups: Tensor) -> list[int]:
    """Those of the cases' `groups` [cases] that may leave a protected domain.

    The total would give a thin group away, so the next smallest stay with it until they are enough together.
    """
    sizes = {group: len(patients[groups == group].unique()) for group in groups.unique().tolist()}
    by_size = sorted(sizes, key=sizes.__getitem__)
    kept_back = 0
    while by_size and (sizes[by_size[0]] < MIN_CASES or 0 < kept_back < MIN_CASES):
        kept_back += sizes[by_size.pop(0)]
    return sorted(by_size)


def _exact(hits: Tensor, patients: Tensor) -> Count:
    return Count(right=int(hits.sum()), cases=len(hits), patients=len(patients.unique()))


def _statistic(kind: str, *by_case: Tensor) -> bytes:
    return kind.encode() + b"".join(each.long().numpy().tobytes() for each in by_case)
