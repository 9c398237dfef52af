"""Scores that say whether a candidate is in a released statistic. Higher means more likely.

Each is the Gaussian likelihood ratio g^T C^-1 (released - expected), where g is what the candidate would add, and C is
the covariance of the release's noise, its other patients and the tester's own uncertainty. C is only estimated, so a
test gives several scores [candidates, variants], and `membership` learns how to weigh them.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.learning.statistics import Sample, clipped, group_means, residuals

# Multiples of the mean variance. The middle one serves where only one is tried.
RIDGES = (0.03, 1.0, 30.0)
# A case from the site itself says this many times more about its covariance than one from elsewhere.
_OWN_WEIGHT = 3
_MAIN_AXES = 96
# Shares of the variance within a class, by which a site, one of its classes, and a class seen nowhere else may stray.
_SITE_EFFECT = 1.0
_CLASS_EFFECT = 0.1
_NEW_CLASS_EFFECT = 0.5
_PRIOR_PATIENTS = 5
_TINY = 1e-12


@dataclass(frozen=True)
class Population:
    """Other sites' patients, in coordinates along which they have independent `variances` [dimensions].

    `means` is [labels, dimensions] and `counts` [labels]. The space has `features` dimensions in all, of which the
    coordinates leave out those that no case reaches into.
    """

    variances: Tensor
    means: Tensor
    counts: Tensor
    features: int

    def along(self, basis: Tensor) -> tuple[Self, Tensor]:
        """As seen along the rows of `basis` [width, dimensions], and the rotation [width, width] to its coordinates."""
        variances, rotation = spectrum(basis * self.variances @ basis.T)
        means = self.means @ basis.T @ rotation
        return type(self)(variances, means, self.counts, len(basis)), rotation


@dataclass(frozen=True)
class Means:
    """Released class means [labels, dimensions] of so many `patients` [labels], and their noise's `deviations`."""

    points: Tensor
    patients: Tensor
    deviations: Tensor


class Tester:
    """Knows the `population`, and some `known` patients of the site who are neither members nor `candidates`.

    He works along the main axes of both together, and then along the population's for what those leave.
    """

    def __init__(self, population: Population, known: Sample, candidates: Sample) -> None:
        others, labels = float(population.counts.sum()), len(population.counts)
        total = max(others + _OWN_WEIGHT * len(known.labels), 1)
        variances = population.variances * others / total
        top = torch.eye(min(2 * _MAIN_AXES, len(variances)), len(variances)) * variances.sqrt()
        own = residuals(known.embeddings, known.labels) * (_OWN_WEIGHT / total) ** 0.5
        factor = torch.cat([top, own])
        sizes, mixes = spectrum(factor @ factor.T)
        count = min(int((sizes > 1e-5 * sizes[0]).sum()), _MAIN_AXES)
        sizes = sizes[:count]
        self._main = F.normalize(mixes[:, :count].T @ factor)
        self._variances = torch.cat([sizes, variances.clamp(max=float(sizes[-1]) if count else 0)])
        self.spread = float(variances.sum() + own.square().sum()) + _TINY
        self._mean_variance = self.spread / population.features
        self._labels = candidates.labels
        self._known_counts = known.labels.bincount(minlength=labels)[:, None]
        self._known_means = self._placed(group_means(known.embeddings, known.labels, labels))
        counts = population.counts[:, None]
        centre = (counts * population.means).sum(dim=0) / max(others, 1) if others else known.embeddings.mean(dim=0)
        self._usual = self._placed(torch.where(counts > 0, population.means, centre.nan_to_num()))
        self._stray = torch.where(counts > 0, _CLASS_EFFECT + 1 / counts, _NEW_CLASS_EFFECT)
        self._points = self._placed(candidates.embeddings)
        self._expected, self._doubt = self._expectation(0, 0)
        self._offsets = self._points - self._expected[self._labels]
        self._squares = self._offsets.square()

    @property
    def distances(self) -> Tensor:
        """[candidates]: the squared distance of each from where its class is expected."""
        return self._squares.sum(dim=1)

    def class_means(self, released: Means) -> Tensor:
        """The site's other classes show its offset too, as far as their noise allows."""
        points, noise = self._placed(released.points), released.deviations[:, None] ** 2
        patients = released.patients[:, None].clamp(min=1)
        is_sent = released.patients[:, None] > 0
        expected, doubt = self._expectation(points, is_sent / (1 / patients + noise / self._ridged(1)))
        offsets = self._points - expected[self._labels]
        squares, surprises = offsets.square(), (points - expected) * is_sent
        scores = []
        for ridge in RIDGES:
            precisions = 1 / (self._ridged(ridge) * (doubt + 1 / patients) + noise)
            ratio = self._of_own_class(offsets, precisions * surprises)
            scores.append(ratio / self._of_own_class(squares, precisions).clamp(min=_TINY).sqrt())
        # Undivided, it counts an outlier for more, which finds more members at few false alarms.
        precisions = 1 / (self._ridged(1) * (doubt + 1 / patients) + noise)
        ratio = self._of_own_class(clipped(offsets, 1.2 * self.spread**0.5), precisions * surprises)
        usual = (precisions * self._ridged(1)).sum(dim=1).sqrt()
        return torch.stack([*scores, ratio / usual[self._labels]], dim=1)

    def centre(self, released: Means) -> Tensor:
        """Only the mean of the `released` means, by their patients, is used."""
        shares = released.patients / released.patients.sum()
        surprise = shares @ (self._placed(released.points) - self._expected)
        doubt = shares.square() @ self._doubt + 1 / released.patients.sum()
        noise = (shares * released.deviations).square().sum()
        precisions = [1 / (self._ridged(ridge) * doubt + noise) for ridge in RIDGES]
        return torch.stack(
            [self._offsets @ (each * surprise) / (self._squares @ each).sqrt() for each in precisions], 1
        )

    def axes(self, axes: Tensor, deviation: float, patients: int) -> Tensor:
        """A member turns each of the `axes` [rank, dimensions] towards themselves, by their own score on it."""
        axes = self._placed(axes)
        turned = axes * self._variances
        expected = turned * ((axes * turned).sum(dim=1) / turned.square().sum(dim=1).clamp(min=_TINY))[:, None]
        weights = self._offsets @ expected.T / expected.square().sum(dim=1).clamp(min=_TINY)
        scores = []
        for ridge in RIDGES:
            precisions = 1 / (2 * self._ridged(ridge) / patients + deviation**2)
            ratios = self._offsets @ ((axes - expected) * precisions).T
            lengths = (weights.square().sum(dim=1) * (self._squares @ precisions)).clamp(min=_TINY).sqrt()
            scores.append((weights * ratios).sum(dim=1) / lengths)
        return torch.stack(scores, dim=1)

    def span(self, vectors: Tensor) -> Tensor:
        """The share of each whitened candidate that lies in the span of `vectors` [any, dimensions]."""
        vectors, scores = self._placed(vectors), []
        for ridge in RIDGES:
            scales = self._ridged(ridge).rsqrt()
            white = F.normalize(vectors * scales)
            sizes, mixes = spectrum(white @ white.T)
            kept = sizes > 1e-5 * sizes[0]
            span = (mixes[:, kept] / sizes[kept].sqrt()).T @ white
            scores.append((self._offsets @ (span * scales).T).square().sum(dim=1) / (self._squares @ scales.square()))
        return _standardised(torch.stack(scores, dim=1))

    def scatter(self, scatter: Tensor, worth: float) -> Tensor:
        """`scatter` [dimensions, dimensions] is as certain as the covariance of `worth` patients."""
        scatter = self._placed(self._placed(scatter).T)
        expected = torch.diag(self._variances) * scatter.trace() / self.spread
        scores = []
        for floor in (0.05, 1):
            variances = self._variances + floor * self._mean_variance
            doubt = 1 / (self._known_counts.sum() + 4 * _PRIOR_PATIENTS)
            precisions = 1 / (variances[:, None] * variances * doubt + self._mean_variance**2 / max(worth, _TINY))
            weighted = precisions * (scatter - expected)
            ratio = (self._offsets @ weighted * self._offsets).sum(dim=1) - weighted.diagonal() @ self._variances
            scores.append(ratio / (self._squares @ precisions * self._squares).sum(dim=1).clamp(min=_TINY).sqrt())
        return torch.stack(scores, dim=1)

    def discriminants(self, weights: Tensor) -> Tensor:
        """A member pulls their class's `weights` [labels, dimensions] along directions in which few others differ."""
        weights, scores = self._placed(weights), []
        for ridge in (*RIDGES, 1 / _TINY):
            precisions = self._ridged(ridge)[-1] / self._ridged(ridge)
            ratio = self._of_own_class(self._offsets, F.normalize(weights * precisions.sqrt()) * precisions.sqrt())
            scores.append(ratio / (self._squares @ precisions).sqrt())
        return _standardised(torch.stack(scores, dim=1))

    def own_logits(self) -> Tensor:
        """[candidates, labels], by the tester's own discriminant, which shows how hard each candidate is anyway."""
        centre = self._expected.mean(dim=0)
        weights = (self._expected - centre) / self._ridged(RIDGES[-1])
        return (self._points - centre) @ weights.T - ((self._expected - centre) * weights).sum(dim=1) / 2

    def _placed(self, points: Tensor) -> Tensor:
        main = points @ self._main.T
        return torch.cat([main, points - main @ self._main], dim=1)

    def _ridged(self, ridge: float) -> Tensor:
        return self._variances + ridge * self._mean_variance

    def _of_own_class(self, rows: Tensor, by_label: Tensor) -> Tensor:
        return (rows @ by_label.T).gather(1, self._labels[:, None])[:, 0]

    def _expectation(self, released: Tensor | float, worth: Tensor | float) -> tuple[Tensor, Tensor]:
        """The site's true class means [labels, dimensions], and their error's variance as a share of a patient's.

        A class's own `released` mean, which is worth so many patients, is never used for it.
        """
        counts = self._known_counts + worth
        pulls = self._known_counts * self._known_means + worth * released - counts * self._usual
        pulls, weights = pulls / (1 + self._stray * counts), counts / (1 + self._stray * counts)
        site_doubt = 1 / (weights.sum(dim=0) - weights + 1 / _SITE_EFFECT)
        prior = self._usual + (pulls.sum(dim=0) - pulls) * site_doubt
        prior_worth = 1 / (self._stray + site_doubt)
        doubt = 1 / (prior_worth + self._known_counts)
        return (prior_worth * prior + self._known_counts * self._known_means) * doubt, doubt


def in_sums(sums: Tensor, noise: Tensor, patients: int, candidates: Tensor, known: Tensor, others: Tensor) -> Tensor:
    """For `sums` [entries] over so many `patients`, with `noise` [entries] of this variance.

    `candidates`, the site's `known` patients and `others` are [any, entries] of what each would add. The entries of
    all rounds are tested together, so whatever a difference between two rounds would show is used.
    """
    usual = others.mean(dim=0) if len(others) else candidates.mean(dim=0)
    worth = len(known) + _PRIOR_PATIENTS
    expected = (known.sum(dim=0) + _PRIOR_PATIENTS * usual) / worth
    factor = torch.cat([(known - expected) * _OWN_WEIGHT**0.5, others - usual]).double()
    references = _OWN_WEIGHT * len(known) + len(others) + 1
    covariance = factor.T @ factor / references
    offsets, surprise = (candidates - expected).double(), (sums - patients * expected).double()
    scores = []
    for ridge in (0.002, 0.05):
        error = (patients + patients**2 / worth) * (covariance + ridge * torch.eye(len(sums))) + torch.diag(noise)
        weighted = torch.linalg.solve(error, offsets, left=False)
        lengths = (weighted * offsets).sum(dim=1)
        scores += [weighted @ surprise / lengths.clamp(min=_TINY).sqrt(), weighted @ surprise - lengths / 2]
    return torch.stack(scores, dim=1).float()


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """[candidates, 1]: the log odds of the true class, and 0 for a class whose `logits` are minus infinity."""
    is_true = F.one_hot(labels, logits.shape[1]).bool()
    odds = logits[is_true] - logits.masked_fill(is_true, -torch.inf).logsumexp(dim=1)
    return _standardised(odds.nan_to_num(0, 0, 0)[:, None])


def spectrum(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Its eigenvalues, the largest first, and its eigenvectors as columns. Single precision may not converge."""
    sizes, axes = torch.linalg.eigh(covariance.double())
    return sizes.flip(0).clamp(min=0).to(covariance.dtype), axes.flip(1).to(covariance.dtype)


def _standardised(scores: Tensor) -> Tensor:
    return scores / scores.std(dim=0, correction=0).clamp(min=_TINY)
