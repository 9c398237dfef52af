"""A domain's embeddings, and the plain statistics of them that its releases are made from."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

_MIXES_FOR_AN_AXIS = 3
_SUBSPACE_STEPS = 3


@dataclass(frozen=True)
class Sample:
    """`embeddings` is [cases, features]. `labels` and `patients` are [cases], of small integers.

    Test cases of a method with no backbone also have their `appearances` [cases, features]. An embedding
    joins so many `parts` of one width, and ends with so many `measurements`.
    """

    embeddings: Tensor
    labels: Tensor
    patients: Tensor
    appearances: Tensor | None = None
    measurements: int = 0
    parts: int = 1

    @property
    def patient_count(self) -> int:
        return len(self.patients.unique())

    def where(self, chosen: Tensor) -> Self:
        return self._of(self.embeddings[chosen], self.labels[chosen], self.patients[chosen])

    def joined(self, other: Self) -> Self:
        """The two must number their patients alike."""
        return self._of(
            torch.cat([self.embeddings, other.embeddings]),
            torch.cat([self.labels, other.labels]),
            torch.cat([self.patients, other.patients]),
        )

    def by_patient(self) -> Self:
        """One row for each patient in each of their classes: the mean of those cases."""
        pairs, rows = torch.stack([self.patients, self.labels], dim=1).unique(dim=0, return_inverse=True)
        return self._of(group_means(self.embeddings, rows, len(pairs)), pairs[:, 1], pairs[:, 0])

    def rows_of_patient(self) -> Tensor:
        """[cases]: how many rows each row's patient has."""
        return self.patients.bincount()[self.patients]

    def _of(self, embeddings: Tensor, labels: Tensor, patients: Tensor) -> Self:
        return replace(self, embeddings=embeddings, labels=labels, patients=patients, appearances=None)


def group_means(points: Tensor, groups: Tensor, count: int) -> Tensor:
    """[count, width], from `points` [rows, width] and their `groups` [rows]. An empty group's is zero."""
    sums = points.new_zeros(count, points.shape[1]).index_add(0, groups, points)
    return sums / groups.bincount(minlength=count).clamp(min=1)[:, None]


def patient_means(values: Tensor, patients: Tensor) -> Tensor:
    """[patients, width]: each patient's mean of `values` [cases, width], since their cases are not independent."""
    distinct, rows = patients.unique(return_inverse=True)
    return group_means(values, rows, len(distinct))


def residuals(points: Tensor, labels: Tensor) -> Tensor:
    """Each point less its class mean, lengthened by what that mean took from it."""
    counts = labels.bincount()
    lengthening = (counts / (counts - 1).clamp(min=1)).sqrt()
    return (points - group_means(points, labels, len(counts))[labels]) * lengthening[labels, None]


def clipped(points: Tensor, length: float) -> Tensor:
    """`points` [rows, width], with those that are longer than `length` shortened to it."""
    return points * (length / points.norm(dim=1, keepdim=True).clamp(min=1e-30)).clamp(max=1)


def leading_mixes(factor: Tensor, axes: int) -> Tensor:
    """[..., few, rows], orthonormal: mixes of the rows of `factor` [..., rows, width] that hold its main `axes`.

    This is subspace iteration, whose time grows only as the rows do.
    """
    rows, few = factor.shape[-2], _MIXES_FOR_AN_AXIS * axes
    if rows <= few:
        return torch.eye(rows, dtype=factor.dtype)
    mixes = torch.randn(rows, few, generator=torch.Generator().manual_seed(0)).to(factor.dtype)
    for _ in range(_SUBSPACE_STEPS):
        mixes = torch.linalg.qr(factor @ (factor.mT @ mixes)).Q
    return mixes.mT


def folds_of(sample: Sample, count: int) -> Tensor:
    """[cases]: patients dealt into `count` folds, class by class."""
    patients, rows = sample.patients.unique(return_inverse=True)
    labels = torch.zeros_like(patients).scatter_reduce(0, rows, sample.labels, "amax")
    places = labels.argsort(stable=True).argsort()
    return (places % count)[rows]
