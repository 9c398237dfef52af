"""What a domain could do by itself, as the measure of what it gains from the study."""

import torch
from torch import Tensor

from wardround.learning.statistics import BASE_RIDGE, Sample, class_means, covariance_factor, solve_ridge
from wardround.learning.whitening import build_basis, build_head, pool_means


def classify_alone(own: Sample, embeddings: Tensor, prior_weight: float) -> Tensor:
    """Label ids for `embeddings`, by prototypes from `own` alone. Nothing is sent, so nothing is noised or withheld."""
    counts, means = class_means(own, int(own.labels.max()) + 1)
    if counts.count_nonzero() == 1:
        return own.labels[:1].expand(len(embeddings))
    pooled = pool_means(counts[None], means[None], float(own.embeddings[0].square().sum()), torch.zeros(1))
    factor = covariance_factor(own)
    basis = build_basis(pooled, solve_ridge(factor, pooled.targets, BASE_RIDGE * pooled.mean_variance))
    spread = factor @ basis
    return build_head(pooled, basis, spread.T @ spread, prior_weight).classify(embeddings)
