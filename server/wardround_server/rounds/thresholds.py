"""Fits a version's operating points, and its label sets for each class, on held-out patients."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from wardround.errors import RoundError
from wardround.files import atomic_folder, write_atomically
from wardround.learning.histograms import patients_needed, threshold_for
from wardround.learning.judging import COVERAGE
from wardround.model.version import MANIFEST_FILE, read_manifest
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Histograms
from wardround.protocol.results import MODEL_FORMAT, Aims, Manifest, OperatingPoint, Trust, Verdict
from wardround.protocol.tallies import Histogram
from wardround.protocol.tasks import Rank, StudyState
from wardround_server.rounds.failures import explain
from wardround_server.rounds.roster import Roster, Sites
from wardround_server.rounds.run import start_from
from wardround_server.rounds.stored import read_contributions, write_contributions


def fit_again(study: StudyState, number: int, aims: Aims, sites: Sites, folder: Path) -> Manifest:
    """Gives the version that a round has just made in `folder` the `aims` of its parent. It is not yet in use."""
    manifest = read_manifest(folder)
    if aims == Aims():
        return manifest
    scored = [each.domain for each in manifest.domains if each.confusion is not None or each.withheld]
    trust = _fitted(Roster(sites, study, number, (), scored), manifest.trust, aims, folder)
    return _stored(folder, manifest.model_copy(update={"trust": trust}))


def with_thresholds(study: StudyState, number: int, aims: Aims, sites: Sites, parent: Path, folder: Path) -> Manifest:
    """Makes the version in `folder`: the classifier in `parent`, with its scores, and thresholds for these `aims`."""
    if folder.exists():
        return read_manifest(folder)
    before = read_manifest(parent)
    roster = Roster(sites, study, number, (), [each.domain for each in before.domains if not each.epsilon])
    trust = _fitted(roster, before.trust, aims, parent)
    absences = [explain(domain, code).cause for domain, code in roster.absent.items()]
    _require_thresholds(study, trust, absences)
    reason = [f"The classifier is that of version {before.version}, with other thresholds.", *absences]
    if not before.verdict.accepted:
        reason.append(f"That version was published although the gate rejected it: {before.verdict.reason}")
    changes = {
        "format": MODEL_FORMAT,
        "version": number,
        "parent": before.version,
        "domains": tuple(each.model_copy(update={"answers_left": None}) for each in before.domains),
        "verdict": Verdict(accepted=True, candidate=before.verdict.candidate, reason=" ".join(reason)),
        "trust": trust,
    }
    with atomic_folder(folder) as version:
        shutil.copytree(parent, version, ignore=shutil.ignore_patterns("contributions*"), dirs_exist_ok=True)
        write_contributions(version, {each.domain: each for each in read_contributions(parent)}, parent)
        return _stored(version, before.model_copy(update=changes))


def _fitted(roster: Roster, trust: Trust, aims: Aims, folder: Path) -> Trust:
    learnt = [each.label_id for each in trust.support]
    asked = [label for label in learnt if aims.sets_by_class or label in aims.sensitivities]
    replies = _ask(roster, folder, asked) if asked else []

    def histograms(label: int) -> list[Histogram]:
        return [reply.classes[label] for reply in replies if label in reply.classes]

    points = tuple(
        OperatingPoint(
            label_id=label,
            sensitivity=sensitivity,
            threshold=threshold_for(sensitivity, histograms(label)),
            patients=sum(each.patients for each in histograms(label)),
        )
        for label, sensitivity in sorted(aims.sensitivities.items())
    )
    # A class with too few patients to promise anything is never ruled out.
    by_class = {label: threshold_for(COVERAGE, histograms(label)) or 0.0 for label in learnt}
    changes = {"operating_points": points, "class_thresholds": by_class if aims.sets_by_class else None}
    return trust.model_copy(update=changes)


def _ask(roster: Roster, folder: Path, label_ids: Sequence[int]) -> list[Histograms]:
    version = start_from(roster.study, folder, ()).published
    assert version

    def request_for(domain: DomainRef) -> Rank:
        return Rank(weights=version.weights, classifier=version.classifier_for(domain), label_ids=label_ids)

    return list(roster.ask(request_for, Histograms, roster.everyone).values())


def _require_thresholds(study: StudyState, trust: Trust, absences: Sequence[str]) -> None:
    for point in trust.operating_points:
        if point.threshold is None:
            most = 100 * point.patients // (point.patients + 1)
            lower = f"Aim at {most}% or less, or add" if most >= 50 else "Add"
            cause = (
                f"A sensitivity of {100 * point.sensitivity:g}% for {study.labels[point.label_id].name} takes "
                f"{patients_needed(point.sensitivity)} held-out patients of that class, and the sites could "
                f"report on {point.patients}."
            )
            remedy = f"{lower} a site that has more. A protected site keeps back a class of few patients."
            raise RoundError("too_few_patients", " ".join([cause, *absences]), remedy)


def _stored(folder: Path, manifest: Manifest) -> Manifest:
    write_atomically(folder / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode())
    return manifest
