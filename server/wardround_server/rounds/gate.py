"""Picks a round's better candidate, and holds it back if earlier sites get clearly worse."""

import torch

from wardround.learning.metrics import sign_test
from wardround.learning.separation import Separation
from wardround.protocol.replies import Comparison
from wardround.protocol.results import CandidateKind, Verdict
from wardround.protocol.tasks import Classifier, Compare
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.start import Published
from wardround_server.rounds.statistics import Candidate, Contributions

# Strict, because every round is a test, and a false alarm costs the study a whole hospital.
SIGNIFICANCE = 0.01
_DESCRIPTIONS = {
    "merged": "The new merge",
    "statistics": "The earlier adapter with the new statistics",
    "heads": "The new network with its own heads",
    "prototypes": "The new network with prototypes",
}


def screen(roster: Roster, candidate: Candidate, kind: CandidateKind) -> Verdict | None:
    """Holds back an arrival whose labels look random. This needs no held-out patients."""
    separations = {
        domain: Separation.of(torch.tensor(each.means.counts), torch.tensor(each.means.means), roster.parts)
        for domain, each in candidate.contributions.items()
        if domain not in roster.private and each.means.means.size
    }
    for domain in filter(roster.answers, roster.arrivals):
        own, others = separations[domain], [each for other, each in separations.items() if other != domain]
        if own.looks_random(others):
            reason = (
                f"The labels of {domain.id} look random: its classes lie hardly further apart than chance would put "
                f"them (F = {own.f:.1f}, where chance gives 1 and the other domains suggest "
                f"{own.expected_f(others):.0f}). Its label sheet may have been sorted apart from its file names."
            )
            return Verdict(accepted=False, candidate=kind, reason=reason)
    return None


def judge(roster: Roster, published: Published | None, candidates: dict[CandidateKind, Candidate]) -> Verdict:
    """The best candidate that does no clear harm or, when all do, the best one, not accepted."""
    drdn, verdicts = roster.study.settings.drdn, []
    for kind in best_first(candidates):
        comparison = _compare(roster, published.classifier, candidates[kind].classifier) if published else None
        verdicts.append(_verdict(kind, comparison, drdn.max_forgetting if drdn else 0))
        if verdicts[-1].accepted:
            return verdicts[-1]
    return verdicts[0]


def hears_most(roster: Roster, contributions: Contributions) -> bool:
    """Absent and private domains cannot follow new weights, nor say that these harm them.

    So they must be a minority of every class.
    """
    totals = {False: torch.zeros(len(roster.study.labels)), True: torch.zeros(len(roster.study.labels))}
    for domain, each in contributions.items():
        totals[not roster.answers(domain)][: len(each.means.counts)] += torch.tensor(each.means.counts)
    return bool((totals[True] <= totals[False]).all())


def best_first(candidates: dict[CandidateKind, Candidate]) -> list[CandidateKind]:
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


def _verdict(kind: CandidateKind, comparison: Comparison | None, max_forgetting: float) -> Verdict:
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
    if not accepted and comparison.worse - comparison.better <= max_forgetting * comparison.patients:
        accepted, reason = True, f"{reason} The study allows that much (max_forgetting = {max_forgetting:g})."
    return Verdict(accepted=accepted, candidate=kind, reason=reason, comparison=comparison)
