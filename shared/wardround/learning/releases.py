"""The two releases that a classifier is made of, each with the noise that the domain's own data calls for.

The summary holds whole class means, so a small class needs much noise. The projection then gives the same means along
the few directions that the summaries span, where little noise is needed.
"""

import math

import torch
from torch import Tensor

from wardround.learning.balance import balancing_weights, part_spreads
from wardround.learning.exposure import Influence, SecretNoise, measured_rows, noisy_sum
from wardround.learning.statistics import Sample, clipped, group_means, leading_mixes, patient_means, residuals
from wardround.protocol.replies import PolicyName, Projection, Summary

MAX_AXES = 64
# Shares of the limit. A large class hides its mean easily, and so pays for the covariance instead.
_SUMMARY_SHARE = (0.5, 0.8)
# Measurements are told by the projection.
_SUMMARY_SHARE_WITH_MEASUREMENTS = (0.2, 0.65)
_SPREAD_SHARE = 0.04
_AXES_SHARE = 0.4
_SCATTER_SHARE = 0.45
_HALF_LARGE_PATIENTS = 30
# An outlier would otherwise be far more exposed than the mean patient.
_CLIP_OVER_USUAL = 1.1
# The size of the noise can be read from a release. Were it measured on a small class alone, it would tell of its
# patients. So it is measured on all classes, and suits this share of their patients, the most exposed.
_EXPOSED_SHARE = 0.6
# A noisy axis is sent if its noise is at most this many times its own squared length.
_AXIS_NOISE = 2.0
# A covariance that its noise leaves worth fewer patients is no better than the coordinator's guess.
_LEAST_SCATTER_PATIENTS = 10
_LEAST_SPREAD = 1e-6


def summarise(sample: Sample, label_count: int, policy: PolicyName, limit: float, noise: SecretNoise) -> Summary:
    """`limit` is the exposure that this and the projection may cost together. It is infinite for an exact summary."""
    patients = sample.by_patient()
    counts = patients.labels.bincount(minlength=label_count)
    means = group_means(patients.embeddings, patients.labels, label_count)
    deviations = torch.zeros(label_count)
    if math.isinf(limit):
        axes, axes_deviation = _exact_axes(sample), 0.0
    else:
        axes, axes_deviation, spent = _noisy_axes(patients, counts, _AXES_SHARE * limit, noise)
        allowances = limit * (_summary_share(sample, counts) - _SPREAD_SHARE) - spent
        means, deviations = _noisy_means(patients, counts, allowances, noise)
    within, between, reach, measured_within = _spreads(sample, centre_of(counts, means), _SPREAD_SHARE * limit, noise)
    return Summary(
        policy=policy,
        patients=counts.numpy(),
        cases=sample.labels.bincount(minlength=label_count).numpy(),
        means=means.float().numpy(),
        deviations=deviations.float().numpy(),
        axes=axes.float().numpy(),
        axes_deviation=axes_deviation,
        within=within,
        between=between,
        reach=reach,
        measurements=sample.measurements,
        measured_within=measured_within,
        part_spreads=part_spreads(sample).tolist() if math.isinf(limit) and sample.parts > 1 else (),
    )


def project(sample: Sample, label_count: int, basis: Tensor, limit: float, noise: SecretNoise) -> Projection:
    """It spends what the summary left of `limit`. `basis` is [width, features]."""
    patients = sample.by_patient()
    points = Sample(patients.embeddings.double() @ basis.double().T, patients.labels, patients.patients)
    counts = points.labels.bincount(minlength=label_count)
    allowances = limit * (1 - _summary_share(sample, counts))
    scatter, scatter_patients, spent = _noisy_scatter(points, counts, _SCATTER_SHARE * allowances, noise)
    means, deviations = _noisy_means(points, counts, allowances - spent, noise)
    return Projection(
        basis=basis.numpy(),
        means=means.float().numpy(),
        deviations=deviations.float().numpy(),
        scatter=scatter.float().numpy(),
        scatter_patients=scatter_patients,
    )


def centre_of(counts: Tensor, means: Tensor) -> Tensor:
    """[features]: the mean of all patients, from `counts` [labels] and `means` [labels, features]."""
    return (counts / counts.sum()).to(means.dtype) @ means


def _largeness(counts: Tensor) -> Tensor:
    """[labels], from 0 for a class of one patient to 1 for a very large one."""
    return counts**2 / (counts**2 + _HALF_LARGE_PATIENTS**2)


def _summary_share(sample: Sample, counts: Tensor) -> Tensor:
    small, large = _SUMMARY_SHARE_WITH_MEASUREMENTS if sample.measurements else _SUMMARY_SHARE
    return small + (large - small) * _largeness(counts)


def _tamed(patients: Sample) -> Tensor:
    """The residuals [rows, width], with outliers shortened. A patient in several classes shares one length."""
    offsets = residuals(patients.embeddings, patients.labels)
    usual = float(offsets.square().sum(dim=1).mean().sqrt())
    return clipped(offsets, _CLIP_OVER_USUAL * usual) / patients.rows_of_patient().sqrt()[:, None]


def _noisy_means(patients: Sample, counts: Tensor, allowances: Tensor, noise: SecretNoise) -> tuple[Tensor, Tensor]:
    """Class means [labels, width], and the deviation [labels] at which each class has its exposure in `allowances`."""
    labels, offsets = patients.labels, _tamed(patients)
    shortening = ((counts - 1) / counts.clamp(min=1)).clamp(min=0).sqrt()[:, None]
    means = group_means(patients.embeddings, labels, len(counts)) + shortening * group_means(
        offsets, labels, len(counts)
    )
    rows = measured_rows(labels)
    influence = Influence(offsets[rows] @ offsets[rows].T)
    deviations = torch.zeros(len(counts))
    for label in counts.nonzero().flatten().tolist():
        count = int(counts[label])
        variance = influence.least_variance(float(allowances[label]), count, _EXPOSED_SHARE)
        deviations[label] = math.sqrt(variance) / count
    return means + deviations[:, None] * noise.normal(*means.shape), deviations


def _main_axes(factor: Tensor, count: int) -> Tensor:
    """[count, features]: the leading rows of an orthogonal factor of factor^T factor."""
    factor = leading_mixes(factor, MAX_AXES) @ factor
    # In single precision, `eigh` can fail to converge when many cases are alike.
    mixes = torch.linalg.eigh((factor @ factor.T).double()).eigenvectors.flip(1)
    return mixes[:, :count].T.to(factor.dtype) @ factor


def _exact_axes(sample: Sample) -> Tensor:
    """At most half as many as would give the exact covariance, from which every patient can be recognised."""
    free = min(sample.patient_count - len(sample.labels.unique()), sample.embeddings.shape[1])
    weights = 1 / sample.rows_of_patient() / sample.patient_count
    factor = residuals(sample.embeddings, sample.labels) * weights.sqrt()[:, None]
    balance = balancing_weights(part_spreads(sample), factor.shape[1], sample.measurements)
    return _main_axes(factor * balance, min(MAX_AXES, free // 2)) / balance


def _noisy_axes(patients: Sample, counts: Tensor, allowance: float, noise: SecretNoise) -> tuple[Tensor, float, Tensor]:
    """As many axes as stand clear of their noise, its deviation, and the exposure [labels] that they cost."""
    labels, offsets = patients.labels, _tamed(patients)
    weights = _largeness(counts)[labels] / _largeness(counts)[labels].sum()
    axes = _main_axes(offsets * weights.sqrt()[:, None], min(MAX_AXES, len(labels) // 4))
    variances = axes.square().sum(dim=1)
    rows = measured_rows(labels)
    gram = offsets[rows] @ offsets[rows].T
    chosen = axes[:0], 0.0, torch.zeros(len(counts))
    count = 3
    while count <= len(axes) and variances[count - 1] > _LEAST_SPREAD:
        # A patient turns each axis towards themselves, by their own score on it.
        scores = weights[rows, None] * (offsets[rows] @ axes[:count].T) / variances[:count]
        influence = Influence(scores @ scores.T * gram)
        variance, spent = _for_all_classes(influence, labels[rows], counts, allowance * _largeness(counts))
        if variance * axes.shape[1] > _AXIS_NOISE * variances[count - 1]:
            break
        chosen = axes[:count], math.sqrt(variance), spent
        count *= 2
    kept, deviation, spent = chosen
    return kept + deviation * noise.normal(*kept.shape), deviation, spent


def _noisy_scatter(
    points: Sample, counts: Tensor, allowances: Tensor, noise: SecretNoise
) -> tuple[Tensor, float, Tensor]:
    """The covariance within classes, how many patients it is worth, and the exposure [labels] that it costs.

    All are zero at a site too small for one. The basis is whitened, so a variance is about 1.
    """
    labels, offsets = points.labels, _tamed(points)
    weights = _largeness(counts)[labels] / _largeness(counts)[labels].sum()
    scatter = (offsets * weights[:, None]).T @ offsets
    rows = measured_rows(labels)
    weighted = offsets[rows] * weights[rows, None].sqrt()
    variance, spent = _for_all_classes(Influence((weighted @ weighted.T) ** 2), labels[rows], counts, allowances)
    if variance / 2 > 1 / _LEAST_SCATTER_PATIENTS:
        return torch.zeros_like(scatter), 0.0, torch.zeros_like(spent)
    draws = math.sqrt(variance) * noise.normal(*scatter.shape)
    noisy = scatter + (draws + draws.T) / 2
    usual_variance = max(float(noisy.diagonal().mean()), math.sqrt(variance), _LEAST_SPREAD)
    return noisy, 1 / (1 / len(labels) + variance / 2 / usual_variance**2), spent


def _for_all_classes(influence: Influence, labels: Tensor, counts: Tensor, allowances: Tensor) -> tuple[float, Tensor]:
    """The least noise for a sum in which patients weigh by their class's largeness, and the exposures [labels].

    The largest class weighs most, so its allowance decides.
    """
    largest, summed = int(counts.argmax()), int(counts.sum())
    variance = influence.least_variance(float(allowances[largest]), summed, _EXPOSED_SHARE, labels == largest)
    return variance, allowances[largest] * (_largeness(counts) / _largeness(counts)[largest]) ** 2


def _spreads(sample: Sample, centre: Tensor, allowance: float, noise: SecretNoise) -> tuple[float, float, float, float]:
    """`within`, `between`, `reach` and `measured_within`, as `Summary` describes them."""
    points = sample.embeddings.double()
    squares = residuals(points, sample.labels).square()
    within = squares.sum(dim=1)
    total = (points - points.mean(dim=0)).square().sum(dim=1) * len(points) / (len(points) - 1)
    reach = (points - centre).square().sum(dim=1)
    measured = squares[:, squares.shape[1] - sample.measurements :].sum(dim=1)
    # At the size of `within`, the measurements' far smaller spread gets the same share of noise.
    measured_share = max(float(measured.sum() / (within.sum() + _LEAST_SPREAD)), _LEAST_SPREAD)
    # A patient moves `between` through the others' terms too, so it goes in at twice its size.
    columns = [within, 2 * (total - within), reach, measured / measured_share]
    by_patient = patient_means(torch.stack(columns, dim=1), sample.patients)
    summed = noisy_sum(by_patient, allowance, noise)
    noisy_within, twice_between, noisy_reach, noisy_measured = (summed.total / len(by_patient)).tolist()
    least = max(summed.deviation / len(by_patient), _LEAST_SPREAD)
    measured_within = max(measured_share * max(noisy_measured, least), _LEAST_SPREAD) if sample.measurements else 0
    return max(noisy_within, least), twice_between / 2, max(noisy_reach, least), measured_within
