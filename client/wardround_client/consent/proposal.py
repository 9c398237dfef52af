"""Draws up the terms for a domain, with all that the site should know before it approves them."""

import hmac
import json
from collections import defaultdict
from dataclasses import dataclass

from wardround.errors import InputError
from wardround.imaging.prepare import preprocessing_key
from wardround.protocol.tasks import StudyState
from wardround_client.consent.account import account_name
from wardround_client.consent.policy import FEW_PATIENTS, Policy
from wardround_client.consent.subtraction import Member, Release, fewest_exposed
from wardround_client.consent.terms import Terms
from wardround_client.dataset.domain import Domain
from wardround_client.state import Offered, SiteState
from wardround_client.work.holdout import split_cases


@dataclass(frozen=True)
class Accepted:
    """The risks that someone has accepted by name. `epsilon` is the total that they allow."""

    subtraction: bool = False
    exposure: bool = False
    epsilon: float = 0
    whole_network: bool = False


@dataclass(frozen=True)
class Proposal:
    """`patients` counts those who train, by label name. `overlapping` releases share cases with this one.

    `others` are the other releases of any of its patients that have left, or still may. It `is_new`
    unless it only repeats one of those.
    """

    offered: Offered
    terms: Terms
    release: Release
    patients: dict[str, int]
    overlapping: list[Release]
    spent: int
    exposed: int | None
    finished_round: int | None
    others: list[Release]
    is_new: bool
    has_patient_ids: bool

    @property
    def total_epsilon(self) -> float:
        """An upper bound, over all private releases of these patients."""
        return round(sum(each.epsilon or 0 for each in (self.release, *self.others)), 6)

    @property
    def draws_again(self) -> bool:
        return bool(self.release.epsilon) and any(each.epsilon for each in self.others)

    @property
    def exposed_again(self) -> list[Release]:
        """The earlier releases with measured noise whose exposure this one would add to, past the policy's limit."""
        is_measured = self.terms.is_protected and not self.release.epsilon
        return [each for each in self.others if each.account] if is_measured and self.is_new else []

    @property
    def is_held(self) -> bool:
        """Whether subtracting an earlier release from this one would expose a few patients."""
        return self.exposed is not None and self.exposed <= FEW_PATIENTS

    @property
    def is_in_force(self) -> bool:
        """Whether the site's last approval already allows all this."""
        approved, terms = self.offered.terms, self.terms
        if not approved or (self.finished_round is not None and not approved.policy.refreshes):
            return False
        is_recorded = any(each.digest == terms.digest for each in self.overlapping)
        is_same = (approved.digest, approved.policy) == (terms.digest, terms.policy)
        return is_recorded and is_same and not approved.difference(terms.study)


def propose(site: SiteState, offered: Offered, study: StudyState, domain: Domain, policy: Policy) -> Proposal:
    """Changes nothing. `domain` was read under `policy`."""
    key, splits = site.digest_key(), split_cases(domain.cases, domain.patients_per_class)
    if policy.epsilon:
        splits = {"train": splits["train"] + splits["val"]}
    figures = domain.offer(offered.name)
    level = [] if policy.level == "standard" else [policy.level]
    terms = Terms(
        study=study,
        policy=policy,
        cases_sha256=domain.digest,
        digest=_keyed(key, [offered.study, domain.digest, policy.patients_per_class, policy.epsilon, *level]),
        classes=figures.classes,
        left_out=figures.left_out,
    )
    patients: dict[int, set[str]] = defaultdict(set)
    for case in (domain.cases[index] for index in splits["train"]):
        patients[case.label].add(case.patient)
    _require_policy(offered, terms, len(set().union(*patients.values())))
    release = _release(key, offered, terms, domain, splits)
    # This domain's present approval ends with the new one, so it counts only if it has sent something, or stays.
    in_force = {
        each.terms.digest
        for each in site.offers()
        if each.terms and (each != offered or each.terms.digest == terms.digest)
    }
    with site.ledger() as ledger:
        related = [each for each in ledger.releases() if each.shares_patients_with(release)]
        sent = [each for each in related if each.digest in in_force or ledger.spent([each.digest])]
        overlapping = [each for each in related if each.shares_cases_with(release)]
        spent = ledger.spent([each.digest for each in overlapping])
        finished = ledger.finished_round(offered.study, offered.name)
    counts = {label.name: len(patients[label.id]) for label in study.labels if label.id in patients}
    others = [each for each in sent if not _repeats(release, each)]
    is_new = len(others) == len(sent)
    # Differential privacy hides a difference as well as it hides a patient.
    exposed = (
        None if policy.epsilon or not is_new else fewest_exposed(release, [each for each in others if not each.epsilon])
    )
    has_ids = all(problem.kind != "no_patient" for problem in domain.problems)
    return Proposal(offered, terms, release, counts, overlapping, spent, exposed, finished, others, is_new, has_ids)


def require_accepted(proposal: Proposal, accepted: Accepted) -> None:
    """A plain yes covers none of these risks, since a script would give it without reading."""
    name, total = proposal.offered.name, proposal.total_epsilon
    repeat = f"To accept that, repeat this with --study {proposal.offered.study} --name {name}"
    if proposal.terms.sends_network and not accepted.whole_network:
        cause = f"{name} is held, because this study would send a whole network that was trained on its images."
        raise InputError("held_for_whole_network", cause, f"{repeat} --accept-whole-network.")
    if proposal.is_held and not accepted.subtraction:
        cause = f"{name} is held, because subtraction would expose {proposal.exposed} patient(s)."
        raise InputError("held_for_subtraction", cause, f"{repeat} --accept-subtraction.")
    if proposal.exposed_again and not (accepted.exposure or accepted.subtraction):
        cause = f"{name} is held, because some of its patients are in an earlier release, and two would pass the limit."
        raise InputError("held_for_exposure", cause, f"Offer only the new patients. Or: {repeat} --accept-exposure.")
    if proposal.draws_again and not accepted.epsilon >= total:
        cause = f"{name} is held, because it would raise its patients' epsilon to {total:g}."
        raise InputError("held_for_epsilon", cause, f"{repeat} --accept-epsilon {total}.")


def approve(site: SiteState, proposal: Proposal, accepted: Accepted) -> None:
    """From here on the guard admits the domain's tasks."""
    require_accepted(proposal, accepted)
    offered, terms = proposal.offered, proposal.terms
    with site.ledger(writing=True) as ledger:
        ledger.add_release(proposal.release, (each.digest for each in proposal.overlapping))
        ledger.reopen(offered.study, offered.name)
    site.keep_policy(terms.policy)
    site.record(offered.model_copy(update={"policy": terms.policy, "terms": terms}))


def _require_policy(offered: Offered, terms: Terms, patients: int) -> None:
    policy = terms.policy
    if policy.epsilon and terms.sends_network:
        cause = f"The study {offered.study} uses DRDN, and no differential privacy covers the network that it sends."
        remedy = "Ask the coordinator for a study with the default method, or do without it: --epsilon off."
        raise InputError("policy_refused", cause, remedy)
    if patients < policy.patients_per_domain:
        cause = f"{offered.folder} has {patients} training patients, and a domain needs {policy.patients_per_domain}."
        raise InputError("policy_refused", cause, "Add patients, or join it with another folder.")


def _release(key: bytes, offered: Offered, terms: Terms, domain: Domain, splits: dict[str, list[int]]) -> Release:
    members = [
        Member(
            f"class {case.label}" if split == "train" else split,
            _keyed(key, case.content.hex())[:16],
            _keyed(key, case.patient)[:16],
        )
        for split, indices in splits.items()
        for case in (domain.cases[index] for index in indices)
    ]
    settings = terms.study.settings
    preprocessing = f"{preprocessing_key(settings)} {len(settings.inputs)}"
    account = account_name(terms.study, domain, terms.policy) if terms.is_protected else None
    return Release(terms.digest, offered.study, offered.name, preprocessing, members, terms.policy.epsilon, account)


def _repeats(release: Release, earlier: Release) -> bool:
    return earlier.digest == release.digest or (release.account is not None and earlier.account == release.account)


def _keyed(key: bytes, value: object) -> str:
    return hmac.new(key, json.dumps(value).encode(), "sha256").hexdigest()
