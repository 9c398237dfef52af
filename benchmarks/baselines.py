"""Classifiers of pooled patients, on our whole frozen embedding, that favour rare classes as much as ours does.

Each gives probabilities [cases, labels] for `queries`. Settings are picked by five folds of the training patients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attacks import spectrum
from wardround.learning.statistics import Sample, folds_of, group_means

RANDOM_FEATURES = 10_000
_FOLDS = 5
# As multiples of the mean eigenvalue.
_RIDGES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
_SHARPNESSES = (1, 0.5, 0.25, 0.1)


@dataclass(frozen=True)
class Lesson:
    """The training cases. `prior_weight` is the recipe's: 1 keeps the classes' frequencies, and 0 balances them."""

    sample: Sample
    label_count: int
    prior_weight: float

    @property
    def counts(self) -> Tensor:
        return self.sample.labels.bincount(minlength=self.label_count)

    @property
    def weights(self) -> Tensor:
        """[cases], with a mean of 1."""
        weights = self.counts[self.sample.labels] ** (self.prior_weight - 1.0)
        return weights / weights.mean()

    def accuracy(self, scores: Tensor) -> float:
        return float((self.weights * (scores.argmax(dim=1) == self.sample.labels)).mean())

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.float().masked_fill(self.counts == 0, -torch.inf).softmax(dim=1)


Baseline = Callable[[Lesson, Tensor], Tensor]


def majority(lesson: Lesson, queries: Tensor) -> Tensor:
    return (lesson.counts / lesson.counts.sum()).expand(len(queries), -1)


def class_means(lesson: Lesson, queries: Tensor) -> Tensor:
    """The nearest one."""
    means = group_means(lesson.sample.embeddings, lesson.sample.labels, lesson.label_count)
    return lesson.probabilities(-torch.cdist(queries, means).square())


def ranpac(lesson: Lesson, queries: Tensor) -> Tensor:
    """Weighted ridge regression on rectified random features, of the embeddings as they are or centred."""
    embeddings = lesson.sample.embeddings
    projection = torch.randn(embeddings.shape[1], RANDOM_FEATURES, generator=torch.Generator().manual_seed(0))
    taught, asked = embeddings @ projection, queries @ projection
    fits = [_regression(lesson, (taught - each).relu(), (asked - each).relu()) for each in (0, taught.mean(dim=0))]
    _, scores = max(fits, key=lambda fit: fit[0])
    return lesson.probabilities(scores)


def ridge_discriminant(lesson: Lesson, queries: Tensor) -> Tensor:
    """With the exact pooled covariance, which no site would send."""
    sample, folds = lesson.sample, folds_of(lesson.sample, _FOLDS)
    left_out = torch.zeros(len(_RIDGES), len(folds), lesson.label_count)
    for fold in folds.unique():
        left_out[:, folds == fold] = _evidence(lesson, sample.where(folds != fold), sample.embeddings[folds == fold])
    prior = lesson.prior_weight * lesson.counts.clamp(min=1).log()

    def merit(setting: tuple[int, float]) -> tuple[float, float]:
        logits = setting[1] * left_out[setting[0]] + prior
        return lesson.accuracy(logits), -float(F.cross_entropy(logits, sample.labels))

    ridge, sharpness = max(product(range(len(_RIDGES)), _SHARPNESSES), key=merit)
    return lesson.probabilities(sharpness * _evidence(lesson, sample, queries)[ridge] + prior)


def _regression(lesson: Lesson, features: Tensor, queries: Tensor) -> tuple[float, Tensor]:
    """Its merit when each fold is left out, and its scores [queries, labels], at the best ridge."""
    roots, folds = lesson.weights.sqrt()[:, None], folds_of(lesson.sample, _FOLDS)
    centre = lesson.weights @ features / len(features)
    targets = F.one_hot(lesson.sample.labels, lesson.label_count).double()
    prior = lesson.weights.double() @ targets / len(targets)
    weighted = (features - centre) * roots
    sizes, axes = torch.linalg.eigh((weighted @ weighted.T).double())
    fits = []
    for ridge in _RIDGES:
        scaled = axes / (sizes + ridge * sizes.mean())
        duals = scaled @ (axes.T @ ((targets - prior) * roots))
        errors = torch.zeros_like(targets)
        for rows in (folds == fold for fold in folds.unique()):
            # The centre is of all cases, which would give a fold's own sum away. This takes that direction out.
            block = scaled[rows] @ axes[rows].T - roots[rows] * roots[rows].T / (len(roots) * ridge * sizes.mean())
            errors[rows] = torch.linalg.solve(block, duals[rows])
        fits.append((lesson.accuracy(targets - errors / roots) - float(errors.square().sum(dim=1).mean()), duals))
    merit, duals = max(fits, key=lambda fit: fit[0])
    return merit, (queries - centre) @ (weighted.T @ duals.float()) + prior


def _evidence(lesson: Lesson, sample: Sample, queries: Tensor) -> Tensor:
    """[ridges, queries, labels]: Gaussian log likelihoods, but for a constant."""
    centre = sample.embeddings.mean(dim=0)
    means = group_means(sample.embeddings - centre, sample.labels, lesson.label_count)
    factor = (sample.embeddings - centre - means[sample.labels]) / len(sample.labels) ** 0.5
    sizes, mixes = spectrum(factor @ factor.T)
    along, evidence = means @ factor.T @ mixes, []
    for ridge in _RIDGES:
        added = ridge * sizes.mean()
        weights = (means - along / (sizes + added) @ mixes.T @ factor) / added
        evidence.append((queries - centre) @ weights.T - (means * weights).sum(dim=1) / 2)
    return torch.stack(evidence).masked_fill(sample.labels.bincount(minlength=lesson.label_count) == 0, -1e9)


BASELINES = {"Majority class": majority, "Frozen class means": class_means, "RanPAC's head": ranpac}
CEILING = "Ridge discriminant, pooled"
