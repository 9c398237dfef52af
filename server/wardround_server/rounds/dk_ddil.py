"""A round of the default method: new statistics under the published adapter, and then, if it helps, a new adapter."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from wardround.learning.merge import merge_b
from wardround.model.vit.adapter import expand_factors, no_adapter
from wardround.model.vit.backbone import load_backbone
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import FOLDS, Factors, Summary
from wardround.protocol.results import Verdict
from wardround.protocol.tasks import Adapter, StudyState, TrainAdapter, Weights
from wardround_server.rounds import gate
from wardround_server.rounds.candidates import Candidate, Start, candidate_of, cases_by_label, summarise
from wardround_server.rounds.contributions import Contribution, Contributions
from wardround_server.rounds.gate import Finding
from wardround_server.rounds.roster import Roster

ABSENT = "Its earlier statistics stand in."
# Every site embeds all its cases again under a new adapter. Waiting for this much growth keeps that cost linear.
_GROWTH_FOR_TRAINING = 0.4
_DROPPED = "The adapter is no longer used, because protected sites now hold most of some class."


def choose(roster: Roster, start: Start) -> tuple[Candidate, Verdict]:
    adapter = _starting_adapter(roster.study, start)
    contributions = summarise(roster, adapter, start.contributions, roster.everyone)
    is_dropped = any(each.merged for each in contributions.values()) and not _fits_an_adapter(roster, contributions)
    if is_dropped:
        adapter = _merged(roster.study, ())
        unmerged = {domain: each.model_copy(update={"merged": False}) for domain, each in contributions.items()}
        contributions = summarise(roster, adapter, unmerged, roster.everyone)
    candidate = candidate_of(roster, adapter, contributions)
    finding = _judge(roster, start, candidate)
    verdict = Verdict(
        accepted=finding.accepted, candidate="statistics", reason=finding.reason, comparison=finding.comparison
    )
    if not (finding.accepted and roster.arrivals):
        return candidate, verdict
    if is_dropped:
        return candidate, verdict.model_copy(update={"training": _DROPPED})
    why_not = _why_not_train(roster, candidate)
    if why_not:
        return candidate, verdict.model_copy(update={"training": f"Nobody trained an adapter, because {why_not}."})
    chosen, training = _train(roster, candidate)
    kind = "statistics" if chosen.weights is adapter else "merged"
    return chosen, verdict.model_copy(update={"candidate": kind, "training": training})


def _starting_adapter(study: StudyState, start: Start) -> Weights:
    published = start.published
    if published and not any(published.contributions[domain].merged for domain in start.dropped):
        return published.weights
    return _merged(study, start.contributions.values())


def _fits_an_adapter(roster: Roster, contributions: Contributions) -> bool:
    """A protected domain's statistics are of the frozen backbone. An absent trusting one's are of the adapter."""
    exact = [each for each in contributions.values() if each.summary.is_exact]
    if any(each.domain in roster.absent for each in exact):
        return 2 * sum(each.cases for each in exact) >= sum(each.cases for each in contributions.values())
    return gate.hears_most(roster, contributions)


def _judge(roster: Roster, start: Start, candidate: Candidate) -> Finding:
    published = start.published
    if not roster.arrivals:
        return Finding(True, "The model was made again from what the remaining domains had sent.")
    refusal = gate.screen(roster, candidate.contributions)
    if refusal:
        return refusal
    if published is None:
        return Finding(True, "This is the study's first version, so there is nothing to compare it with.")
    if published.weights is not candidate.weights:
        # A replaced B has left the adapter, so this round has not yet sent the published one.
        summarise(roster, published.weights, candidate.contributions, roster.everyone)
    judged = gate.judge(roster, published, candidate)
    return gate.stand_in(roster, published, candidate, judged) if judged.accepted else judged


def _why_not_train(roster: Roster, candidate: Candidate) -> str | None:
    """No site should spend hours on a B that cannot be used."""
    contributions = candidate.contributions
    if not roster.study.settings.recipe.epochs:
        return "the study has epochs = 0"
    if not _untrained(roster, candidate):
        return "one can give its patients away, and so only a site under the policy `trusting` sends one"
    if not gate.hears_most(roster, contributions):
        return "most of some class is at sites that are offline or protected, whose statistics could not follow it"
    judges = sum(_unseen_patients(each.summary) for each in contributions.values() if each.domain not in roster.absent)
    if judges < gate.MIN_JUDGES:
        return f"only {judges} patients could judge it, and that takes {gate.MIN_JUDGES}"
    return _too_little_is_new(roster, candidate)


def _too_little_is_new(roster: Roster, candidate: Candidate) -> str | None:
    waiting = cases_by_label(candidate.contributions[domain] for domain in _untrained(roster, candidate))
    trained = cases_by_label(each for each in candidate.contributions.values() if each.factors)
    wanted = math.ceil(_GROWTH_FOR_TRAINING * trained.sum())
    if waiting.sum() >= wanted or ((waiting > 0) & (trained == 0)).any():
        return None
    return f"only {waiting.sum()} cases have come since the last training, which waits for {wanted} or for a new class"


def _train(roster: Roster, candidate: Candidate) -> tuple[Candidate, str]:
    """The better of `candidate` and one with a merge of every B, and which it was. A B that is not used is kept."""
    trained = roster.ask(
        lambda domain: TrainAdapter(classifier=candidate.classifier_for(domain).model_copy(update={"others": None})),
        Factors,
        _untrained(roster, candidate),
    )
    contributions = dict(candidate.contributions)
    for domain, factors in trained.items():
        contributions[domain] = contributions[domain].model_copy(update={"factors": factors})
    unmerged = replace(candidate, contributions=contributions)
    marked = {domain: each.model_copy(update={"merged": bool(each.factors)}) for domain, each in contributions.items()}
    adapter = _merged(roster.study, marked.values())
    merged = candidate_of(roster, adapter, summarise(roster, adapter, marked, roster.everyone))
    total = gate.added_up(gate.compare(roster, unmerged, merged, merged.judges(roster.everyone)).values())
    names = ", ".join(domain.id for domain in trained)
    counts = f"of {total.patients} patients who did not train it, {total.better} fare better and {total.worse} worse"
    if not gate.hears_most(roster, marked):
        return unmerged, f"The training at {names} is kept for a later round, because sites went offline meanwhile."
    if not gate.is_better(total):
        why = "it does harm" if total.gain > 0 else "it gives the true labels no more probability"
        return unmerged, f"The training at {names} is kept for a later round, because {why}: {counts}."
    doubt = "" if gate.is_beyond_chance(total) else ", though that may be chance"
    why = f"it gives the true labels more probability{doubt}"
    return merged, f"The training at {names} is used, because {why}: {counts}."


def _untrained(roster: Roster, candidate: Candidate) -> list[DomainRef]:
    """The domains that may train, and have not: the arrivals, and any that came when nobody trained."""
    return [
        domain
        for domain, each in candidate.contributions.items()
        if each.summary.is_exact and not each.factors and domain not in roster.absent
    ]


def _unseen_patients(summary: Summary) -> int:
    return (summary.held_out or int(summary.patients.sum()) // FOLDS) if summary.is_exact else 0


def _merged(study: StudyState, contributions: Iterable[Contribution]) -> Adapter:
    trained = [(each.factors, each.cases) for each in contributions if each.factors and each.merged]
    if trained:
        updates = [expand_factors(*map(torch.tensor, (f.mask, f.u_columns, f.v_rows))) for f, _ in trained]
        a, b = merge_b(updates, [cases for _, cases in trained], study.settings.recipe.max_gain)
    else:
        shape = load_backbone(study.settings.backbone, study.backbone_sha256).shape
        a, b = no_adapter(shape.depth, shape.width)
    return Adapter(a=a.half().numpy(), b=b.half().numpy())
