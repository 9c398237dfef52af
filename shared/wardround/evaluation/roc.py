"""How well a score tells one class from the rest. Exact scores are bins that hold one score each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression

from wardround.evaluation.confusion import TwoByTwo
from wardround.evaluation.intervals import Estimate, auc_interval, variance_by_patient


@dataclass(frozen=True)
class ScoreCounts:
    """How many `positives` and `negatives` [bins] score from each of the rising `thresholds` [bins] up to the next.

    The counts may be weighted. They may hold noise, of these variances in each bin, and then be negative.
    """

    thresholds: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    positive_variance: float = 0
    negative_variance: float = 0

    @classmethod
    def of(
        cls,
        scores: np.ndarray,
        is_positive: np.ndarray,
        weights: np.ndarray | None = None,
        thresholds: np.ndarray | None = None,
    ) -> Self:
        """From [cases]: exact, unless `thresholds` give the bins. The first bin also takes any lower score."""
        thresholds = np.unique(scores) if thresholds is None else thresholds
        weights = np.ones(len(scores)) if weights is None else weights
        bins = _bins(scores, thresholds)
        positives = np.bincount(bins, weights * is_positive, len(thresholds))
        return cls(thresholds, positives, np.bincount(bins, weights * ~is_positive, len(thresholds)))

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """The sum of counts that have the same thresholds."""
        return cls(
            parts[0].thresholds,
            np.sum([part.positives for part in parts], axis=0),
            np.sum([part.negatives for part in parts], axis=0),
            sum(part.positive_variance for part in parts),
            sum(part.negative_variance for part in parts),
        )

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
        noise = self.positive_variance * (of_positives**2).sum() + self.negative_variance * (of_negatives**2).sum()
        fewer = min(self.positives.sum(), self.negatives.sum())
        return auc_interval(min(max(area, 0), 1), float(max(sampling, 0) + noise), float(fewer))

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

    def at(self, threshold: float) -> TwoByTwo:
        """Where the bins from `threshold` up are flagged."""
        place = int(np.searchsorted(self.thresholds, threshold))
        positives, negatives = _at_or_over(self.positives), _at_or_over(self.negatives)
        # With the total known, a sum over some of the bins is as uncertain as that over the others.
        noisy_bins = place * (1 - place / len(self.thresholds))
        return TwoByTwo(
            true_positives=float(positives[place]),
            false_negatives=float(positives[0] - positives[place]),
            false_positives=float(negatives[place]),
            true_negatives=float(negatives[0] - negatives[place]),
            positive_variance=noisy_bins * self.positive_variance,
            negative_variance=noisy_bins * self.negative_variance,
        )


def auc_by_patient(scores: np.ndarray, is_positive: np.ndarray, patients: np.ndarray) -> Estimate | None:
    """The mean AUC of the columns [cases, classes] that have positives and negatives, or None if none has.

    The variance is Obuchowski's, in which a patient's cases move together.
    """
    areas, influences, fewest = [], [], []
    for score, positive in zip(scores.T, is_positive.T, strict=True):
        counts = ScoreCounts.of(score, positive)
        if counts.has_both:
            area, of_positives, of_negatives = counts.influences()
            bins = _bins(score, counts.thresholds)
            areas.append(area)
            influences.append(np.where(positive, of_positives[bins], of_negatives[bins]))
            fewest.append(min(len(np.unique(patients[positive])), len(np.unique(patients[~positive]))))
    if not areas:
        return None
    variance = variance_by_patient(np.mean(influences, axis=0), patients)
    return auc_interval(min(float(np.mean(areas)), 1), variance, min(fewest))


def _bins(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return np.maximum(np.searchsorted(thresholds, scores, side="right") - 1, 0)


def _at_or_over(counts: np.ndarray) -> np.ndarray:
    """[bins + 1], falling from the total to 0. Where noise made it rise, it is the nearest curve that does not."""
    sums = np.append(counts[::-1].cumsum()[::-1], 0)
    total = max(sums[0], 0)
    falling = isotonic_regression(sums, increasing=False).x.clip(0, total)
    falling[0], falling[-1] = total, 0
    return falling
