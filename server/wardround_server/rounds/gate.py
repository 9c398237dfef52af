"""Picks a round's better candidate, and holds it back if earlier sites get clearly worse."""

from dataclasses import dataclass
from typing import Literal

import torch

from wardround.learning.metrics import sign_test
from wardround.learning.separation import Separation
from wardround.protocol.replies import Comparison, Means
from wardround.protocol.results import Verdict
from wardround.protocol.tasks import Adapter, Classifier, Compare, Embed
from wardround_server.rounds.refresh import Candidate
from wardround_server.rounds.roster import Roster

Kind = Literal["merged", "statistics"]

# Strict, because every round is a test, and a false alarm costs the study a whole hospital.
SIGNIFICANCE = 0.01
_DESCRIPTIONS = {"merged": "The new merge", "statistics": "The earlier adapter with the new statistics"}


@dataclass(frozen=True)
class Published:
    adapter: Adapter
    classifier: Classifier


def screen(roster: Roster, statistics: Candidate) -> Verdict | None:
    """Holds back an arrival whose labels look random. This needs no held-out patients, and spares its training."""
    separations = {
        domain: Separation.of(torch.tensor(each.means.counts), torch.tensor(each.means.means), roster.parts)
        for domain, each in statistics.contributions.items()
        if domain not in roster.private
    }
    for domain in filter(roster.answers, roster.arrivals):
        own, others = separations[domain], [each for other, each in separations.items() if other != domain]
        if own.looks_random(others):
            reason = (
                f"The labels of {domain.id} look random: its classes lie hardly further apart than chance would put "
                f"them (F = {own.f:.1f}, where chance gives 1 and the other domains suggest "
                f"{own.expected_f(others):.0f}). Its label sheet may have been sorted apart from its file names."
            )
            return Verdict(accepted=False, candidate="statistics", reason=reason)
    return None


def judge(roster: Roster, published: Published | None, candidates: dict[Kind, Candidate]) -> Verdict:
    """The best candidate that does no clear harm or, when all do, the best one, not accepted."""
    if published and published.adapter.digest != candidates["statistics"].adapter.digest:
        # A replaced B has left the adapter, so this round has not yet sent the published one.
        roster.ask(Embed(weights=published.adapter), Means, roster.earlier)
    verdicts = []
    for kind in _best_first(candidates):
        comparison = _compare(roster, published.classifier, candidates[kind].classifier) if published else None
        verdicts.append(_verdict(kind, comparison))
        if verdicts[-1].accepted:
            return verdicts[-1]
    return verdicts[0]


def _best_first(candidates: dict[Kind, Candidate]) -> list[Kind]:
    """By held-out cross-entropy at the domains that scored them all. With none, the earlier adapter is first."""
    judges = set.intersection(*(set(candidate.losses) for candidate in candidates.values()))
    loss = {kind: sum(each.losses[domain] for domain in judges) for kind, each in candidates.items()}
    return sorted(candidates, key=lambda kind: (loss[kind], kind == "merged"))


def _compare(roster: Roster, previous: Classifier, classifier: Classifier) -> Comparison:
    answers = roster.ask(Compare(previous=previous, classifier=classifier), Comparison, roster.earlier).values()
    return Comparison(
        patients=sum(answer.patients for answer in answers),
        better=sum(answer.better for answer in answers),
        worse=sum(answer.worse for answer in answers),
        taken_for_new=sum(answer.taken_for_new for answer in answers),
    )


def _verdict(kind: Kind, comparison: Comparison | None) -> Verdict:
    if comparison is None or not comparison.patients:
        reason = f"{_DESCRIPTIONS[kind]} was chosen; no earlier site had held-out patients to judge it by."
        return Verdict(accepted=True, candidate=kind, reason=reason)
    chance = sign_test(comparison.worse, comparison.better)
    accepted = chance >= SIGNIFICANCE
    reason = (
        f"{_DESCRIPTIONS[kind]} does {'no clear' if accepted else 'clear'} harm at earlier sites: of their "
        f"{comparison.patients} held-out patients, {comparison.better} fare better and {comparison.worse} worse "
        f"among the classes known before (p = {chance:.2g}), and {comparison.taken_for_new} are taken for a new class."
    )
    return Verdict(accepted=accepted, candidate=kind, reason=reason, comparison=comparison)
