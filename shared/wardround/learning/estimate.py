"""From the domains' statistics to whitened prototypes. Each release weighs as much as it is precise.

All that was released spans a space of few dimensions. In it, the class means and the covariance are estimated as
those of Gaussians that every domain has seen a part of, through noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.learning.statistics import leading_mixes
from wardround.model.prototypes import LIFT, Head
from wardround.protocol.replies import Projection
from wardround.protocol.tasks import Statistics

MAX_BASIS_WIDTH = 64
_MAX_POOLED_AXES = 128
_MAX_BETWEEN_AXES = 64
# Shares of the variance within a class: along a direction that tells classes apart when no axes explain it, at the
# least, and the one by which a mean's sampling error is weighed against its noise.
_UNEXPLAINED_SHARE = 0.03
_LEAST_SHARE = 0.002
_SAMPLING_SHARE = 0.004
_UNSEEN_SHARE = 0.4
# A measured volume's other features tell less than a picture's, and fine detail in them is mostly chance.
_LEAST_SHARE_BESIDE_MEASUREMENTS = 0.01
_LEAST_MEASURED_SHARE = 0.6
# A domain's class mean strays from the study's by this share of the covariance, however many patients it has.
_DOMAIN_EFFECT = 0.01
# Class means spread by a share of the covariance. It is fitted from this usual one, and is never less than the least.
_USUAL_CLASS_SPREAD = 0.5
_LEAST_CLASS_SPREAD = 0.1
_FITTING_STEPS = 3
# An offset between domains is believed as far as its noise is less than this share of the covariance.
_USUAL_OFFSET = 0.3
_PRIOR_PATIENTS = 20
_COMPLETING_STEPS = 8
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class _Rows:
    """Released vectors `points` [rows, features] less their `centre`, with the `variances` [rows] of their noise.

    The class means come first, and `domains`, `labels` and `patients` [means] describe those. The axes follow.
    The last features are `measurements`, each with this `measured_variance` within a class.
    """

    centre: Tensor
    points: Tensor
    variances: Tensor
    domains: Tensor
    labels: Tensor
    patients: Tensor
    spread: float
    measurements: int
    measured_variance: float

    @classmethod
    def of(cls, statistics: Sequence[Statistics]) -> Self:
        summaries = [each.summary for each in statistics]
        patients = torch.stack([torch.tensor(each.patients) for each in summaries]).double()
        sizes, held = patients.sum(dim=1), patients > 0
        spread = float(sizes @ torch.tensor([each.within for each in summaries]).double() / sizes.sum())
        means = torch.cat([torch.tensor(each.means[each.patients > 0]) for each in summaries]).double()
        variances = torch.stack([torch.tensor(each.deviations) for each in summaries]).double()[held] ** 2
        weights = 1 / (variances + _SAMPLING_SHARE * spread / patients[held])
        centre = weights @ means / weights.sum()
        axes, axes_variances = _pooled_axes(statistics, _SAMPLING_SHARE * spread / sizes)
        domains, labels = held.nonzero().T
        points = torch.cat([means - centre, axes])
        variances = torch.cat([variances, axes_variances])
        measurements = summaries[0].measurements
        measured = float(sizes @ torch.tensor([each.measured_within for each in summaries]).double() / sizes.sum())
        measured_variance = measured / max(measurements, 1)
        return cls(centre, points, variances, domains, labels, patients[held], spread, measurements, measured_variance)


@dataclass(frozen=True)
class _View:
    """A projection in the span's coordinates: `basis` is [width, span], and `means` [labels, width] are centred."""

    basis: Tensor
    means: Tensor
    variances: Tensor
    scatter: Tensor
    patients: float


class Estimate:
    """`span` [dimensions, features] is orthonormal, and the rest is in its coordinates, around `centre`.

    `within` is the covariance at one domain, and `total` adds that between domains. `means` is [classes, dimensions],
    for `label_ids`. `domain_means` has a row for each class of each domain, which `rows` describes.
    """

    def __init__(self, statistics: Sequence[Statistics]) -> None:
        self.rows = rows = _Rows.of(statistics)
        self.centre = rows.centre
        self.label_ids, self._classes = rows.labels.unique(return_inverse=True)
        self._cases = torch.stack([torch.tensor(each.summary.cases) for each in statistics]).sum(dim=0)
        self.span, points, signal = _denoised(rows)
        mean_count = len(rows.labels)
        projections = {place: each.projection for place, each in enumerate(statistics) if each.projection}
        views = {place: self._view(self.restricted(each)) for place, each in projections.items()}
        views = {place: view for place, view in views.items() if len(view.basis)}
        expected = _expected_covariance(points[mean_count:], signal, rows)
        self.within = _completed(expected, list(views.values()))
        self.domain_means = points[:mean_count].clone()
        self._known = [self._refine(row, views.get(domain)) for row, domain in enumerate(rows.domains.tolist())]
        if len(self.span) > _MAX_POOLED_AXES + _MAX_BETWEEN_AXES + len(self.label_ids) + rows.measurements:
            self._narrow(points[mean_count:])
        self.means, self.total = self._pool()

    def restricted(self, projection: Projection) -> Projection:
        """The part of `projection` that lies in the span. The rest was made of a release that is gone."""
        basis = torch.tensor(projection.basis).double()
        outside = basis - basis @ self.span.T @ self.span
        lengths, mixes = torch.linalg.eigh(outside @ outside.T)
        inside = lengths <= _NEGLIGIBLE * basis.square().sum() / max(len(basis), 1)
        if inside.all():
            return projection
        mix = mixes[:, inside].T.numpy()
        parts = {
            "basis": mix @ projection.basis,
            "means": projection.means @ mix.T,
            "scatter": mix @ projection.scatter @ mix.T,
        }
        return projection.model_copy(update={name: part.astype("float32") for name, part in parts.items()})

    def basis_for(self, domain: int) -> Tensor:
        """[width, features], whitened: the whole span if it is narrow, and else what matters most to `domain`."""
        chosen = torch.eye(len(self.span)).double()
        if len(chosen) > MAX_BASIS_WIDTH:
            measured = self._measured_axes()
            released = self.rows.points[: len(self.rows.labels)] @ self.span.T
            shares = self.rows.patients / self.rows.patients.sum()
            weights = torch.where(self.rows.domains == domain, 10, shares.sqrt())
            discriminants = torch.linalg.solve(self.total, self.means, left=False)
            wanted = torch.cat([F.normalize(released) * weights[:, None], F.normalize(discriminants)])
            _, sizes, axes = torch.linalg.svd(wanted - wanted @ measured.T @ measured, full_matrices=False)
            axes = axes[sizes > _NEGLIGIBLE * sizes[0]]
            chosen = torch.cat([measured, axes])[:MAX_BASIS_WIDTH]
        return (_whitening(chosen @ self.within @ chosen.T).T @ chosen @ self.span).float()

    def head(self, prior_weight: float) -> Head:
        """Cases and prototypes are lifted onto a sphere so wide that cosines rank as distances do."""
        whitening = _whitening(self.total)
        middle = self.means.mean(dim=0)
        white = (self.means - middle) @ whitening
        telling = torch.linalg.svd(white, full_matrices=False).Vh[: max(len(white) - 1, 1)].T
        prototypes = white @ telling
        radius = 3 * max(float(prototypes.norm(dim=1).max()), len(white) ** 0.5)
        counts = self._cases[self.label_ids]
        return Head(
            label_ids=self.label_ids,
            counts=counts,
            centre=(self.centre + middle @ self.span).float(),
            projection=(self.span.T @ whitening @ telling * LIFT / radius).float().contiguous(),
            prototypes=F.normalize(F.pad(prototypes, (0, 1), value=radius)).float(),
            scale=torch.tensor(radius**2),
            log_prior=prior_weight * (counts / counts.sum()).log(),
        )

    def _measured_axes(self) -> Tensor:
        """[measurements, dimensions]"""
        return self.span.T[self.span.shape[1] - self.rows.measurements :]

    def _view(self, projection: Projection) -> _View:
        basis = torch.tensor(projection.basis).double()
        return _View(
            basis=basis @ self.span.T,
            means=torch.tensor(projection.means).double() - basis @ self.centre,
            variances=torch.tensor(projection.deviations).double() ** 2,
            scatter=torch.tensor(projection.scatter).double(),
            patients=projection.scatter_patients,
        )

    def _refine(self, row: int, view: _View | None) -> Tensor:
        """Moves a domain's class mean to where its projection puts it.

        Returns K [any, span], such that the error left has the covariance (I - K^T K) times its noise's variance.
        """
        variance, label = self.rows.variances[row], self.rows.labels[row]
        if view is None or not variance:
            return self.span.new_zeros(0, len(self.span))
        seen = view.basis @ view.basis.T + view.variances[label] / variance * torch.eye(len(view.basis))
        whitening = _whitening(seen)
        known = whitening.T @ view.basis
        surprise = view.means[label] - view.basis @ self.domain_means[row]
        self.domain_means[row] += surprise @ whitening @ known
        return known

    def _narrow(self, axes: Tensor) -> None:
        """Keeps what the class means, the main differences between domains, the `axes` and the measurements span."""
        weights = 1 / (
            self.rows.variances[: len(self._classes)] + _SAMPLING_SHARE * self.rows.spread / self.rows.patients
        )
        shares = F.normalize(F.one_hot(self._classes).T * weights, p=1)
        means = shares @ self.domain_means
        offsets = (self.domain_means - means[self._classes]) * weights.sqrt()[:, None]
        between = torch.linalg.svd(offsets, full_matrices=False).Vh[:_MAX_BETWEEN_AXES]
        kept = torch.linalg.qr(torch.cat([self._measured_axes(), means, between, axes]).T).Q
        self.span = kept.T @ self.span
        self.within = kept.T @ self.within @ kept
        self.domain_means = self.domain_means @ kept
        self._known = [each @ kept for each in self._known]

    def _pool(self) -> tuple[Tensor, Tensor]:
        """The class means, shrunk as far as they are uncertain, and the covariance over all domains."""
        identity = torch.eye(len(self.span)).double()
        precisions = identity.new_zeros(len(self.label_ids), *identity.shape)
        pulls = identity.new_zeros(len(self.label_ids), len(identity))
        weights = identity.new_zeros(len(self._classes))
        for row in range(len(self._classes)):
            sampling = self.within * (1 / self.rows.patients[row] + _DOMAIN_EFFECT)
            precision = torch.linalg.inv(sampling + self._noise(row))
            precisions[self._classes[row]] += precision
            pulls[self._classes[row]] += precision @ self.domain_means[row]
            weights[row] = (precision * self.within).sum()
        means = torch.linalg.solve(precisions, pulls)
        offsets = self.domain_means - means[self._classes]
        usual = _USUAL_OFFSET * self.within
        for row in self.rows.variances[: len(offsets)].nonzero().flatten().tolist():
            offsets[row] = usual @ torch.linalg.solve(usual + self._noise(row), offsets[row])
        between = offsets * (weights / weights.sum()).sqrt()[:, None]
        total = self.within + between.T @ between
        return _shrunk(means, torch.linalg.inv(precisions), total), total

    def _noise(self, row: int) -> Tensor:
        """The covariance of the noise that is left in a domain's class mean."""
        known = self._known[row]
        return self.rows.variances[row] * (torch.eye(len(self.span)) - known.T @ known)


def _shrunk(means: Tensor, errors: Tensor, covariance: Tensor) -> Tensor:
    """`means` [classes, dimensions] move towards their middle, as far as their `errors` [classes, dim, dim] are large.

    The middle is fitted, since the centre of noisy releases lies far from all cases.
    """

    def fitted(spread: float) -> tuple[Tensor, Tensor, Tensor]:
        weights = torch.linalg.inv(errors + spread * covariance)
        middle = torch.linalg.solve(weights.sum(dim=0), torch.einsum("cij,cj->i", weights, means))
        return weights, middle, torch.einsum("cij,cj->ci", weights, means - middle)

    spread = _USUAL_CLASS_SPREAD
    for _step in range(_FITTING_STEPS):
        weights, _, pulls = fitted(spread)
        seen_over_expected = float((pulls @ covariance * pulls).sum() / (weights * covariance).sum())
        spread = max(spread * seen_over_expected, _LEAST_CLASS_SPREAD)
    _, middle, pulls = fitted(spread)
    return middle + spread * pulls @ covariance


def _pooled_axes(statistics: Sequence[Statistics], sampling: Tensor) -> tuple[Tensor, Tensor]:
    """A factor of the domains' mean covariance [rank, features], and the variances [rank] of its noise."""
    summaries = [each.summary for each in statistics]
    ranks = torch.tensor([len(each.axes) for each in summaries])
    noises = torch.tensor([each.axes_deviation**2 for each in summaries]).double()
    shares = F.normalize((ranks > 0) / (noises + sampling), p=1, dim=0).repeat_interleave(ranks)
    axes = torch.cat([torch.tensor(each.axes) for each in summaries]).double() * shares.sqrt()[:, None]
    variances = shares * noises.repeat_interleave(ranks)
    if len(axes) <= _MAX_POOLED_AXES:
        return axes, variances
    leading = leading_mixes(axes, _MAX_POOLED_AXES)
    mixed = leading @ axes
    gram = mixed @ mixed.T - axes.shape[1] * (leading * variances) @ leading.T
    mixes = torch.linalg.eigh(gram).eigenvectors[:, -_MAX_POOLED_AXES:].T @ leading
    return mixes @ axes, mixes.square() @ variances


def _denoised(rows: _Rows) -> tuple[Tensor, Tensor, Tensor]:
    """The span of the rows, their coordinates in it, and the share of signal [dimensions] along each of its axes.

    Noise lengthens every row, and would pass for distance between the classes. This takes it out again, as the
    matrix form of the James-Stein estimator does. The span ends with all the measurements, as they are.
    """
    features = rows.points.shape[1] - rows.measurements
    pooled, measured = rows.points.tensor_split([features], dim=1)
    deviations = (rows.variances + _NEGLIGIBLE * rows.spread / features).sqrt()[:, None]
    mixes, lengths, span = torch.linalg.svd(pooled / deviations, full_matrices=False)
    by_noise_alone = max(pooled.shape)
    kept = lengths**2 > _NEGLIGIBLE * by_noise_alone
    kept[0] = True
    signal = (1 - by_noise_alone / lengths[kept].square().clamp(min=_NEGLIGIBLE)).clamp(min=_LEAST_SHARE)
    points = torch.cat([mixes[:, kept] * lengths[kept] * signal * deviations, measured], dim=1)
    return torch.block_diag(span[kept], torch.eye(rows.measurements)), points, signal


def _expected_covariance(axes: Tensor, signal: Tensor, rows: _Rows) -> Tensor:
    """What the `axes` explain, and a guess at the rest. Patients differ far more along signal than along noise."""
    spread, features = rows.spread, rows.points.shape[1]
    unexplained = 1 - min(float(axes.square().sum()) / spread, 1)
    # The axes of few patients explain those patients far better than they will the next.
    least_share = _LEAST_SHARE_BESIDE_MEASUREMENTS if rows.measurements else _LEAST_SHARE
    least_share = max(least_share, _UNSEEN_SHARE / float(rows.patients.sum()))
    along_signal = spread * max(_UNEXPLAINED_SHARE * unexplained**2, least_share)
    pooled = along_signal * signal + spread / features * (1 - signal)
    measured = rows.measured_variance - axes[:, len(signal) :].square().sum(dim=0)
    measured = measured.clamp(min=_LEAST_MEASURED_SHARE * rows.measured_variance)
    return axes.T @ axes + torch.diag(torch.cat([pooled, measured]))


def _completed(expected: Tensor, views: Sequence[_View]) -> Tensor:
    """The covariance of which each view saw a part, by expectation-maximisation from `expected`."""
    covariance = expected
    scatters = [_plausible(view) for view in views]
    for _ in range(_COMPLETING_STEPS if views else 0):
        summed = _PRIOR_PATIENTS * expected
        for view, scatter in zip(views, scatters, strict=True):
            implied = view.basis @ covariance @ view.basis.T
            regression = torch.linalg.solve(implied, view.basis @ covariance)
            summed = summed + view.patients * (covariance + regression.T @ (scatter - implied) @ regression)
        covariance = summed / (_PRIOR_PATIENTS + sum(view.patients for view in views))
    return covariance


def _plausible(view: _View) -> Tensor:
    """A view's scatter, with no variance lower than its noise could have made it."""
    variances, axes = torch.linalg.eigh(view.scatter)
    error = min((len(variances) / max(view.patients, _NEGLIGIBLE)) ** 0.5 / 2, 1)
    least = error * max(float(variances.mean()), _LEAST_SHARE)
    return axes * variances.clamp(min=least) @ axes.T


def _whitening(covariance: Tensor) -> Tensor:
    """W, such that W^T covariance W is the identity. It has the widest direction first."""
    variances, axes = torch.linalg.eigh(covariance)
    return (axes / variances.clamp(min=_NEGLIGIBLE**2 * float(variances[-1])).sqrt()).flip(1)
