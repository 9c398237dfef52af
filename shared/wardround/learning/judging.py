"""What patients who did not teach a classifier say of it: how sure it may be, and whether it beats another.

Each curve is on a fixed grid, so that the domains' sums add up and no case's own score leaves its site.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from scipy.special import bdtrc
from torch import Tensor

from wardround.learning.outlines import Outline
from wardround.learning.statistics import Sample, patient_means
from wardround.model.prototypes import Head
from wardround.protocol.replies import Comparison, Curve, Summary

COVERAGE = 0.9
# Strict, because every round is a test, and a false alarm costs the study a whole hospital.
SIGNIFICANCE = 0.01
SHARPNESSES = 2 ** (torch.arange(-24, 13) / 4)
# Real classes overlap more than Gaussians of their covariance would.
USUAL_SHARPNESS = 0.6
# A case's nonconformity is -log(the probability of its true class).
NONCONFORMITIES = torch.arange(1, 41) / 5
OVERCONFIDENCE_OUTLINE = Outline(knots=(0, 11, 15, 19, 23, 27, 36), anchor=19, gain=2)
COVERAGE_OUTLINE = Outline(knots=(0, 4, 9, 16, 39), anchor=9)
# The right sharpness is seldom more than a factor of 2 from the usual, which a few dozen noisy judges cannot beat.
_PULL_TO_USUAL = 3.0
_VARIANCE_OF_A_PATIENT = 0.15
# Of a share of patients. With more noise, judges cannot tell a coverage of 90% from one of 95%.
_MOST_COVERAGE_NOISE = 0.04


@dataclass(frozen=True)
class Judged:
    """A classifier's view of some cases. `evidence` [cases, labels] is its logits at sharpness 1 and with no prior.

    `log_prior` is [labels], and minus infinity for a class that it does not know. `labels` and `patients` are [cases].
    """

    evidence: Tensor
    log_prior: Tensor
    labels: Tensor
    patients: Tensor

    @classmethod
    def by(cls, head: Head, sharpness: float, sample: Sample, label_count: int) -> Self:
        """`head` has this `sharpness` in its scale."""
        evidence = torch.zeros(len(sample.labels), label_count)
        evidence[:, head.label_ids] = head.scale / sharpness * head.cosines(sample.embeddings)
        log_prior = torch.full((label_count,), -torch.inf).index_copy(0, head.label_ids, head.log_prior.float())
        return cls(evidence, log_prior, sample.labels, sample.patients)

    @property
    def known(self) -> Tensor:
        return self.log_prior.isfinite()

    def where(self, chosen: Tensor) -> Self:
        return type(self)(self.evidence[chosen], self.log_prior, self.labels[chosen], self.patients[chosen])

    def logits(self, sharpness: float) -> Tensor:
        return sharpness * self.evidence + self.log_prior


@dataclass(frozen=True)
class _Pooled:
    """Several domains' curves as one: `sums` [points] over so many `patients`, with noise of this `deviation`."""

    sums: Tensor
    patients: float
    deviation: float


def overconfidence(judged: Judged) -> Tensor:
    """[patients, sharpnesses]: the probability of the likeliest class, less 1 if it is the true one."""
    columns = []
    for sharpness in SHARPNESSES.tolist():
        confidence, predicted = judged.logits(sharpness).softmax(dim=1).max(dim=1)
        columns.append(confidence - (predicted == judged.labels).float())
    return patient_means(torch.stack(columns, dim=1), judged.patients)


def covered(judged: Judged, sharpness: float) -> Tensor:
    """[patients, nonconformities]: 1 where a label set of that size would hold the truth."""
    nonconformity = F.cross_entropy(judged.logits(sharpness), judged.labels, reduction="none")
    return patient_means((nonconformity[:, None] <= NONCONFORMITIES).float(), judged.patients)


def usual_sharpness(head: Head, summaries: Sequence[Summary]) -> float:
    """The best guess for a `head` of sharpness 1 that is made of these `summaries`, until patients have judged it.

    A volume's measurements repeat one another, and noise hides that. So classes that seem many standard deviations
    apart mostly owe it to the same evidence, counted several times.
    """
    if all(each.is_exact for each in summaries) or not summaries[0].measurements:
        return USUAL_SHARPNESS
    points = head.class_points()
    separation = float(torch.linalg.matrix_norm(points, ord=2)) / math.sqrt(len(points))
    return USUAL_SHARPNESS / max(separation, USUAL_SHARPNESS)


def fit_sharpness(curves: Sequence[Curve], usual: float = USUAL_SHARPNESS) -> float:
    """Where the confidence meets the accuracy. A pull towards the `usual` decides when few patients judge."""
    pooled = _pooled(curves, len(SHARPNESSES))
    excess = pooled.sums + _PULL_TO_USUAL * (SHARPNESSES / usual).log()
    crossing = int(F.pad(excess.cumsum(dim=0), (1, 0)).argmin())
    return float(SHARPNESSES[max(crossing - 1, 0) : crossing + 1].log().mean().exp())


def min_probability(curves: Sequence[Curve], classes: int) -> float:
    """The split-conformal threshold: the classes that are at least this likely hold the truth at `COVERAGE`.

    It is 0, which admits every class, where the patients are too few to promise more.
    """
    pooled = _pooled(curves, len(NONCONFORMITIES))
    if pooled.deviation > _MOST_COVERAGE_NOISE * pooled.patients:
        return _at_their_word(classes)
    wanted = COVERAGE * (pooled.patients + 1) + pooled.deviation
    reached = F.pad(pooled.sums.sort().values, (1, 0))
    place = int((reached < wanted).sum())
    if wanted > pooled.patients or place >= len(reached):
        return 0.0
    unused_share_of_bin = (reached[place] - wanted) / (reached[place] - reached[place - 1])
    return math.exp(-(NONCONFORMITIES[place - 1] - unused_share_of_bin * NONCONFORMITIES[0]))


def _at_their_word(classes: int) -> float:
    """The threshold where noise drowns the judges, so that the probabilities alone must say what a label set misses.

    Each class that is left out has about half of the threshold, or less, and all but one can be left out.
    """
    missed = 1 - COVERAGE
    return min(missed, 2 * missed / (classes - 1))


def compare(before: Judged, after: Judged) -> Comparison:
    """Two classifiers on the same cases, among the classes that the first knew."""
    among_known = Judged(after.evidence, after.log_prior.where(before.known, -torch.inf), after.labels, after.patients)
    right_before, loss_before = _at_its_best(before)
    right_after, loss_after = _at_its_best(among_known)
    taken_for_new = ~before.known[after.logits(USUAL_SHARPNESS).argmax(dim=1)]
    changes = torch.stack([right_after - right_before, loss_before - loss_after, taken_for_new.float()], dim=1)
    rights, gains, news = patient_means(changes, after.patients).T
    better, worse = int((rights > 0).sum()), int((rights < 0).sum())
    return Comparison(
        patients=len(rights),
        better=better,
        worse=worse,
        taken_for_new=int(news.count_nonzero()),
        harmed=sign_test(worse, better) < SIGNIFICANCE,
        gain=float(gains.sum()),
        squared_gain=float(gains.square().sum()),
    )


def sign_test(worse: int, better: int) -> float:
    """The chance of at least this many `worse` if each change were a coin toss."""
    return float(bdtrc(worse - 1, worse + better, 0.5)) if worse else 1.0


def _at_its_best(judged: Judged) -> tuple[Tensor, Tensor]:
    """Whether each case is right [cases], and its loss at the sharpness that suits these cases best."""
    losses = [F.cross_entropy(judged.logits(each), judged.labels, reduction="none") for each in SHARPNESSES.tolist()]
    # A class that has left the study has an infinite loss.
    bounded = torch.stack(losses).clamp(max=float(NONCONFORMITIES[-1]))
    right = judged.logits(USUAL_SHARPNESS).argmax(dim=1) == judged.labels
    return right.float(), bounded[bounded.sum(dim=1).argmin()]


def _pooled(curves: Sequence[Curve], points: int) -> _Pooled:
    """Each curve is weighted by the share of its variance that is not noise."""
    sums, patients, variance = torch.zeros(points), 0.0, 0.0
    for curve in curves:
        if curve.patients:
            weight = 1 / (1 + curve.deviation**2 / (_VARIANCE_OF_A_PATIENT * curve.patients))
            sums += weight * torch.tensor(curve.sums)
            patients += weight * curve.patients
            variance += (weight * curve.deviation) ** 2
    return _Pooled(sums, patients, math.sqrt(variance))
