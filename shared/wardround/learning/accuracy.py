"""Percentages from a confusion matrix, [true, predicted]. Reading a result needs no torch."""

import numpy as np


def accuracy(confusion: np.ndarray) -> float:
    return float(100 * confusion.trace() / confusion.sum())


def recalls(confusion: np.ndarray) -> np.ndarray:
    """[labels], NaN for a class with no case."""
    cases = confusion.sum(axis=1)
    return 100 * confusion.diagonal() / np.where(cases, cases, np.nan)


def balanced_accuracy(confusion: np.ndarray) -> float:
    return float(np.nanmean(recalls(confusion)))
