"""Every figure of a method, from one set of predictions."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from wardround.learning.accuracy import accuracy, balanced_accuracy, recalls

CALIBRATION_BINS = 10
RESAMPLES = 1000


@dataclass(frozen=True)
class Truth:
    """Each is [cases], over the `test` rows of all domains in order of arrival, which `domains` numbers from 0."""

    labels: np.ndarray
    domains: np.ndarray
    patients: np.ndarray


# One array [cases so far, labels] for each round, with 0 for a class that the round's model does not know.
# A method with no comparable rounds has only its last.
Predictions = list[np.ndarray]


def confusion(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    count = probabilities.shape[1]
    return np.bincount(labels * count + probabilities.argmax(axis=1), minlength=count**2).reshape(count, count)


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    positives, negatives = positive.sum(), (~positive).sum()
    return float((rankdata(scores)[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))


def calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The gap between confidence and accuracy in bins of equal width, weighted by cases."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - (probabilities.argmax(axis=1) == labels))).sum() / len(labels))


def forgetting(truth: Truth, predictions: Predictions) -> float:
    """Points lost from an earlier domain's own round to the last, among the classes known then, by cases."""
    lost = []
    for domain, then in enumerate(predictions[:-1]):
        known = then.any(axis=0)
        cases = np.flatnonzero((truth.domains == domain) & known[truth.labels])
        right_then = then[cases].argmax(axis=1) == truth.labels[cases]
        right_now = np.where(known, predictions[-1][cases], -1).argmax(axis=1) == truth.labels[cases]
        lost.extend(right_then.astype(int) - right_now)
    return 100 * float(np.mean(lost)) if lost else 0.0


def figures(truth: Truth, predictions: Predictions) -> dict:
    labels, last = truth.labels, predictions[-1]
    by_round = [accuracy(confusion(labels[: len(each)], each)) for each in predictions]
    over_time = {
        "accuracy_by_round": by_round,
        "average_accuracy": float(np.mean(by_round)),
        "forgetting": forgetting(truth, predictions),
    }
    return (over_time if len(predictions) > 1 else {}) | {
        "accuracy": by_round[-1],
        "balanced_accuracy": balanced_accuracy(confusion(labels, last)),
        "recalls": recalls(confusion(labels, last)).tolist(),
        "auc": float(np.mean([auc(last[:, label], labels == label) for label in np.unique(labels)])),
        "calibration_error": calibration_error(labels, last),
    }


def bootstrap(truth: Truth, final: np.ndarray) -> np.ndarray:
    """[resamples, 2] of accuracy and balanced accuracy. Every method gets the same patients, so differences pair."""
    random = np.random.default_rng(0)
    patients = truth.patients.max() + 1
    samples = []
    for _ in range(RESAMPLES):
        draws = np.bincount(random.integers(patients, size=patients), minlength=patients)
        cases = np.repeat(np.arange(len(truth.labels)), draws[truth.patients])
        counts = confusion(truth.labels[cases], final[cases])
        samples.append((accuracy(counts), balanced_accuracy(counts)))
    return np.array(samples)


def interval(samples: np.ndarray) -> list[float]:
    return np.percentile(samples, (2.5, 97.5)).tolist()
