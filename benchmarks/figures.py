"""Every figure of a method, from one set of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from wardround.evaluation.calibration import Calibration
from wardround.evaluation.confusion import accuracy, balanced_accuracy, confusion_matrix, recalls
from wardround.evaluation.roc import ScoreCounts

RESAMPLES = 1000
_CHANCE_DRAWS = 30
HEADLINES = ("accuracy", "balanced_accuracy")


@dataclass(frozen=True)
class Truth:
    """Each is [cases], over the tested cases of all domains in order of arrival, which `domains` numbers from 0."""

    labels: np.ndarray
    domains: np.ndarray
    patients: np.ndarray


@dataclass(frozen=True)
class Answers:
    """`probabilities` is [cases, labels], with 0 for a class that the model does not know.

    A case that is `unfamiliar` [cases] gets no label, which counts as wrong.
    """

    probabilities: np.ndarray
    unfamiliar: np.ndarray

    @classmethod
    def always_given(cls, probabilities: np.ndarray) -> Self:
        return cls(probabilities, np.zeros(len(probabilities), bool))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        probabilities = np.concatenate([each.probabilities for each in parts])
        return cls(probabilities, np.concatenate([each.unfamiliar for each in parts]))

    def where(self, cases: np.ndarray) -> Self:
        return type(self)(self.probabilities[cases], self.unfamiliar[cases])

    @property
    def labels(self) -> np.ndarray:
        """[cases]: a label id, or the number of labels for an unfamiliar case."""
        return np.where(self.unfamiliar, self.probabilities.shape[1], self.probabilities.argmax(axis=1))


# Each round's answers for the cases so far. A method with no comparable rounds has only its last.
Predictions = list[Answers]


def confusion(labels: np.ndarray, answers: Answers, weights: np.ndarray | None = None) -> np.ndarray:
    """[labels, labels + 1]"""
    return confusion_matrix(labels, answers.labels, answers.probabilities.shape[1], weights)


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    area, _, _ = ScoreCounts.of(scores, positive).influences()
    return area


def calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Of the likeliest class."""
    if not len(labels):
        return 0.0
    return Calibration.of(ScoreCounts.of(probabilities.max(axis=1), probabilities.argmax(axis=1) == labels)).error


def calibration_error_by_chance(probabilities: np.ndarray) -> float:
    """What so few cases would show on average, were these probabilities exactly right."""
    draws = np.random.default_rng(0).gumbel(size=(_CHANCE_DRAWS, *probabilities.shape))
    with np.errstate(divide="ignore"):
        truths = (np.log(probabilities) + draws).argmax(axis=2)
    return float(np.mean([calibration_error(labels, probabilities) for labels in truths]))


def forgetting(truth: Truth, predictions: Predictions) -> float:
    """Points lost from an earlier domain's own round to the last, among the classes known then, by cases."""
    lost = []
    for domain, then in enumerate(predictions[:-1]):
        known = then.probabilities.any(axis=0)
        cases = np.flatnonzero((truth.domains == domain) & known[truth.labels])
        now = replace(predictions[-1], probabilities=np.where(known, predictions[-1].probabilities, -1))
        right_then, right_now = (each.labels[cases] == truth.labels[cases] for each in (then, now))
        lost.extend(right_then.astype(int) - right_now)
    return 100 * float(np.mean(lost)) if lost else 0.0


def figures(truth: Truth, predictions: Predictions) -> dict:
    """Calibration is that of the cases that get a label."""
    labels, last = truth.labels, predictions[-1]
    by_round = [accuracy(confusion(labels[: len(each.labels)], each)) for each in predictions]
    over_time = {
        "accuracy_by_round": by_round,
        "average_accuracy": float(np.mean(by_round)),
        "forgetting": forgetting(truth, predictions),
    }
    return (over_time if len(predictions) > 1 else {}) | {
        "accuracy": by_round[-1],
        "balanced_accuracy": balanced_accuracy(confusion(labels, last)),
        "recalls": recalls(confusion(labels, last)).tolist(),
        "auc": float(np.mean([auc(last.probabilities[:, label], labels == label) for label in np.unique(labels)])),
        "calibration_error": calibration_error(labels[~last.unfamiliar], last.probabilities[~last.unfamiliar]),
        "calibration_error_by_chance": calibration_error_by_chance(last.probabilities[~last.unfamiliar]),
        "unfamiliar_percent": 100 * float(last.unfamiliar.mean()),
    }


def mean_figures(truth: Truth, runs: Sequence[Predictions]) -> dict:
    """Over runs with other noise or other folds. `spread` has the standard deviations between them."""
    each = [figures(truth, run) for run in runs]
    results = {name: np.mean([one[name] for one in each], axis=0).tolist() for name in each[0]}
    if len(runs) > 1:
        results["spread"] = {name: float(np.std([one[name] for one in each], ddof=1)) for name in HEADLINES}
    return results | {"runs": len(runs)}


def bootstrap(truth: Truth, runs: Sequence[Predictions]) -> np.ndarray:
    """[resamples, 2] of the `HEADLINES`' means. Every method gets the same patients, so differences pair."""
    random = np.random.default_rng(0)
    patients = truth.patients.max() + 1
    labels, answers = np.tile(truth.labels, len(runs)), Answers.joined([run[-1] for run in runs])
    samples = []
    for _ in range(RESAMPLES):
        draws = np.bincount(random.integers(patients, size=patients), minlength=patients)
        counts = confusion(labels, answers, np.tile(draws[truth.patients], len(runs)))
        samples.append((accuracy(counts), balanced_accuracy(counts)))
    return np.array(samples)


def interval(samples: np.ndarray) -> list[float]:
    return np.percentile(samples, (2.5, 97.5)).tolist()
