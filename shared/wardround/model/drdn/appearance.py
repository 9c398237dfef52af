"""How a case looks, in fixed statistics of colour and texture, and the region of those in which a domain lies.

A network that is learnt from scratch maps any image onto its classes, so its embeddings cannot tell a strange one.
These statistics need no training. So a domain's region also holds under every later network.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.protocol.replies import FOLDS, MAX_RADIUS, Appearance
from wardround.protocol.tasks import Familiar

# Stored regions are in terms of `describe`, which is therefore part of the model format.
FEATURES_PER_INPUT = 45
_SIZE_PX = 64
_SCALES = 4
_BRIGHTNESS_AND_TINTS = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]])
# About half a grey level. Less contrast than this counts as none.
_FAINT = 0.002

# No feature is taken to vary less than this. Each is scaled so that kinds of image differ in it by about 1.
_LEAST_DEVIATION = 0.03
_PRIOR_CASES_PER_FEATURE = 0.02
_REWEIGHTINGS = 3
_RADIUS_DEVIATIONS = 2.5
# Few patients give an uncertain spread. This widens the radius about as Student's t does.
_DOUBLING_PATIENTS = 3
_LEAST_RADIUS = 1.0


def describe(pixels: Tensor) -> Tensor:
    """[cases, inputs, views, 3, size, size] from 0 to 255, to [cases, inputs * FEATURES_PER_INPUT].

    Views are averaged.
    """
    pictures = F.interpolate(pixels.flatten(0, 2).float(), _SIZE_PX, mode="bilinear", antialias=True) / 255
    channels = torch.einsum("oc,nchw->nohw", _BRIGHTNESS_AND_TINTS, pictures)
    features = [_colour(channels)]
    for _ in range(_SCALES):
        features.append(_texture(channels))
        channels = F.avg_pool2d(channels, 2)
    return torch.cat(features, dim=1).unflatten(0, pixels.shape[:3]).mean(dim=2).flatten(1)


def appearance_of(described: Tensor, patients: Tensor) -> Appearance:
    """The region of a domain's cases, `described` as [cases, features]. All of it comes from means over the domain.

    Its radius is set by how far the cases of `patients` [cases] lie from a region that was made without them.
    """
    distinct, places = patients.unique(return_inverse=True)
    points, folds = described.double(), places % FOLDS
    # A whole covariance of so few would give away the span of their own descriptions.
    is_diagonal = len(distinct) <= points.shape[1]
    left_out = [_distances(points[folds == fold], *_fit(points[folds != fold], is_diagonal)) for fold in range(FOLDS)]
    logs = torch.cat(left_out).clamp(min=_FAINT).log()
    deviations = _RADIUS_DEVIATIONS * (1 + _DOUBLING_PATIENTS / len(distinct))
    radius = float((logs.mean() + deviations * logs.std()).exp().clamp(_LEAST_RADIUS, MAX_RADIUS))
    centre, whitening = _fit(points, is_diagonal)
    return Appearance(centre=centre.float().numpy(), whitening=whitening.float().numpy(), radius=radius)


def joined(appearances: Sequence[Appearance]) -> Familiar:
    return Familiar(
        centres=np.stack([each.centre for each in appearances]),
        radii=np.array([each.radius for each in appearances], np.float32),
        whitenings=np.stack([each.whitening for each in appearances]),
    )


def lies_outside(described: Tensor | None, familiar: Familiar) -> Tensor:
    """[cases]: whether each of the `described` [cases, features] is in none of the regions that were `joined`."""
    if described is None:
        raise ValueError("Regions of appearance need each case's appearance.")
    offsets = described.double() - torch.tensor(familiar.centres)[:, None]
    distances = (offsets @ torch.tensor(familiar.whitenings).double()).norm(dim=2)
    return (torch.tensor(familiar.radii) < distances.T).all(dim=1)


def _colour(channels: Tensor) -> Tensor:
    """[pictures, 9]: each channel's mean and contrast, and how its middle differs from the whole."""
    mean = _mean(channels)
    middle = _mean(F.adaptive_avg_pool2d(channels, 4)[..., 1:3, 1:3])
    return torch.cat([5 * mean, _log(channels.std(dim=(2, 3))), 5 * (middle - mean)], dim=1)


def _texture(channels: Tensor) -> Tensor:
    """[pictures, 9]: how strong, sparse, grainy and straight the edges are, and whether the tints share them."""
    steps, sums = channels.diff(dim=3), channels[..., 1:] + channels[..., :-1]
    across, down = steps[:, :, 1:] + steps[:, :, :-1], sums.diff(dim=2)
    edges = torch.hypot(across, down)
    strength, energy = _mean(edges), _mean(edges.square()).sqrt()
    sparseness = _log(energy[:, 0]) - _log(strength[:, 0])
    grain = _log(_mean(steps[:, 0].diff(dim=1).abs())) - _log(strength[:, 0])
    # Twice an edge's angle is the same on both its sides. Four times is the same for upright and level edges too.
    angles = torch.atan2(down[:, 0], across[:, 0])
    weights = edges[:, 0] / (strength[:, 0, None, None] + _FAINT)
    parallel = _mean(torch.polar(weights, 2 * angles)).abs()
    upright = _mean(weights * torch.cos(4 * angles))
    shared = _mean(across[:, :1] * across[:, 1:] + down[:, :1] * down[:, 1:])
    correlations = shared / (energy[:, :1] * energy[:, 1:] + _FAINT**2)
    shape = torch.stack([2 * sparseness, 2 * grain, 3 * parallel, 3 * upright], dim=1)
    return torch.cat([_log(strength), shape, correlations], dim=1)


def _mean(pictures: Tensor) -> Tensor:
    return pictures.mean(dim=(-2, -1))


def _log(contrast: Tensor) -> Tensor:
    return (contrast + _FAINT).log()


def _fit(points: Tensor, is_diagonal: bool) -> tuple[Tensor, Tensor]:
    """A centre and a whitening. Far cases weigh less, or a few grey photographs would make every scan familiar."""
    weights = torch.ones(len(points), dtype=points.dtype)
    for _ in range(_REWEIGHTINGS):
        distances = _distances(points, *_weighted_fit(points, weights, is_diagonal)).clamp(min=_FAINT)
        weights = (distances.median() / distances).clamp(max=1) ** 4
    return _weighted_fit(points, weights, is_diagonal)


def _weighted_fit(points: Tensor, weights: Tensor, is_diagonal: bool) -> tuple[Tensor, Tensor]:
    cases, features = points.shape
    shares = weights / weights.sum()
    centre = shares @ points
    covariance = (points - centre).T * shares @ (points - centre)
    prior_cases = _PRIOR_CASES_PER_FEATURE * features
    shrinkage = 1.0 if is_diagonal else prior_cases / (prior_cases + cases)
    covariance = covariance.lerp(covariance.diag().diag(), shrinkage) + _LEAST_DEVIATION**2 * torch.eye(features)
    return centre, torch.linalg.cholesky(torch.linalg.inv(features * covariance))


def _distances(points: Tensor, centre: Tensor, whitening: Tensor) -> Tensor:
    """[cases]: Mahalanobis distances, in a unit that makes a usual one about 1."""
    return ((points - centre) @ whitening).norm(dim=1)
