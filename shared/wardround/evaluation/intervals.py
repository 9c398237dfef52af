"""95% intervals. A share's is Wilson's, on as many independent cases as the evidence is worth."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np

from wardround.protocol.base import Frozen

Z = NormalDist().inv_cdf(0.975)
_NOTHING = 1e-12


class Estimate(Frozen):
    """A share, or a difference of two, with its 95% interval."""

    value: float
    low: float
    high: float


def share(count: float, cases: float, deviation: float = 0) -> Estimate | None:
    """`count` of so many independent `cases`, or None of no cases. `deviation` is that of the noise on `count`."""
    return _wilson(min(max(count / cases, 0), 1), cases, deviation) if cases > 0 else None


def auc_interval(auc: float, variance: float, patients: float) -> Estimate:
    """On the logit scale. `patients` are those of the smaller side, and decide where the data show no variance."""
    spread = auc * (1 - auc)
    if patients < 2 or min(spread, variance) < _NOTHING:
        return _wilson(auc, patients)
    reach = Z * math.sqrt(variance * patients / (patients - 1)) / spread
    odds_ratio = math.exp(-reach)
    low = auc * odds_ratio / (auc * odds_ratio + 1 - auc)
    return Estimate(value=auc, low=low, high=auc / (auc + (1 - auc) * odds_ratio))


def variance_by_patient(influences: np.ndarray, patients: np.ndarray) -> float:
    """The variance of a figure that each case moves by its influence [cases]. A patient's cases move it together."""
    _, places = np.unique(patients, return_inverse=True)
    return float(np.square(np.bincount(places, influences)).sum())


def share_by_patient(hits: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """The share of the cases that are `hits` [cases]. Ten alike pictures of one patient count as one."""
    if not len(hits):
        return None
    value = float(np.mean(hits))
    variance = variance_by_patient((hits - value) / len(hits), patients)
    if variance < _NOTHING:
        return _wilson(value, len(np.unique(patients)))
    return _wilson(value, min(value * (1 - value) / variance, len(hits)))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of independent shares, such as the classes' recalls, by recovering each one's variance (MOVER)."""
    value = fmean(each.value for each in estimates)
    below = math.hypot(*(each.value - each.low for each in estimates)) / len(estimates)
    above = math.hypot(*(each.high - each.value for each in estimates)) / len(estimates)
    return Estimate(value=value, low=value - below, high=value + above)


def paired_difference(better: float, worse: float, patients: float, deviation: float = 0) -> Estimate:
    """The gain in accuracy where `better` of the `patients` became right and `worse` wrong, by Bonett and Price.

    `deviation` is that of the noise on `better - worse`.
    """
    gained = (max(better, 0) + 1) / (patients + 2)
    lost = (max(worse, 0) + 1) / (patients + 2)
    variance = max(gained + lost - (gained - lost) ** 2, 0) / (patients + 2) + (deviation / (patients + 2)) ** 2
    reach = Z * math.sqrt(variance)
    value = min(max((better - worse) / patients, -1), 1)
    return Estimate(value=value, low=max(gained - lost - reach, -1), high=min(gained - lost + reach, 1))


def difference_by_patient(changes: np.ndarray, patients: np.ndarray) -> Estimate:
    """The mean of each case's change [cases], from -1 to 1. As in Bonett and Price's, it allows for one patient more
    on each side, so that two alike results are not certain to be alike.
    """
    value = float(np.mean(changes))
    unseen = 2 / (len(np.unique(patients)) + 2) ** 2
    reach = Z * math.sqrt(variance_by_patient((changes - value) / len(changes), patients) + unseen)
    return Estimate(value=value, low=max(value - reach, -1), high=min(value + reach, 1))


def _wilson(value: float, cases: float, deviation: float = 0) -> Estimate:
    centre = (value * cases + Z**2 / 2) / (cases + Z**2)
    reach = Z * math.sqrt(cases * value * (1 - value) + deviation**2 + Z**2 / 4) / (cases + Z**2)
    return Estimate(value=value, low=min(max(0, centre - reach), value), high=max(min(1, centre + reach), value))
