"""Class means with (epsilon, DELTA) differential privacy for adding or removing one patient, with all their cases.

OpenDP draws the noise, from the system's secure source, and does the accounting.
"""

import functools
import math

import opendp.prelude as dp
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor

from wardround.learning.statistics import Sample
from wardround.protocol.replies import Means, Noise

DELTA = 1e-5
# Each release is one Gaussian mechanism. Their zero-concentrated budgets add up to the whole.
_SHARES = {"counts": 0.05, "centre": 0.25, "sums": 0.7}
# The squared length to which a patient's offset from the centre is clipped, for each part of the embedding.
_CLIP_SQUARED = 1 / 3
_CHANCE_OF_A_FALSE_CLASS = 0.01
_CLEAR_OF_NOISE = 3.2

dp.enable_features("contrib")


def private_means(sample: Sample, label_count: int, parts: int, epsilon: float, min_patients: int) -> Means:
    """`sample` must hold all of a domain's teaching cases, however small their class: noisy counts choose the classes.

    Its embeddings have a squared length of `parts`, and come from a model that never saw these patients.
    """
    scales = {name: noise_scale(epsilon) / math.sqrt(share) for name, share in _SHARES.items()}
    labels, points, weights = patient_means(sample)
    counts = _noised(torch.zeros(label_count).index_add(0, labels, weights), scales["counts"])
    least = max(min_patients, -scales["counts"] * ndtri(_CHANCE_OF_A_FALSE_CLASS / label_count))
    kept = counts >= least
    counts = counts.round().long() * kept
    means, clip = torch.zeros(label_count, points.shape[1]), math.sqrt(_CLIP_SQUARED * parts)
    if kept.any():
        chosen = weights * kept[labels]
        centre = _centre(chosen @ _clipped(points, math.sqrt(parts)), int(counts.sum()), scales["centre"] * parts**0.5)
        sums = means.index_add(0, labels, _clipped(points - centre, clip) * weights[:, None])
        means[kept] = centre + _noised(sums[kept], scales["sums"] * clip) / counts[kept, None]
    noise = Noise(epsilon=epsilon, delta=DELTA, deviation=scales["sums"] * clip)
    return Means(counts=counts.numpy(), means=means.numpy(), left_out=0, noise=noise)


def patient_means(sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """The label, mean embedding and weight of each patient in each of their classes. A patient's weights sum to 1."""
    pairs, groups = torch.stack([sample.patients, sample.labels], dim=1).unique(dim=0, return_inverse=True)
    points = torch.zeros(len(pairs), sample.embeddings.shape[1])
    points.index_add_(0, groups, sample.embeddings * sample.weights()[:, None])
    return pairs[:, 1], points, 1 / pairs[:, 0].bincount()[pairs[:, 0]]


@functools.cache
def noise_scale(epsilon: float) -> float:
    """The standard deviation at which one release of sensitivity 1 spends the whole budget."""

    def measurement(scale: float) -> dp.Measurement:
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian(scale)), DELTA)

    return float(dp.binary_search_param(measurement, d_in=1.0, d_out=(epsilon, DELTA), bounds=(1e-2, 1e4)))


def _gaussian(scale: float) -> dp.Measurement:
    return dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T=float, nan=False)), dp.l2_distance(T=float), scale)


def _noised(values: Tensor, scale: float) -> Tensor:
    return torch.tensor(_gaussian(float(scale))(values.flatten().tolist())).view_as(values)


def _clipped(points: Tensor, length: float) -> Tensor:
    return F.normalize(points, dim=1, eps=length) * length


def _centre(total: Tensor, patients: int, scale: float) -> Tensor:
    """A noisy mean of all patients, to clip around. Coordinates that do not stand clear of the noise are shrunk."""
    mean, deviation = _noised(total, scale) / patients, scale / patients
    signal_share = (1 - deviation**2 / mean.square().mean()).clamp(min=0)
    return torch.where(mean.abs() > _CLEAR_OF_NOISE * deviation, mean, signal_share * mean)
