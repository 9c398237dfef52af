"""Scores that guess whether a case was in a site's data. Higher means more likely a member.

`residuals` [cases, features] are the candidates less the site's released class means. `reference` is a factor
of the within-class covariance at other sites, which tells the attacker what is ordinary.
"""

import torch
from torch import Tensor

from wardround.learning.statistics import solve_ridge


def mean_agreement(offsets: Tensor, mean_offsets: Tensor, reference: Tensor, relative_ridge: float) -> Tensor:
    """How far a case lies from other sites' class mean in the direction that the released mean does, whitened."""
    distinct, rows = mean_offsets.unique(dim=0, return_inverse=True)
    ridge = relative_ridge * float(reference.square().sum(dim=0).mean())
    return (offsets * solve_ridge(reference, distinct, ridge)[rows]).sum(dim=1)


def mahalanobis(points: Tensor, covariance: Tensor) -> Tensor:
    return (points.double() @ torch.linalg.pinv(covariance.double(), rtol=1e-7) * points).sum(dim=1).float()


def size_along(residuals: Tensor, axes: Tensor, reference: Tensor) -> Tensor:
    """The squared size of each residual along `axes` [features, width], in units of other sites' spread."""
    spread = reference @ axes
    return mahalanobis(residuals @ axes, spread.T @ spread)


def exact_covariance(residuals: Tensor, own: Tensor) -> Tensor:
    """Mahalanobis distance under the covariance own^T own, which no site releases: the test must catch it."""
    ridge = 1e-3 * float(own.square().sum(dim=0).mean())
    return -(solve_ridge(own, residuals, ridge) * residuals).sum(dim=1)
