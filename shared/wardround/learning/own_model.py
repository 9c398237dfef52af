"""A hospital's own classifier: the published one, joined with the site's exact statistics and class frequencies.

A head's logits are close to minus half the squared distances to its prototypes. So two heads' coordinates, side by
side, make one head whose logits are the sum of theirs.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.learning import judging
from wardround.learning.balance import head_of
from wardround.learning.exposure import SecretNoise
from wardround.learning.judging import USUAL_SHARPNESS, Judged
from wardround.learning.releases import summarise
from wardround.learning.statistics import Sample, folds_of, group_means
from wardround.model.prototypes import LIFT, Head
from wardround.protocol.replies import FOLDS, Curve, Summary
from wardround.protocol.tasks import Statistics

# Of the published logits, which are calibrated. The site's own count in full.
_PUBLISHED_WEIGHT = 0.35
# The share of a site's own cases that may be given a class that it lacks.
_TAKEN_BY_LACKING = 0.01
# The sharpness and the prior of those classes depend on each other.
_CALIBRATING_STEPS = 3
_RIDGE = 0.01
_RADIUS_OVER_PROTOTYPES = 6


@dataclass(frozen=True)
class OwnClassifier:
    """`head` has this `sharpness` in its scale. So many `judges` chose that, and the label sets' `min_probability`."""

    head: Head
    sharpness: float
    min_probability: float
    judges: int


@dataclass(frozen=True)
class _Space:
    """Where half a squared distance is a fall in a head's logit. `prototypes` is [classes, width], for `label_ids`."""

    label_ids: Tensor
    centre: Tensor
    projection: Tensor
    prototypes: Tensor

    @classmethod
    def of(cls, head: Head, weight: float) -> Self:
        unit = math.sqrt(weight * float(head.scale))
        prototypes = head.sharpened(weight).class_points()
        return cls(head.label_ids, head.centre, unit / LIFT * head.projection, prototypes)

    def points(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.centre) @ self.projection


def own_classifier(
    published: Head, taught: Sample, held_out: Sample, label_count: int, prior_weight: float
) -> OwnClassifier:
    """It learns from the `taught` and the `held_out`, whose embeddings are under the weights of `published`.

    Each patient is left out in turn to calibrate it. If some were held out of the study, only those judge.
    """
    everyone = taught.joined(held_out)
    head = _joined_head(published, everyone, label_count, prior_weight)
    folds, evidence = folds_of(everyone, FOLDS), torch.zeros(len(everyone.labels), label_count)
    for fold in folds.unique():
        of_the_rest = _joined_head(published, everyone.where(folds != fold), label_count, prior_weight)
        evidence[folds == fold] = Judged.by(of_the_rest, 1, everyone.where(folds == fold), label_count).evidence
    left_out = replace(Judged.by(head, 1, everyone, label_count), evidence=evidence)
    is_judge = torch.arange(len(evidence)) >= (len(taught.labels) if len(held_out.labels) else 0)
    for _ in range(_CALIBRATING_STEPS):
        sharpness = judging.fit_sharpness([_curve(judging.overconfidence(left_out.where(is_judge)))])
        left_out = _with_lacking_classes(left_out, head.label_ids[head.counts == 0], sharpness)
    coverage = _curve(judging.covered(left_out.where(is_judge), sharpness))
    return OwnClassifier(
        head=replace(head, log_prior=left_out.log_prior[head.label_ids]).sharpened(sharpness),
        sharpness=sharpness,
        min_probability=judging.min_probability([coverage], len(head.label_ids)),
        judges=coverage.patients,
    )


def alone(own: Sample, label_count: int, prior_weight: float) -> Head:
    """The classifier that a domain could make by itself."""
    return head_of([Statistics(summary=exact_summary(own, label_count))], prior_weight).sharpened(USUAL_SHARPNESS)


def exact_summary(own: Sample, label_count: int) -> Summary:
    """For use at the site. It is not sent, so it has no noise."""
    return summarise(own, label_count, "trusting", math.inf, SecretNoise(b""))


def _joined_head(published: Head, own: Sample, label_count: int, prior_weight: float) -> Head:
    """It has every class of either, and is not calibrated. One that the site lacks has no prior yet."""
    theirs = _Space.of(published, _PUBLISHED_WEIGHT)
    by_itself = alone(own, label_count, prior_weight)
    # With one class, the site's own head tells nothing apart.
    ours = _Space.of(by_itself, 1 if len(by_itself.label_ids) > 1 else 0)
    their_points = theirs.points(own.embeddings)
    # A class that only the site has lies where its cases do, and one that it lacks where its cases suggest.
    in_theirs = group_means(their_points, own.labels, label_count).index_copy(0, theirs.label_ids, theirs.prototypes)
    in_ours = _regressed(their_points, ours.points(own.embeddings), in_theirs)
    in_ours[ours.label_ids] = ours.prototypes

    label_ids = torch.cat([theirs.label_ids, ours.label_ids]).unique()
    centre = own.embeddings.mean(dim=0)
    origin = torch.cat([theirs.points(centre), ours.points(centre)])
    prototypes = torch.cat([in_theirs, in_ours], dim=1)[label_ids] - origin
    radius = _RADIUS_OVER_PROTOTYPES * max(float(prototypes.norm(dim=1).max()), math.sqrt(len(origin)))
    counts = own.labels.bincount(minlength=label_count)[label_ids]
    return Head(
        label_ids=label_ids,
        counts=counts,
        centre=centre,
        projection=torch.cat([theirs.projection, ours.projection], dim=1) * LIFT / radius,
        prototypes=F.normalize(F.pad(prototypes, (0, 1), value=radius)),
        scale=torch.tensor(radius**2),
        log_prior=(prior_weight * (counts / counts.sum()).log()).masked_fill(counts == 0, -torch.inf),
    )


def _with_lacking_classes(left_out: Judged, lacking: Tensor, sharpness: float) -> Judged:
    """The site has no frequency for the `lacking` label ids. They get the most prior that takes few of its cases."""
    if not len(lacking):
        return left_out
    held = replace(left_out, log_prior=left_out.log_prior.index_fill(0, lacking, -torch.inf))
    margins = held.logits(sharpness).amax(dim=1) - sharpness * left_out.evidence[:, lacking].amax(dim=1)
    most = margins.kthvalue(max(int(_TAKEN_BY_LACKING * len(margins)), 1)).values
    # Where all of its cases are far from those classes, the border goes halfway.
    halfway = (most + held.log_prior[held.known].min()) / 2
    return replace(left_out, log_prior=left_out.log_prior.index_fill(0, lacking, most.minimum(halfway)))


def _regressed(given: Tensor, wanted: Tensor, at: Tensor) -> Tensor:
    """`wanted` [cases, width] as a linear function of `given` [cases, other width], `at` some other points."""
    offsets = given - given.mean(dim=0)
    covariance = offsets.T @ offsets / len(given) + _RIDGE * torch.eye(given.shape[1])
    slopes = torch.linalg.solve(covariance, offsets.T @ wanted / len(given))
    return wanted.mean(dim=0) + (at - given.mean(dim=0)) @ slopes


def _curve(by_patient: Tensor) -> Curve:
    return Curve(patients=len(by_patient), sums=by_patient.sum(dim=0).numpy())
