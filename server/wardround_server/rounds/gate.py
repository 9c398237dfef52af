"""Picks a round's better candidate, and holds it back if earlier sites get clearly worse."""

from typing import Literal

from wardround.learning.metrics import sign_test
from wardround.protocol.replies import Comparison
from wardround.protocol.results import Verdict
from wardround.protocol.tasks import Classifier, Compare
from wardround_server.rounds.refresh import Candidate
from wardround_server.rounds.roster import Roster

Kind = Literal["merged", "statistics"]

# Strict, because every round is a test, and a false alarm costs the study a whole hospital.
SIGNIFICANCE = 0.01
_DESCRIPTIONS = {"merged": "The new merge", "statistics": "The earlier adapter with the new statistics"}


def judge(roster: Roster, previous: Classifier | None, candidates: dict[Kind, Candidate]) -> Verdict:
    """The best candidate that does no clear harm or, when all do, the best one, not accepted."""
    verdicts = []
    for kind in _best_first(candidates):
        comparison = _compare(roster, previous, candidates[kind].classifier) if previous else None
        verdicts.append(_verdict(kind, comparison))
        if verdicts[-1].accepted:
            return verdicts[-1]
    return verdicts[0]


def _best_first(candidates: dict[Kind, Candidate]) -> list[Kind]:
    """By held-out cross-entropy at the domains that scored them all. With none, the merge comes first."""
    judges = set.intersection(*(set(candidate.losses) for candidate in candidates.values()))
    loss = {kind: sum(each.losses[domain] for domain in judges) for kind, each in candidates.items()}
    return sorted(candidates, key=lambda kind: (loss[kind], kind != "merged"))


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
