"""A round of DRDN: the arrivals train one network in turn, which then classifies by its heads or by prototypes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from wardround.errors import RoundError
from wardround.learning.agreement import expected_accuracy
from wardround.learning.judging import USUAL_SHARPNESS
from wardround.model.drdn.appearance import joined
from wardround.model.drdn.network import recipe_of
from wardround.model.drdn.served import trained_head
from wardround.model.prototypes import Head
from wardround.protocol.replies import Summary, TrainedNetwork
from wardround.protocol.results import CandidateKind, Verdict
from wardround.protocol.tasks import Familiar, TrainNetwork
from wardround.protocol.whole_network import WholeNetwork
from wardround_server.rounds import gate
from wardround_server.rounds.candidates import (
    Candidate,
    Start,
    candidate_of,
    cases_by_label,
    estimate_of,
    require_two_classes,
    summarise,
)
from wardround_server.rounds.contributions import Contribution, Contributions
from wardround_server.rounds.failures import explain
from wardround_server.rounds.gate import Finding
from wardround_server.rounds.roster import Roster

ABSENT = "It did not judge the new network."
_FIRST = Finding(True, "This is the study's first version, so there is nothing to compare it with.")
_UNHEARD = (
    "Domains that did not answer hold most of some class, so nobody could say whether the new network has forgotten it."
)


def choose(roster: Roster, start: Start) -> tuple[Candidate, Verdict]:
    if not roster.arrivals or not set(start.dropped) <= set(roster.arrivals):
        cause = "A domain cannot be taken out of a network that has learnt from it."
        raise RoundError("rebuild_needed", cause, "Run `wardround model rebuild` without it.")
    published, before = start.published, _under_published(roster, start)
    trained = _train(roster, published)
    fresh = summarise(roster, trained.weights, {}, roster.everyone)
    kind, chosen = _better_classifier(roster, trained, fresh, start.contributions)
    # The screen comes only now: a network that has not met an arrival's classes may be unable to tell them apart.
    finding = gate.screen(roster, fresh) or (_judge(roster, published, chosen, before) if published else _FIRST)
    return chosen, Verdict(
        accepted=finding.accepted, candidate=kind, reason=finding.reason, comparison=finding.comparison
    )


def regions(summaries: Sequence[Summary], parts: int) -> Familiar:
    """None at all while a domain of format 1 has yet to send its appearance, since its cases would seem strange."""
    appearances = [each.appearance for each in summaries if each.appearance]
    if len(appearances) == len(summaries):
        return joined(appearances)
    return Familiar(centres=np.zeros((0, 0), np.float32), radii=np.zeros(0, np.float32))


def _under_published(roster: Roster, start: Start) -> Contributions:
    """The gate needs these statistics, and the answers show whose exemplars can be replayed."""
    if start.published is None:
        return {}
    known = {domain: each for domain, each in start.contributions.items() if each.summary.means.size}
    return summarise(roster, start.published.weights, known, roster.everyone)


def _train(roster: Roster, published: Candidate | None) -> TrainedNetwork:
    """All the round's new classes make one task."""
    request = TrainNetwork()
    if published and isinstance(published.weights, WholeNetwork):
        request = TrainNetwork(weights=published.weights, decoder=published.decoder)
    old_tasks = len(request.weights.tokens) if request.weights else 0
    learnt = list(roster.earlier)
    for domain in roster.arrivals:
        replay = tuple(each for each in learnt if each.site == domain.site and each not in roster.absent)
        requests = {domain: request.model_copy(update={"replay": replay})}
        trained = roster.ask(requests.__getitem__, TrainedNetwork, [domain])[domain]
        is_open = len(trained.weights.tokens) > old_tasks
        request = TrainNetwork(weights=trained.weights, decoder=trained.decoder, is_open=is_open)
        learnt.append(domain)
    return trained


def _better_classifier(
    roster: Roster, trained: TrainedNetwork, fresh: Contributions, known: Contributions
) -> tuple[CandidateKind, Candidate]:
    """Prototypes need a mean for every class. They are chosen unless held-out patients prefer the heads."""
    settings, weights = roster.study.settings, trained.weights
    everyone = {domain: _outdated(each) for domain, each in known.items()} | dict(fresh)
    require_two_classes(everyone)
    counts = cases_by_label(everyone.values())
    if not np.array_equal(counts.nonzero()[0], np.sort(weights.classes)):
        raise explain(roster.arrivals[-1], "contribution_invalid")
    head = trained_head(settings, weights, torch.tensor(counts)).sharpened(USUAL_SHARPNESS)
    heads = Candidate(weights, head, everyone, others_make_it=False, decoder=trained.decoder)
    if not (recipe_of(settings).prototypes and cases_by_label(fresh.values())[counts > 0].all()):
        return "heads", heads
    prototypes = replace(heads, head=candidate_of(roster, weights, fresh).head)
    judges = [domain for domain, each in fresh.items() if each.summary.held_out]
    total = gate.added_up(gate.compare(roster, prototypes, heads, judges).values())
    return ("heads", heads) if total.gain > 0 else ("prototypes", prototypes)


def _judge(roster: Roster, published: Candidate, chosen: Candidate, before: Contributions) -> Finding:
    """`before` has the statistics under the `published` network, which an absent domain sent earlier."""
    max_forgetting = recipe_of(roster.study.settings).max_forgetting
    judged = gate.judge(roster, published, chosen, max_forgetting)
    if not judged.accepted:
        return judged
    objection = (
        _unheard(roster, chosen)
        or _forgotten(roster, published, chosen, before, max(max_forgetting, gate.MAX_EXPECTED_LOSS))
        or _doubt(roster, published, before, judged)
    )
    return Finding(False, objection, judged.comparison) if objection else judged


def _unheard(roster: Roster, chosen: Candidate) -> str | None:
    return None if gate.hears_most(roster, chosen.contributions) else _UNHEARD


def _forgotten(
    roster: Roster, published: Candidate, chosen: Candidate, before: Contributions, max_loss: float
) -> str | None:
    """A domain with no held-out patients cannot judge, so its statistics under both networks speak for it."""
    present = [domain for domain in roster.everyone if domain not in roster.absent]
    small = [domain for domain in roster.earlier if domain in present and not before[domain].summary.held_out]
    if not small:
        return None

    def expected(head: Head, contributions: Contributions) -> float:
        estimate = estimate_of({domain: contributions[domain] for domain in present})
        return expected_accuracy(estimate, [present.index(each) for each in small], head, published.head.label_ids)

    then, now = expected(published.head, before), expected(chosen.head, chosen.contributions)
    if then - now <= max_loss:
        return None
    return (
        f"It would do harm at {', '.join(each.id for each in small)}: going by their statistics, the share of those "
        f"patients who get the right label would fall from {then:.0%} to {now:.0%}."
    )


def _doubt(roster: Roster, published: Candidate, before: Contributions, judged: Finding) -> str | None:
    """Where too few patients judged, an arrival's labels must agree with the earlier ones under the old network."""
    if not roster.earlier or (judged.comparison and judged.comparison.patients >= gate.MIN_JUDGES):
        return None
    earlier = {domain: before[domain] for domain in roster.earlier if domain in before}
    known, everyone = replace(published, contributions=earlier), replace(published, contributions=before)
    for domain in roster.arrivals:
        if not earlier or gate.is_in_doubt(domain, known, everyone):
            return (
                f"Nobody can tell whether {domain.id} would do harm. Too few earlier patients could judge it, and the "
                "statistics do not show that its labels mean the same. Check its label sheet, and start the round "
                "again when the earlier sites can judge."
            )
    return None


def _outdated(contribution: Contribution) -> Contribution:
    """Means under one network say nothing under the next, so only an absent domain's counts and appearance stay."""
    summary = contribution.summary
    counts = summary.model_copy(update={"means": summary.means[:, :0], "axes": summary.axes[:0, :0]})
    return Contribution(domain=contribution.domain, summary=counts)
