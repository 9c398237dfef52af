"""Draws up the terms for a domain, with all that the site should know before it approves them."""

import getpass
import os
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import ValidationError

from wardround.errors import InputError
from wardround.imaging.prepare import preprocessing_key
from wardround.protocol.tasks import StudyState
from wardround_client.consent.account import account_name
from wardround_client.consent.policy import FEW_PATIENTS, Policy
from wardround_client.consent.subtraction import Member, Release, fewest_exposed
from wardround_client.consent.terms import Approval, Terms
from wardround_client.dataset.domain import Domain
from wardround_client.history import image_marks, patient_marks
from wardround_client.state import Offered, SiteState
from wardround_client.work.holdout import patients_by_class, split_cases


@dataclass(frozen=True)
class Accepted:
    """The risks that someone has accepted by name. `epsilon` is the total that they allow."""

    subtraction: bool = False
    exposure: bool = False
    epsilon: float = 0
    whole_network: bool = False


@dataclass(frozen=True)
class Proposal:
    """`patients` counts those who train, or validate, by label name.

    `overlapping` releases share cases with this one. `others` are the other releases of any of its patients that have
    left, or still may. It `is_new` unless it only repeats one of those. The `exact` releases of its patients have no
    noise. It `is_forgotten` if the site has lost a release, which may have been of these patients.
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
    exact: list[Release]
    is_new: bool
    is_forgotten: bool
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
        """The other releases with noise that this one would add to, past a limit. Epsilons are summed instead."""
        if not (self.terms.is_protected and self.is_new):
            return []
        return [each for each in self.others if each.account and not (each.epsilon and self.release.epsilon)]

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

    @property
    def risks(self) -> list[str]:
        """Those that someone has to accept by name."""
        holds = {
            "a whole network": self.terms.sends_network,
            "subtraction": self.is_held,
            "exposure past the limit": self.exposed_again or self.is_forgotten,
            f"a total epsilon of {self.total_epsilon:g}": self.draws_again,
        }
        return [risk for risk, applies in holds.items() if applies]


def propose(site: SiteState, offered: Offered, study: StudyState, domain: Domain, policy: Policy) -> Proposal:
    """Changes nothing. `domain` was read under `policy`."""
    splits = split_cases(domain.cases, domain.patients_per_class)
    if policy.epsilon:
        splits = {"train": splits["train"] + splits["val"]}
    figures = domain.offer(offered.name)
    terms = Terms(
        study=study,
        policy=policy,
        cases_sha256=domain.digest,
        digest=_digest(site, offered, domain, policy),
        classes=figures.classes,
        left_out=figures.left_out,
    )
    used = splits.get("test", []) if policy.validates else splits["train"]
    _require_policy(offered, terms, len({domain.cases[index].patient for index in used}))
    patients = patients_by_class(domain.cases, used, [label.name for label in study.labels])
    has_ids = all(problem.kind != "no_patient" for problem in domain.problems)
    return _with_history(site, offered, terms, _release(site, offered, terms, domain, splits), patients, has_ids)


def as_it_stands(site: SiteState, proposal: Proposal) -> Proposal:
    """The same terms, after whatever a round or another command has done since they were proposed."""
    was = proposal.offered
    offered = site.offered(was.study, was.name)
    if not offered or offered.folder != was.folder:
        cause = f"{was.name} was withdrawn or replaced while its terms were being read."
        raise InputError("domain_not_offered", cause, "`wardround site status` lists what is offered.")
    return _with_history(site, offered, proposal.terms, proposal.release, proposal.patients, proposal.has_patient_ids)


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
        raise InputError(
            "held_for_exposure",
            cause,
            f"Add only the new patients: `site add DIR --to DOMAIN`. Or: {repeat} --accept-exposure.",
        )
    if proposal.is_forgotten and not accepted.exposure:
        cause = f"{name} is held, because the site has lost the record of what was sent before."
        raise InputError("held_for_exposure", cause, f"Restore its state folder. Or: {repeat} --accept-exposure.")
    if proposal.draws_again and not accepted.epsilon >= total:
        cause = f"{name} is held, because it would raise its patients' epsilon to {total:g}."
        raise InputError("held_for_epsilon", cause, f"{repeat} --accept-epsilon {total}.")


def approve(site: SiteState, proposal: Proposal, accepted: Accepted, by: str | None = None) -> None:
    """From here on the guard admits the domain's tasks. `by` is who approves, or else the login name."""
    with site.changing_offers():
        proposal = as_it_stands(site, proposal)
        require_accepted(proposal, accepted)
        offered, approval = proposal.offered, _approval(_login() if by is None else by, proposal.risks)
        with site.ledger(writing=True) as ledger:
            ledger.add_release(proposal.release, (each.digest for each in proposal.overlapping))
            ledger.keep_splits(proposal.release.splits)
            ledger.reopen(offered.study, offered.name)
        site.keep_approval(offered, proposal.terms.model_copy(update={"approval": approval}))


def _approval(by: str, risks: list[str]) -> Approval:
    try:
        return Approval(by=by, at=datetime.now(UTC), accepted=risks)
    except ValidationError:
        cause = "The name of who approves must be one line of 1 to 200 characters."
        raise InputError("name_invalid", cause, "Nothing was approved. Give such a name with --by.") from None


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container may run under a number that has no name.
        return f"user {os.getuid()}"


def _with_history(
    site: SiteState, offered: Offered, terms: Terms, release: Release, patients: dict[str, int], has_patient_ids: bool
) -> Proposal:
    in_force = {each.terms.digest for each in site.offers() if each.terms and each != offered}
    with site.ledger() as ledger:
        recorded = list(ledger.releases())
        related = [each for each in recorded if each.shares_patients_with(release)]
        # This domain's present approval ends with the new one, so it counts only if it has sent something, or stays.
        if offered.terms and any(each.digest == offered.terms.digest and _repeats(release, each) for each in related):
            in_force.add(offered.terms.digest)
        sent = [each for each in related if each.digest in in_force or ledger.answered([each.digest])]
        overlapping = [each for each in related if each.shares_cases_with(release)]
        spent = ledger.spent([each.digest for each in overlapping])
        finished = ledger.finished_round(offered.study, offered.name)
        exact = [each for each in sent if not each.account or ledger.sent_exact_means(each.study, each.name)]
    others = [each for each in sent if not _repeats(release, each)]
    _require_apart(site, release, terms, others)
    is_new = len(others) == len(sent)
    # Differential privacy hides a difference as well as it hides a patient.
    may_subtract = is_new and not release.epsilon
    return Proposal(
        offered=offered,
        terms=terms,
        release=release,
        patients=patients,
        overlapping=overlapping,
        spent=spent,
        exposed=fewest_exposed(release, [each for each in others if not each.epsilon]) if may_subtract else None,
        finished_round=finished,
        others=others,
        exact=exact,
        is_new=is_new,
        is_forgotten=is_new and site.has_forgotten({each.digest for each in recorded}),
        has_patient_ids=has_patient_ids,
    )


def _digest(site: SiteState, offered: Offered, domain: Domain, policy: Policy) -> str:
    """Format 1 told the level by the least class size, and an approval of that time keeps its digest."""
    implied = "strict" if policy.patients_per_class == FEW_PATIENTS else "standard"
    level = [] if policy.level == implied else [policy.level]
    return site.keyed([offered.study, domain.digest, policy.patients_per_class, policy.epsilon, *level])[0]


def _require_policy(offered: Offered, terms: Terms, patients: int) -> None:
    policy = terms.policy
    if policy.epsilon and policy.validates:
        cause = "Under differential privacy a domain sends no results, so it cannot validate."
        raise InputError("policy_refused", cause, "Approve it with --epsilon off, or offer it with --teach.")
    if policy.epsilon and terms.sends_network:
        cause = f"The study {offered.study} uses DRDN, and no differential privacy covers the network that it sends."
        remedy = "Ask the coordinator for a study with the default method, or do without it: --epsilon off."
        raise InputError("policy_refused", cause, remedy)
    if patients < policy.patients_per_domain:
        kind = "usable" if policy.validates else "training"
        cause = f"{offered.folder} has {patients} {kind} patients, and a domain needs {policy.patients_per_domain}."
        raise InputError("policy_refused", cause, "Add patients, or join it with another folder.")


def _require_apart(site: SiteState, release: Release, terms: Terms, others: list[Release]) -> None:
    """A study's external validation must not rest on patients who taught it, whichever was offered first."""
    validating = {each.terms.digest for each in site.offers() if each.terms and each.terms.policy.validates}
    for other in (each for each in others if each.study == release.study):
        if terms.policy.validates and other.teaching().shares_patients_with(release):
            cause = f"Some of these patients have taught the study, or are approved to, in {other.name}."
            raise InputError("policy_refused", cause, "Offer only other patients to validate.")
        is_replaced = other.name == release.name
        if other.digest in validating and not is_replaced and release.teaching().shares_patients_with(other):
            cause = f"Some of these patients validate the study, in {other.name}, and so cannot teach it."
            raise InputError("policy_refused", cause, f"Leave them out, or withdraw {other.name} first.")


def _release(site: SiteState, offered: Offered, terms: Terms, domain: Domain, splits: dict[str, list[int]]) -> Release:
    images = image_marks(site, domain.cases)
    patients = patient_marks(site, (case.patient for case in domain.cases))
    members = []
    for split, indices in splits.items():
        for index in indices:
            group = f"class {domain.cases[index].label}" if split == "train" else split
            members.append(Member(group, images[index], patients[index]))
    settings = terms.study.settings
    preprocessing = f"{preprocessing_key(settings)} {len(settings.inputs)}"
    account = account_name(terms.study, domain, terms.policy) if terms.is_protected else None
    sides = dict(zip(patient_marks(site, domain.patients_splits), domain.patients_splits.values(), strict=True))
    return Release(
        terms.digest, offered.study, offered.name, preprocessing, members, terms.policy.epsilon, account, sides
    )


def _repeats(release: Release, earlier: Release) -> bool:
    """The same cases under another backbone, or other label ids, have the same digest and another account."""
    if release.account:
        return earlier.account in (release.account, release.digest)
    return earlier.digest == release.digest
