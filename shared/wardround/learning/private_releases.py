"""The same two releases with differential privacy, for adding or removing one patient with all their cases.

Nothing is measured here. Each patient's vector is clipped, and the noise suits the longest that one can be.
"""

import math

import torch
from scipy.special import ndtri
from torch import Tensor

from wardround.learning.exposure import Protection, SecretNoise
from wardround.learning.releases import centre_of
from wardround.learning.statistics import Sample, clipped
from wardround.protocol.replies import Projection, Summary

# About this share of an embedding's squared length varies within a class.
USUAL_VARIANCE_SHARE = 0.22
_USUAL_MEASURED_VARIANCE = 0.001

# Of the limit. Without a centre from the coordinator, finding one takes its share from the means.
_SHARES = {"counts": 0.06, "means": 0.59, "projected means": 0.28, "scatter": 0.07}
_CENTRE_SHARE = 0.2
# Squared lengths, as shares of an embedding's, and as multiples of the basis's width.
_MEANS_CLIP = 0.3
_PROJECTED_CLIP = 1.2
_CHANCE_OF_A_FALSE_CLASS = 0.02
_CLEAR_OF_NOISE = 3.2


def summarise_privately(
    sample: Sample, label_count: int, parts: int, centre: Tensor | None, epsilon: float, least: int, noise: SecretNoise
) -> Summary:
    """`sample` must hold all of a domain's teaching cases, however small their class: noisy counts choose the classes.

    Its embeddings have a squared length of `parts`, and come from a model that never saw these patients. A class is
    kept if its noisy count reaches `least`.
    """
    limit = Protection.at_epsilon(epsilon).limit
    patients = sample.by_patient()
    labels, weights = patients.labels, 1 / patients.rows_of_patient()
    count_deviation = 1 / math.sqrt(_SHARES["counts"] * limit)
    counts = torch.zeros(label_count).index_add(0, labels, weights) + count_deviation * noise.normal(label_count)
    kept = counts >= max(least, -count_deviation * ndtri(_CHANCE_OF_A_FALSE_CLASS / label_count))
    counts = counts.round().long() * kept
    share = _SHARES["means"]
    if centre is None:
        total = (weights * kept[labels]) @ clipped(patients.embeddings, math.sqrt(parts))
        centre = _noisy_centre(total, max(int(counts.sum()), 1), math.sqrt(parts / _CENTRE_SHARE / limit), noise)
        share -= _CENTRE_SHARE
    clip = math.sqrt(_MEANS_CLIP * parts)
    offsets, deviations = _noisy_means(patients, centre, counts, clip, share * limit, noise)
    return Summary(
        policy="standard",
        epsilon=epsilon,
        patients=counts.numpy(),
        cases=counts.numpy(),
        means=((centre + offsets) * kept[:, None]).float().numpy(),
        deviations=deviations.float().numpy(),
        axes=torch.zeros(0, len(centre)).numpy(),
        within=USUAL_VARIANCE_SHARE * parts,
        measurements=sample.measurements,
        measured_within=_USUAL_MEASURED_VARIANCE * sample.measurements,
    )


def project_privately(sample: Sample, sent: Summary, basis: Tensor, centre: Tensor, noise: SecretNoise) -> Projection:
    """The second release of the domain that `sent` this private summary."""
    assert sent.epsilon
    limit, counts = Protection.at_epsilon(sent.epsilon).limit, torch.tensor(sent.patients)
    patients = sample.by_patient()
    points = Sample(patients.embeddings @ basis.T, patients.labels, patients.patients)
    middle, clip = basis @ centre, math.sqrt(_PROJECTED_CLIP * len(basis))
    offsets, deviations = _noisy_means(points, middle, counts, clip, _SHARES["projected means"] * limit, noise)
    means = (middle + offsets) * (counts > 0)[:, None]
    # Where a class's noisy mean is far off, the domain's centre is the better point to measure its patients from.
    anchors = torch.where(deviations[:, None] < 0.5, means, centre_of(counts, means))
    spread = clipped(points.embeddings - anchors[points.labels], clip)
    weights = (counts > 0)[points.labels] / points.rows_of_patient() / counts.sum()
    deviation = clip**2 / math.sqrt(_SHARES["scatter"] * limit) / int(counts.sum())
    draws = deviation * noise.normal(len(basis), len(basis))
    return Projection(
        basis=basis.numpy(),
        means=means.float().numpy(),
        deviations=deviations.float().numpy(),
        scatter=((spread * weights[:, None]).T @ spread + (draws + draws.T) / 2).float().numpy(),
        scatter_patients=1 / (1 / int(counts.sum()) + deviation**2 / 2),
    )


def _noisy_means(
    patients: Sample, centre: Tensor, counts: Tensor, clip: float, exposure: float, noise: SecretNoise
) -> tuple[Tensor, Tensor]:
    """Each class's mean offset from `centre` [labels, width], and its noise's deviation [labels]."""
    offsets = clipped(patients.embeddings - centre, clip) / patients.rows_of_patient()[:, None]
    sums = offsets.new_zeros(len(counts), offsets.shape[1]).index_add(0, patients.labels, offsets)
    deviation = clip / math.sqrt(exposure)
    shares = (counts > 0) / counts.clamp(min=1)
    return (sums + deviation * noise.normal(*sums.shape)) * shares[:, None], deviation * shares


def _noisy_centre(total: Tensor, patients: int, deviation: float, noise: SecretNoise) -> Tensor:
    """A noisy mean of all patients, to clip around. Coordinates that do not stand clear of the noise are shrunk."""
    mean = (total + deviation * noise.normal(len(total))) / patients
    error = deviation / patients
    signal_share = (1 - error**2 / mean.square().mean()).clamp(min=0)
    return torch.where(mean.abs() > _CLEAR_OF_NOISE * error, mean, signal_share * mean).float()
