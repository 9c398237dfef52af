"""Whether what is given a probability of 80% happens 80% of the time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround.evaluation.roc import ScoreCounts

BANDS = 10


@dataclass(frozen=True)
class Calibration:
    """For each tenth of probability that has cases [bands]: their number, their mean probability, and the share of
    them that came true. `brier` is the mean squared error of the probabilities.
    """

    cases: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    brier: float

    @classmethod
    def of(cls, counts: ScoreCounts, probabilities: np.ndarray | None = None) -> Self:
        """`probabilities` [bins] stand for wide bins, such as their middles. Exact scores stand for themselves."""
        probabilities = counts.thresholds if probabilities is None else probabilities
        positives, negatives = counts.positives.clip(min=0), counts.negatives.clip(min=0)
        bands = np.searchsorted(np.linspace(0, 1, BANDS + 1)[1:-1], probabilities)
        cases = np.bincount(bands, positives + negatives, BANDS)
        predicted = np.bincount(bands, (positives + negatives) * probabilities, BANDS)
        observed = np.bincount(bands, positives, BANDS)
        squared_error = positives @ (1 - probabilities) ** 2 + negatives @ probabilities**2
        used = cases > 0
        brier = float(squared_error / cases.sum())
        return cls(cases[used], predicted[used] / cases[used], observed[used] / cases[used], brier)

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between the predicted and the observed."""
        return float(np.average(abs(self.predicted - self.observed), weights=self.cases))
