"""The figures of a version across the federation, from the tallies that its domains sent."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from wardround.evaluation.intervals import Estimate, paired_difference
from wardround.evaluation.roc import ScoreCounts
from wardround.protocol.counts import MIN_CASES, TOO_FEW, Count, Rate
from wardround.protocol.evaluations import (
    ClassFigures,
    DomainEvaluation,
    EvaluationView,
    Figures,
    FlagFigures,
    GainFigures,
    Validation,
)
from wardround.protocol.labels import Label
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.tallies import THRESHOLDS, Gain, Histogram, Tally
from wardround.protocol.views import Score

ALL = "All"
_DECIMALS = 4


def evaluation_of(manifest: Manifest, evaluations: Sequence[DomainEvaluation]) -> EvaluationView:
    internal = [each for each in evaluations if not each.external]
    external = [each for each in evaluations if each.external]
    gains = [_gain(each.domain.id, each.sent.gain) for each in internal if each.sent.gain]
    return EvaluationView(
        study=manifest.study.settings.name,
        version=manifest.version,
        internal=_validation(manifest, internal, manifest.domains),
        external=_validation(manifest, external, [each.external for each in external if each.external]),
        gains=gains,
        cohorts={each.domain.id: each.sent.cohort for each in (*internal, *external)},
        notes=list(_notes(manifest, evaluations)) if evaluations else [],
    )


def score_counts(tallies: Sequence[Tally], label: int, by_patient: bool = True) -> ScoreCounts | None:
    """A class's pooled histograms, or None if either side has too few cases.

    Every case weighs the same. `by_patient` scales each side down to the patients that it is worth, for intervals.
    """
    sides = _sides(tallies, label)
    if any(sum(each.cases for each in side) < MIN_CASES for side in sides):
        return None
    pooled = []
    for side in sides:
        cases = sum(each.cases for each in side)
        worth = cases**2 / sum(each.cases**2 / each.worth for each in side)
        pooled.append(
            np.sum([each.cases * each.shares for each in side], axis=0) * (worth / cases if by_patient else 1)
        )
    return ScoreCounts(THRESHOLDS, pooled[0], pooled[1])


def _sides(tallies: Sequence[Tally], label: int) -> tuple[list[Histogram], list[Histogram]]:
    positives = [each.positives[label] for each in tallies if label in each.positives]
    return positives, [each.negatives[label] for each in tallies if label in each.negatives]


def _validation(
    manifest: Manifest, evaluations: Sequence[DomainEvaluation], results: Iterable[DomainResult]
) -> Validation | None:
    """Accuracy comes from the `results`, as everywhere else, so that a version has only one."""
    if not evaluations:
        return None
    scores = {result.domain.id: Score.of(result) for result in results}

    def figures(name: str, some: Sequence[DomainEvaluation], score: Count | None) -> Figures:
        cases = sum(each.sent.cohort.tested.cases for each in some)
        return _figures(manifest, name, cases, score, [each.sent.overall for each in some])

    covered = _by_label([each.sent.covered for each in evaluations], manifest.study.labels)
    return Validation(
        pooled=figures(ALL, evaluations, Score.pooled(scores.values())),
        domains=[figures(each.domain.id, [each], scores.get(each.domain.id)) for each in evaluations],
        subgroups={
            grouping.column: list(_subgroups(manifest, evaluations, grouping.column, grouping.names))
            for grouping in manifest.study.settings.subgroups
        },
        coverage=_rate(Count.pooled(covered.values())),
        coverage_by_class={name: count.rate for name, count in covered.items()},
    )


def _by_label(counts: Sequence[Mapping[int, Count]], labels: Iterable[Label]) -> dict[str, Count]:
    pooled = {label.name: Count.pooled(each.get(label.id) for each in counts) for label in labels}
    return {name: count for name, count in pooled.items() if count}


def _subgroups(
    manifest: Manifest, evaluations: Sequence[DomainEvaluation], column: str, names: Iterable[str]
) -> Iterator[Figures]:
    sent = [each.sent.subgroups.get(column, {}) for each in evaluations]
    for name in names:
        tallies = [groups[name] for groups in sent if name in groups]
        right = Count.pooled(tally.right for tally in tallies)
        if right:
            yield _figures(manifest, name, right.cases, right, tallies)


def _figures(manifest: Manifest, name: str, cases: int, right: Count | None, tallies: Sequence[Tally]) -> Figures:
    labels, trust = manifest.study.labels, manifest.trust
    classes = [_class_figures(labels[support.label_id], tallies) for support in trust.support]
    flags = [
        _flag_figures(labels[point.label_id], point.sensitivity, point.threshold, tallies)
        for point in trust.operating_points
        if point.threshold is not None
    ]
    auc = _mean([each.auc for each in classes if each.auc])
    return Figures(name=name, cases=cases, accuracy=_rate(right), auc=auc, classes=classes, flags=flags)


def _class_figures(label: Label, tallies: Sequence[Tally]) -> ClassFigures:
    positives, negatives = _sides(tallies, label.id)
    counts = score_counts(tallies, label.id)
    points = map(tuple, counts.roc.round(_DECIMALS).tolist()) if counts else ()
    return ClassFigures(
        label=label.name,
        positives=sum(each.cases for each in positives),
        negatives=sum(each.cases for each in negatives),
        auc=counts.auc if counts else None,
        is_smoothed=any(each.is_smoothed for each in (*positives, *negatives)),
        roc=list(dict.fromkeys(points)),
    )


def _mean(aucs: Sequence[Estimate]) -> Estimate | None:
    """The classes' AUCs rest on the same cases, so their errors are taken to go the same way."""
    if not aucs:
        return None
    return Estimate(**{field: fmean(getattr(each, field) for each in aucs) for field in Estimate.model_fields})


def _flag_figures(label: Label, aim: float, threshold: float, tallies: Sequence[Tally]) -> FlagFigures:
    """Predictive values depend on the class's share, so only tallies with both counts go into them."""
    whole = [each for each in tallies if _has_both_sides(each, label.id)]
    flagged = Count.pooled(each.flagged.get(label.id) for each in whole)
    cleared = Count.pooled(each.cleared.get(label.id) for each in whole)
    return FlagFigures(
        label=label.name,
        aim=aim,
        threshold=threshold,
        sensitivity=_rate(Count.pooled(each.flagged.get(label.id) for each in tallies)),
        specificity=_rate(Count.pooled(each.cleared.get(label.id) for each in tallies)),
        positive_predictive_value=_predictive(flagged, cleared),
        negative_predictive_value=_predictive(cleared, flagged),
    )


def _has_both_sides(tally: Tally, label: int) -> bool:
    """An exact tally lacks a side only where it has no such case."""
    is_exact = any(not each.is_smoothed for each in tally.histograms)
    return is_exact or (label in tally.flagged and label in tally.cleared)


def _predictive(own: Count | None, other: Count | None) -> Rate | None:
    """Of the cases that got the answer which is right for the `own` side, the share that are of it."""
    cases = own.right + other.cases - other.right if own and other else 0
    if not (own and other and cases):
        return None
    value = own.right / cases
    deviation = math.hypot((1 - value) * own.deviation, value * other.deviation)
    patients = math.ceil(cases * min(own.independence, other.independence))
    return Count(right=own.right, cases=cases, deviation=deviation, patients=patients).rate


def _gain(domain: str, gain: Gain) -> GainFigures:
    better, worse, worth = gain.better, gain.worse, gain.better.independence
    deviation = math.hypot(better.deviation, worse.deviation)
    estimate = paired_difference(worth * better.right, worth * worse.right, worth * better.cases, worth * deviation)
    return GainFigures(
        domain=domain,
        cases=better.cases,
        better=better.right,
        worse=worse.right,
        gain=None if better.is_thin else estimate,
        has_noise=bool(deviation),
        beyond=gain.beyond,
        has_own_adapter=gain.has_own_adapter,
    )


def _rate(count: Count | None) -> Rate | None:
    return count.rate if count else None


def _notes(manifest: Manifest, evaluations: Sequence[DomainEvaluation]) -> Iterator[str]:
    answered = {each.domain.id for each in evaluations}
    missing = [result.domain.id for result in manifest.domains if result.domain.id not in answered]
    if missing:
        yield f"{', '.join(missing)} taught this version, and took no part in its evaluation."
    teachers = {result.domain.site for result in manifest.domains}
    for each in evaluations:
        if each.external and each.domain.site in teachers:
            yield f"{each.domain.id} taught nothing, but its hospital did, so it is no test at another hospital."
    yield f"A figure is not given where it has {TOO_FEW}, which is under {MIN_CASES}, or where the sites kept it back."
    protected = [each.domain.id for each in evaluations if each.sent.policy != "trusting"]
    if protected:
        yield (
            f"To protect their patients, {', '.join(protected)} sent smoothed curves and counts that may hold noise, "
            "and kept back those of few patients. Each figure gives the cases that it rests on."
        )
