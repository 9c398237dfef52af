"""Decides whether a candidate may be published. It is held back if it does harm, or if nobody can tell.

The statistics are looked at first, which costs the sites nothing. Then the earlier sites judge it on their patients.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from wardround.learning.agreement import Agreement, Separation, expected_accuracy
from wardround.learning.estimate import Estimate
from wardround.learning.judging import SIGNIFICANCE, sign_test
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Comparison
from wardround.protocol.tasks import Compare
from wardround_server.rounds.candidates import Candidate, cases_by_label, estimate_of
from wardround_server.rounds.contributions import Contributions
from wardround_server.rounds.roster import Roster

MIN_JUDGES = 10
MAX_EXPECTED_LOSS = 0.1
# Fewer judges than this can miss even a gross loss.
_ENOUGH_JUDGES = 50
_GROSS_LOSS = 0.25
# An arrival with less of every class than this cannot move the model far.
_WEIGHTY_SHARE = 0.25


@dataclass(frozen=True)
class Finding:
    accepted: bool
    reason: str
    comparison: Comparison | None = None


def screen(roster: Roster, contributions: Contributions) -> Finding | None:
    """Holds back an arrival whose labels look random, or swapped."""
    for domain in roster.arrivals:
        others = {other: each for other, each in contributions.items() if other != domain}
        reason = _looks_random(domain, contributions) or _looks_swapped(roster, domain, contributions, others)
        if reason:
            return Finding(False, reason)
    return None


def judge(roster: Roster, published: Candidate, candidate: Candidate, max_forgetting: float = 0) -> Finding:
    """Compares `candidate` with the `published` version, on the patients of the domains that taught both."""
    returning = [each for each in _returning(roster, published) if candidate.contributions[each].summary.held_out]
    answers = compare(roster, published, candidate, candidate.judges([*roster.earlier, *returning]))
    total = added_up(answers.values())
    if not total.patients:
        return Finding(True, "No earlier site could judge it on its patients.")
    harmed = [domain.id for domain, each in answers.items() if each.harmed]
    chance = sign_test(total.worse, total.better)
    counts = (
        f"Of {total.patients} patients who did not teach it, {total.better} are known to fare better and {total.worse} "
        f"worse among the earlier classes (p = {chance:.2g}), and {total.taken_for_new} to be taken for a new class."
    )
    if chance >= SIGNIFICANCE and not harmed:
        return Finding(True, f"It does no clear harm at earlier sites. {counts}", total)
    harm = f"It does clear harm at earlier sites{f' ({_listed(harmed)})' if harmed else ''}. {counts}"
    if max_forgetting and total.worse - total.better <= max_forgetting * total.patients:
        return Finding(True, f"{harm} The study allows that much (max_forgetting = {max_forgetting:g}).", total)
    return Finding(False, harm, total)


def stand_in(roster: Roster, published: Candidate, candidate: Candidate, judged: Finding) -> Finding:
    """Speaks for the domains that could not judge, or have too few judges, and for a replaced release."""
    heard = set(candidate.judges(roster.earlier)) - set(roster.absent)
    in_round = {domain.id for domain in roster.everyone}
    staying = [domain for domain in published.contributions if domain.id in in_round]
    unheard = [domain for domain in staying if domain not in heard]
    judges = judged.comparison.patients if judged.comparison else 0
    weakly_heard = [domain for domain in staying if domain in heard and judges < _ENOUGH_JUDGES]
    harm = _expected_harm(published, candidate, unheard, MAX_EXPECTED_LOSS)
    harm = harm or _expected_harm(published, candidate, weakly_heard, _GROSS_LOSS)
    if harm:
        return Finding(False, harm, judged.comparison)
    if not unheard:
        return judged
    names = _listed([domain.id for domain in unheard])
    if judges < MIN_JUDGES:
        for domain in roster.arrivals:
            if is_in_doubt(domain, published, candidate):
                reason = (
                    f"Nobody can tell whether {domain.id} would do harm. {names} could not judge it, and the "
                    "statistics are too uncertain to show that its labels mean the same. Start the round again when "
                    "offline sites are back. A site with an epsilon never judges: then check the labels with the "
                    "hospital, and publish this version by hand."
                )
                return Finding(False, reason, judged.comparison)
    return Finding(True, f"{judged.reason} The statistics that {names} sent earlier show no harm.", judged.comparison)


def compare(
    roster: Roster, previous: Candidate, candidate: Candidate, judges: Iterable[DomainRef]
) -> dict[DomainRef, Comparison]:
    def request_for(domain: DomainRef) -> Compare:
        return Compare(previous=previous.classifier_for(domain), classifier=candidate.classifier_for(domain))

    return roster.ask(request_for, Comparison, judges)


def added_up(comparisons: Iterable[Comparison]) -> Comparison:
    each = list(comparisons)
    counts = ("patients", "better", "worse", "taken_for_new", "gain", "squared_gain")
    sums = {name: sum(getattr(one, name) for one in each) for name in counts}
    return Comparison(**sums, harmed=any(one.harmed for one in each))


def is_better(total: Comparison) -> bool:
    """Whether the patients' cross-entropy falls, and no domain is harmed.

    A few hundred judges can seldom prove a gain, so asking for proof would waste most of the trainings that help.
    """
    return total.gain > 0 and not total.harmed and sign_test(total.worse, total.better) >= SIGNIFICANCE


def is_beyond_chance(total: Comparison) -> bool:
    """Whether that fall is over twice its standard error."""
    return total.gain > 2 * math.sqrt(max(total.squared_gain - total.gain**2 / total.patients, 0))


def hears_most(roster: Roster, contributions: Contributions) -> bool:
    """Whether the domains that can renew their statistics under new weights hold most of every class."""
    renewing = [each for each in contributions.values() if each.summary.is_exact and each.domain not in roster.absent]
    return bool((2 * cases_by_label(renewing) >= cases_by_label(contributions.values())).all())


def _looks_random(domain: DomainRef, contributions: Contributions) -> str | None:
    own = Separation.of(contributions[domain].summary)
    others = [Separation.of(each.summary) for other, each in contributions.items() if other != domain]
    if not own.looks_random(others):
        return None
    return (
        f"The labels of {domain.id} look random: its classes lie hardly further apart than chance would put them "
        f"(F = {own.f:.1f}, where chance gives 1 and the other domains suggest {own.expected_f(others):.0f}). "
        "Its label sheet may have been sorted apart from its file names."
    )


def _looks_swapped(roster: Roster, domain: DomainRef, everyone: Contributions, others: Contributions) -> str | None:
    pair = Agreement.of(everyone[domain].statistics, estimate_of(others)).reversed_pair() if others else None
    if pair is None:
        return None
    first, second = (roster.study.labels[label].name for label in pair)
    return (
        f'The labels of {domain.id} look mixed up: its "{first}" and "{second}" differ the opposite way to those of '
        "the other domains. Its label sheet may give them each other's names or codes."
    )


def is_in_doubt(domain: DomainRef, published: Candidate, candidate: Candidate) -> bool:
    """Whether `domain` weighs much in classes that `published` has, and is not shown to mean the same by them."""
    arrival = candidate.contributions[domain]
    summary = arrival.summary
    agreement = Agreement.of(arrival.statistics, estimate_of(published.contributions))
    shared = agreement.pairs.unique().numpy()
    earlier = cases_by_label(published.contributions.values())[shared]
    is_weighty = np.any(summary.cases[shared] >= _WEIGHTY_SHARE * (summary.cases[shared] + earlier))
    return bool(is_weighty) and not agreement.is_confirmed()


def _expected_harm(published: Candidate, candidate: Candidate, domains: Sequence[DomainRef], most: float) -> str | None:
    if not domains:
        return None
    before, after = _expected_accuracies(published, candidate, domains)
    if before - after <= most:
        return None
    return (
        f"It would do harm at {_listed([domain.id for domain in domains])}: going by the statistics sent earlier, the "
        f"share of those patients who get the right label would fall from {before:.0%} to {after:.0%}."
    )


def _expected_accuracies(published: Candidate, candidate: Candidate, domains: Sequence[DomainRef]) -> list[float]:
    """Of these `domains`' patients as they were sent, under each of the two."""
    then = [published.contributions[domain].statistics for domain in domains]
    rest = [each.statistics for each in candidate.contributions.values()]
    rest = [each for each in rest if not any(np.array_equal(each.summary.means, old.summary.means) for old in then)]
    estimate, places = Estimate([*then, *rest]), range(len(then))
    return [expected_accuracy(estimate, places, each.head, published.head.label_ids) for each in (published, candidate)]


def _returning(roster: Roster, published: Candidate) -> list[DomainRef]:
    """The arrivals that replace a release of the same name."""
    held = {domain.id for domain in published.contributions}
    return [domain for domain in roster.arrivals if domain.id in held]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)
