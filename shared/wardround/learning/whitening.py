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
# About this share of an embedding's squared length varies within a class.
_USUAL_VARIANCE_SHARE = 0.25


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

    @property
    def signal_share(self) -> float:
        """How much of the squared distance between the class means is more than their sampling error."""
        counts = self.counts[self.counts > 0]
        variance = self.mean_variance * self.means.shape[1] * counts.sum() / (counts - 1).sum().clamp(min=1)
        error = variance * (1 / counts).sum() * (1 - 1 / len(counts))
        return float(1 - error / self.targets.square().sum().clamp(min=_NEGLIGIBLE))


def pool_means(counts: Tensor, means: Tensor, squared_length: float, deviations: Tensor) -> Pooled:
    """`counts` is [domains, labels] and `means` [domains, labels, features].

    `deviations` [domains] is the noise on each coordinate of a class's sum. A noisy mean weighs as much as the
    cases that would make it equally precise.
    """
    features, usual_variance = means.shape[-1], _USUAL_VARIANCE_SHARE * squared_length
    worth = counts / (1 + features * deviations[:, None] ** 2 / (usual_variance * counts.clamp(min=1)))
    shares = (worth / worth.sum())[..., None]
    pooled = (shares * means).sum(dim=0) / shares.sum(dim=0).clamp(min=1e-12)
    offsets = (shares.sqrt() * (means - pooled))[counts > 0]
    # Sites get this factor. Rotated, it tells them the scatter but not each other's means.
    _, lengths, axes = torch.linalg.svd(offsets, full_matrices=False)
    between = (lengths[:, None] * axes)[lengths > _NEGLIGIBLE]
    # Every embedding has the same length, so exact means give the variance.
    exact = counts * (deviations == 0)[:, None]
    variance = (
        squared_length - (exact * means.square().sum(dim=-1)).sum() / exact.sum() if exact.any() else usual_variance
    )
    if deviations.any():
        noise = features * (F.normalize(worth, p=1, dim=0) * deviations[:, None] / counts.clamp(min=1)).square().sum(0)
        known = counts.any(dim=0)
        pooled[known] = _without_noise(pooled[known], worth.sum(dim=0)[known], noise[known])
    return Pooled(counts.sum(dim=0), pooled, between, float(variance) / features)


def _without_noise(means: Tensor, weights: Tensor, noise: Tensor) -> Tensor:
    """Where the true means are expected to lie, in the span of noisy `means` [classes, features].

    Noise of squared length `noise` [classes] adds to the distances between them, and would pass for certainty.
    """
    centring = torch.eye(len(means)) - weights / weights.sum()
    offsets = centring @ means
    seen = offsets @ offsets.T
    sizes, axes = torch.linalg.eigh(seen - centring * noise @ centring.T)
    real = axes * sizes.clamp(min=0) @ axes.T + _SINGULAR_VALUE_FLOOR * seen
    return means - offsets + real @ torch.linalg.pinv(seen, rtol=_NEGLIGIBLE) @ offsets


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
        scale=_expected_scale(means, pooled.signal_share),
        log_prior=prior_weight * (counts / counts.sum()).log(),
    )


def _expected_scale(means: Tensor, signal_share: float) -> Tensor:
    """Gaussian classes would give |mean| * |case|. Half of that suits real ones, less what is only sampling error."""
    length = means.norm(dim=1).mean()
    return (signal_share * length * (length**2 + means.shape[1] + LIFT**2).sqrt() / 2).clamp(1, 10)
