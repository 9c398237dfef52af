"""From the domains' statistics to whitened prototypes. No step sees a case or a whole covariance."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.learning.statistics import BASE_RIDGE, solve_ridge
from wardround.model.prototypes import LIFT, Head

_SINGULAR_VALUE_FLOOR = 1e-3
_EIGENVALUE_FLOOR = 1e-4
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Pooled:
    """`counts` is [labels], `means` [labels, features], and between^T between the between-site scatter."""

    counts: Tensor
    means: Tensor
    between: Tensor
    mean_variance: float

    @property
    def centre(self) -> Tensor:
        """Each class counts once. Centred on the cases, the commonest class would have no direction."""
        return self.means[self.counts > 0].mean(dim=0)

    @property
    def targets(self) -> Tensor:
        return (self.means - self.centre) * (self.counts > 0)[:, None]


def pool_means(counts: Tensor, means: Tensor, squared_length: float) -> Pooled:
    """`counts` is [domains, labels] and `means` [domains, labels, features].

    Every embedding has the same `squared_length`, so the means alone give the mean variance.
    """
    shares = (counts / counts.sum())[..., None]
    pooled = (shares * means).sum(dim=0) / shares.sum(dim=0).clamp(min=1e-12)
    offsets = (shares.sqrt() * (means - pooled))[counts > 0]
    # Sites get this factor. Rotated, it tells them the scatter but not each other's means.
    _, lengths, axes = torch.linalg.svd(offsets, full_matrices=False)
    between = (lengths[:, None] * axes)[lengths > _NEGLIGIBLE]
    variance = squared_length - float((shares * means.square()).sum())
    return Pooled(counts.sum(dim=0), pooled, between, variance / means.shape[-1])


def build_basis(pooled: Pooled, directions: Tensor) -> Tensor:
    """[features, width], orthonormal. `directions` [labels, features] is the domains' weighted sum, or zero."""
    site_free = solve_ridge(pooled.between, pooled.targets, BASE_RIDGE * pooled.mean_variance)
    rows = F.normalize(torch.cat([directions, pooled.targets, site_free]), dim=1)
    _, lengths, axes = torch.linalg.svd(rows.double(), full_matrices=False)
    return axes[lengths >= _SINGULAR_VALUE_FLOOR * lengths[0]].T.float().contiguous()


def build_head(pooled: Pooled, basis: Tensor, within: Tensor, prior_weight: float) -> Head:
    """Whitens by `within` [width, width], the pooled scatter in `basis`, plus the between-site scatter."""
    between = pooled.between @ basis
    variances, axes = torch.linalg.eigh((within + between.T @ between).double())
    floor = max(_EIGENVALUE_FLOOR * float(variances[-1]), _NEGLIGIBLE**2)
    projection = basis @ (axes / variances.clamp(min=floor).sqrt()).float()
    label_ids = pooled.counts.nonzero().flatten()
    counts, means = pooled.counts[label_ids], pooled.targets[label_ids] @ projection
    return Head(
        label_ids=label_ids,
        counts=counts,
        centre=pooled.centre,
        projection=projection,
        prototypes=F.pad(F.normalize(means, dim=1), (0, 1)),
        scale=_expected_scale(means),
        log_prior=prior_weight * (counts / counts.sum()).log(),
    )


def _expected_scale(means: Tensor) -> Tensor:
    """Gaussian classes would give |mean| * |case|. Half of that allows for the means being fitted in sample."""
    length = means.norm(dim=1).mean()
    return (length * (length**2 + means.shape[1] + LIFT**2).sqrt() / 2).clamp(1, 10)
