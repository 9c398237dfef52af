"""How well a score tells one class from the rest. Exact scores are bins that hold one score each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround.evaluation.intervals import Estimate, auc_interval, variance_by_patient


@dataclass(frozen=True)
class ScoreCounts:
    """How many `positives` and `negatives` [bins] score from each of the rising `thresholds` [bins] up to the next.

    The counts may be weighted.
    """

    thresholds: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, is_positive: np.ndarray) -> Self:
        """From [cases], with a bin for each score."""
        thresholds, bins = np.unique(scores, return_inverse=True)
        return cls(thresholds, np.bincount(bins, is_positive), np.bincount(bins, ~is_positive))

    @property
    def has_both(self) -> bool:
        """Whether there are positives and negatives. Without both there is no curve."""
        return bool(self.positives.sum() > 0 and self.negatives.sum() > 0)

    @property
    def auc(self) -> Estimate | None:
        """The chance that a positive outscores a negative, where a tie counts half. The variance is DeLong's."""
        if not self.has_both:
            return None
        area, of_positives, of_negatives = self.influences()
        sampling = self.positives @ of_positives**2 + self.negatives @ of_negatives**2
        fewer = min(self.positives.sum(), self.negatives.sum())
        return auc_interval(min(area, 1), float(sampling), float(fewer))

    def influences(self) -> tuple[float, np.ndarray, np.ndarray]:
        """The AUC, and how far one more positive, or one more negative, in each bin [bins] would move it."""
        positives, negatives = self.positives.sum(), self.negatives.sum()
        outscored = (self.negatives.cumsum() - self.negatives / 2) / negatives
        outscoring = 1 - (self.positives.cumsum() - self.positives / 2) / positives
        area = float(self.positives @ outscored / positives)
        return area, (outscored - area) / positives, (outscoring - area) / negatives

    @property
    def roc(self) -> np.ndarray:
        """[bins + 1, 2]: the shares of negatives and of positives that are flagged, from (0, 0) up to (1, 1)."""
        flagged = np.column_stack([_at_or_over(self.negatives), _at_or_over(self.positives)])
        return flagged[::-1] / flagged[0]


def auc_by_patient(scores: np.ndarray, is_positive: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """The mean AUC of the columns [cases, classes] that have positives and negatives, or None if none has.

    The variance is Obuchowski's, in which a patient's cases move together.
    """
    areas, influences, fewest = [], [], []
    for score, positive in zip(scores.T, is_positive.T, strict=True):
        counts = ScoreCounts.of(score, positive)
        if counts.has_both:
            area, of_positives, of_negatives = counts.influences()
            bins = np.searchsorted(counts.thresholds, score)
            areas.append(area)
            influences.append(np.where(positive, of_positives[bins], of_negatives[bins]))
            fewest.append(min(len(np.unique(patients[positive])), len(np.unique(patients[~positive]))))
    if not areas:
        return None
    variance = variance_by_patient(np.mean(influences, axis=0), patients)
    return auc_interval(min(float(np.mean(areas)), 1), variance, min(fewest))


def _at_or_over(counts: np.ndarray) -> np.ndarray:
    """[bins + 1], falling from the total to 0."""
    return np.append(counts[::-1].cumsum()[::-1], 0)
