"""The table of answers against the truth, [true, answer], and its percentages. Its counts may be weighted."""

import numpy as np


def confusion_matrix(
    truths: np.ndarray, answers: np.ndarray, labels: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """[labels, labels + 1] from ids [cases]. The answer with the id `labels` is "unfamiliar"."""
    cells = np.bincount(truths * (labels + 1) + answers, weights, minlength=labels * (labels + 1))
    return cells.reshape(labels, labels + 1)


def accuracy(confusion: np.ndarray) -> float:
    return float(100 * confusion.trace() / confusion.sum())


def recalls(confusion: np.ndarray) -> np.ndarray:
    """[labels], NaN for a class with no case."""
    cases = confusion.sum(axis=1)
    return 100 * confusion.diagonal() / np.where(cases, cases, np.nan)


def balanced_accuracy(confusion: np.ndarray) -> float:
    return float(np.nanmean(recalls(confusion)))
