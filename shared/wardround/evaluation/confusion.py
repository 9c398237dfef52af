"""Counts of answers against the truth. They may be weighted, or hold noise."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround.evaluation.intervals import Estimate, share


def confusion_matrix(truths: np.ndarray, answers: np.ndarray, labels: int) -> np.ndarray:
    """[labels, labels + 1] from ids [cases]. The answer with the id `labels` is "unfamiliar"."""
    cells = np.bincount(truths * (labels + 1) + answers, minlength=labels * (labels + 1))
    return cells.reshape(labels, labels + 1)


@dataclass(frozen=True)
class TwoByTwo:
    """One class against the rest. A figure is None where it has no cases.

    The variances are those of the noise on `true_positives` and on `true_negatives`.
    """

    true_positives: float
    false_negatives: float
    false_positives: float
    true_negatives: float
    positive_variance: float = 0
    negative_variance: float = 0

    @classmethod
    def of(cls, confusion: np.ndarray, label: int) -> Self:
        """From [true, answer]. An answer that is no label, such as "unfamiliar", counts as negative."""
        found = float(confusion[label, label])
        missed = float(confusion[label].sum()) - found
        false_alarms = float(confusion[:, label].sum()) - found
        return cls(found, missed, false_alarms, float(confusion.sum()) - found - missed - false_alarms)

    @property
    def sensitivity(self) -> Estimate | None:
        return share(self.true_positives, self.true_positives + self.false_negatives, self.positive_variance**0.5)

    @property
    def specificity(self) -> Estimate | None:
        return share(self.true_negatives, self.true_negatives + self.false_positives, self.negative_variance**0.5)

    @property
    def positive_predictive_value(self) -> Estimate | None:
        return _predictive(self.true_positives, self.positive_variance, self.false_positives, self.negative_variance)

    @property
    def negative_predictive_value(self) -> Estimate | None:
        return _predictive(self.true_negatives, self.negative_variance, self.false_negatives, self.positive_variance)


def _predictive(right: float, right_variance: float, wrong: float, wrong_variance: float) -> Estimate | None:
    cases = right + wrong
    if cases <= 0:
        return None
    variance = (wrong**2 * right_variance + right**2 * wrong_variance) / cases**2
    return share(right, cases, variance**0.5)
