"""Counts that say how a classifier fares, and whether a change in them is more than chance."""

import torch
from scipy.special import bdtrc
from torch import Tensor

from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.protocol.replies import Comparison


def count_confusion(labels: Tensor, predicted: Tensor, label_count: int) -> Tensor:
    """[true, predicted]"""
    return (labels * label_count + predicted).bincount(minlength=label_count**2).view(label_count, label_count)


def compare(previous: Head, before: Sample, head: Head, after: Sample) -> Comparison:
    """Two classifiers on the same cases, each with its own embeddings, among the classes that `previous` knew.

    It counts patients, because one patient's cases are not independent.
    """
    known = previous.label_ids
    right_before = previous.classify(before.embeddings) == before.labels
    right_after = head.classify(after.embeddings, among=known) == after.labels
    gains = after.patients.bincount(right_after.float() - right_before.float())
    return Comparison(
        patients=after.patient_count,
        better=int((gains > 0).sum()),
        worse=int((gains < 0).sum()),
        taken_for_new=len(after.patients[~torch.isin(head.classify(after.embeddings), known)].unique()),
    )


def sign_test(worse: int, better: int) -> float:
    """The chance of at least this many `worse` if each change were a coin toss."""

    return float(bdtrc(worse - 1, worse + better, 0.5)) if worse else 1.0
