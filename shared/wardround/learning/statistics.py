"""What a domain computes from its own embeddings, and how much of it a domain of its size may release."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

BASE_RIDGE = 20.0
# Under these sizes the membership test (benchmarks/membership.py) could tell who was in the data.
MIN_PATIENTS_FOR_DIRECTIONS = 400
PATIENTS_FOR_BASE_RIDGE = 750
PATIENTS_PER_SCATTER_CELL = 0.9
DIRECTION_NOISE = 0.55


@dataclass(frozen=True)
class Sample:
    """`embeddings` is [cases, features]. `labels` and `patients` are [cases], of small integers."""

    embeddings: Tensor
    labels: Tensor
    patients: Tensor

    @property
    def patient_count(self) -> int:
        return len(self.patients.unique())

    def patients_by_label(self, label_count: int) -> Tensor:
        return torch.stack([self.patients, self.labels]).unique(dim=1)[1].bincount(minlength=label_count)

    def where(self, chosen: Tensor) -> "Sample":
        return Sample(self.embeddings[chosen], self.labels[chosen], self.patients[chosen])

    def weights(self) -> Tensor:
        """[cases]. A patient's cases in a class share a weight of 1, so no mean is mostly one patient."""
        pairs = torch.stack([self.patients, self.labels], dim=1)
        _, groups, sizes = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        return 1 / sizes[groups]


def class_means(sample: Sample, label_count: int) -> tuple[Tensor, Tensor]:
    """Cases [labels] and means [labels, features], both zero for a class with no case."""
    weights = sample.weights()
    totals = torch.zeros(label_count).index_add(0, sample.labels, weights)
    sums = torch.zeros(label_count, sample.embeddings.shape[1])
    sums.index_add_(0, sample.labels, sample.embeddings * weights[:, None])
    return sample.labels.bincount(minlength=label_count), sums / totals.clamp(min=1)[:, None]


def covariance_factor(sample: Sample) -> Tensor:
    """R [cases, features], such that R^T R is the within-class covariance. It never leaves the site."""
    _, means = class_means(sample, int(sample.labels.max()) + 1)
    weights = sample.weights()
    return (sample.embeddings - means[sample.labels]) * (weights / weights.sum()).sqrt()[:, None]


def solve_ridge(factor: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """targets (F^T F + ridge I)^-1, for `factor` F [rows, features] and `targets` [count, features]."""
    factor, targets, ridge = factor.double(), targets.double(), max(ridge, 1e-12)
    rows, features = factor.shape
    if rows >= features:
        solved = torch.linalg.solve(factor.T @ factor + ridge * torch.eye(features), targets, left=False)
    else:
        # Woodbury's identity: the system is then only as large as the number of cases.
        gram = factor @ factor.T + ridge * torch.eye(rows)
        solved = (targets - torch.linalg.solve(gram, targets @ factor.T, left=False) @ factor) / ridge
    return solved.float()


def relative_ridge(patients: int) -> float:
    """In units of the mean variance. It rises as a domain shrinks, which blurs each patient's share."""
    return BASE_RIDGE * max(1, PATIENTS_FOR_BASE_RIDGE / patients) ** 2


def directions(sample: Sample, targets: Tensor, between: Tensor) -> Tensor | None:
    """(own covariance + between-site scatter + ridge)^-1 applied to each row of `targets`."""
    if sample.patient_count < MIN_PATIENTS_FOR_DIRECTIONS:
        return None
    own = covariance_factor(sample)
    ridge = relative_ridge(sample.patient_count) * float(own.square().sum(dim=0).mean())
    return solve_ridge(torch.cat([own, between]), targets, ridge)


def blurred(directions: Tensor, secret: bytes, question: bytes) -> Tensor:
    """With noise of nearly its own length on each row. It hides fine detail, and leaves the basis as good.

    One half is always the same, so that rounds cannot be averaged. The other is new for each `question`, so that
    two answers cannot be subtracted.
    """
    draws = (np.random.default_rng([*key]).standard_normal(directions.shape) for key in (secret, secret + question))
    deviations = DIRECTION_NOISE * directions.square().mean(dim=1, keepdim=True).sqrt()
    return directions + deviations * torch.tensor(sum(draws)).float()


def scatter(sample: Sample, basis: Tensor) -> tuple[Tensor | None, float]:
    """The within-class covariance in `basis` [features, width], if it may be released, and its mean variance."""
    projected = covariance_factor(sample) @ basis
    covariance = projected.T @ projected
    may_release = sample.patient_count >= PATIENTS_PER_SCATTER_CELL * covariance.numel()
    return covariance if may_release else None, float(covariance.diagonal().mean())
