"""All the figures of a model's answers, where each case's own is at hand. Every interval is by patient."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from wardround.evaluation.calibration import Calibration
from wardround.evaluation.confusion import confusion_matrix
from wardround.evaluation.intervals import Estimate, mean_of, share_by_patient
from wardround.evaluation.roc import ScoreCounts, auc_by_patient

Estimates = dict[str, Estimate | None]


@dataclass(frozen=True)
class Answered:
    """Labelled cases, and what a model said of them.

    `truths` and `patients` number each case's label and patient, and `unfamiliar` marks those that got no label. They
    are [cases]. `probabilities` is [cases, labels], with 0 for a class that the model has not learnt.
    """

    truths: np.ndarray
    patients: np.ndarray
    probabilities: np.ndarray
    unfamiliar: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def where(self, chosen: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def labels(self) -> int:
        return self.probabilities.shape[1]

    @property
    def classes(self) -> list[int]:
        """The labels that some case has."""
        return np.unique(self.truths).tolist()

    @property
    def answers(self) -> np.ndarray:
        """[cases]: the likeliest label, or the number of labels for an unfamiliar case."""
        return np.where(self.unfamiliar, self.labels, self.probabilities.argmax(axis=1))

    @property
    def is_right(self) -> np.ndarray:
        return self.answers == self.truths

    @property
    def confusion(self) -> np.ndarray:
        return confusion_matrix(self.truths, self.answers, self.labels)

    def share(self, hits: np.ndarray, among: np.ndarray | None = None) -> Estimate | None:
        """Both are [cases]."""
        among = np.ones(len(hits), bool) if among is None else among
        return share_by_patient(hits[among], self.patients[among])

    def headlines(self, positive: int | None = None) -> Estimates:
        """An unfamiliar case counts as wrong. The AUC is the `positive` class's, or else the classes' mean."""
        is_right = self.is_right
        recalls = [self.share(is_right, self.truths == label) for label in self.classes]
        return {
            "accuracy": self.share(is_right),
            "balanced_accuracy": mean_of([recall for recall in recalls if recall]),
            "auc": self.auc(self.classes if positive is None else [positive]),
        }

    def auc(self, labels: Sequence[int]) -> Estimate | None:
        """The mean over these `labels` of each against the rest. One that the model has not learnt has 0.5."""
        return auc_by_patient(self.probabilities[:, labels], self.truths[:, None] == labels, self.patients)

    def detection(self, label: int, flagged: np.ndarray) -> Estimates:
        """How well the `flagged` cases [cases] match those of a `label`. An unfamiliar one is never cleared."""
        has_it = self.truths == label
        cleared = ~flagged & ~self.unfamiliar
        return {
            "sensitivity": self.share(flagged, has_it),
            "specificity": self.share(cleared, ~has_it),
            "positive_predictive_value": self.share(has_it, flagged),
            "negative_predictive_value": self.share(~has_it, cleared),
        }

    def score_counts(self, label: int) -> ScoreCounts:
        return ScoreCounts.of(self.probabilities[:, label], self.truths == label)

    def calibration(self, label: int | None = None) -> Calibration | None:
        """Of a `label`'s probability, or else of each answer's own, among the cases that get an answer."""
        given = self.where(~self.unfamiliar)
        if not len(given.truths):
            return None
        if label is None:
            return Calibration.of(ScoreCounts.of(given.probabilities.max(axis=1), given.is_right))
        return Calibration.of(given.score_counts(label))


@dataclass(frozen=True)
class Performance:
    """Some `estimates` by name, and what they rest on. One is None where it has no cases."""

    cases: int
    patients: int
    estimates: Estimates

    @classmethod
    def of(cls, answered: Answered, estimates: Estimates) -> Self:
        return cls(len(answered.truths), len(np.unique(answered.patients)), estimates)

    def as_json(self) -> dict[str, Any]:
        """An AUC is from 0 to 1, and the rest are in percent."""
        values: dict[str, float | None] = {}
        intervals: dict[str, list[float] | None] = {}
        for name, estimate in self.estimates.items():
            unit = 1 if name == "auc" else 100
            values[name] = unit * estimate.value if estimate else None
            intervals[name] = [unit * estimate.low, unit * estimate.high] if estimate else None
        return {"cases": self.cases, "patients": self.patients, **values, "intervals": intervals}
