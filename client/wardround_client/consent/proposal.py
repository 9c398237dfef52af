"""Draws up the terms for a domain, with all that the site should know before it approves them."""

import hmac
import json
from collections import defaultdict
from dataclasses import dataclass

from wardround.errors import InputError
from wardround.imaging.prepare import preprocessing_key
from wardround.protocol.tasks import StudyState
from wardround_client.consent.policy import COLUMNS_PER_LABEL, FEW_PATIENTS, Policy
from wardround_client.consent.subtraction import Member, Release, fewest_exposed
from wardround_client.consent.terms import Terms
from wardround_client.dataset.domain import Domain
from wardround_client.state import Offered, SiteState
from wardround_client.work.holdout import split_cases


@dataclass(frozen=True)
class Proposal:
    """`patients` counts those who train, by label name. `kin` are the releases that share cases with this one.

    `others` are the other releases of any of its patients that have left, or still may.
    """

    offered: Offered
    terms: Terms
    release: Release
    patients: dict[str, int]
    kin: list[Release]
    spent: int
    exposed: int | None
    finished_round: int | None
    others: list[Release]
    has_patient_ids: bool

    @property
    def total_epsilon(self) -> float:
        """An upper bound, over all private releases of these patients."""
        return round(sum(each.epsilon or 0 for each in (self.release, *self.others)), 6)

    @property
    def draws_again(self) -> bool:
        return bool(self.release.epsilon) and any(each.epsilon for each in self.others)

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
        is_recorded = any(each.digest == terms.digest for each in self.kin)
        is_same = (approved.digest, approved.policy) == (terms.digest, terms.policy)
        return is_recorded and is_same and not approved.difference(terms.study)


def propose(site: SiteState, offered: Offered, study: StudyState, domain: Domain, policy: Policy) -> Proposal:
    """Changes nothing. `domain` was read under `policy`."""
    key, splits = site.digest_key(), split_cases(domain.cases, domain.patients_per_class)
    if policy.epsilon:
        splits = {"train": splits["train"] + splits["val"]}
    figures = domain.offer(offered.name)
    terms = Terms(
        study=study,
        policy=policy,
        cases_sha256=domain.digest,
        digest=_keyed(key, [offered.study, domain.digest, policy.patients_per_class, policy.epsilon]),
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
        kin = [each for each in related if each.shares_cases_with(release)]
        spent = ledger.spent([each.digest for each in kin])
        finished = ledger.finished_round(offered.study, offered.name)
    counts = {label.name: len(patients[label.id]) for label in study.labels if label.id in patients}
    # Noise hides a difference as well as it hides a patient.
    exposed = None if policy.epsilon else fewest_exposed(release, [each for each in sent if not each.epsilon])
    others = [each for each in sent if each.digest != release.digest]
    has_ids = all(problem.kind != "no_patient" for problem in domain.problems)
    return Proposal(offered, terms, release, counts, kin, spent, exposed, finished, others, has_ids)


def approve(site: SiteState, proposal: Proposal) -> None:
    """From here on the guard admits the domain's tasks."""
    offered, terms = proposal.offered, proposal.terms
    with site.ledger(writing=True) as ledger:
        ledger.add_release(proposal.release, (each.digest for each in proposal.kin))
        ledger.reopen(offered.study, offered.name)
    site.keep_policy(terms.policy)
    site.record(offered.model_copy(update={"policy": terms.policy, "terms": terms}))


def _require_policy(offered: Offered, terms: Terms, patients: int) -> None:
    policy, labels = terms.policy, len(terms.study.labels)
    if policy.epsilon and terms.sends_network:
        cause = f"The study {offered.study} uses DRDN, and no differential privacy covers the network that it sends."
        remedy = "Ask the coordinator for a study with the default method, or do without it: --epsilon off."
        raise InputError("policy_refused", cause, remedy)
    if patients < policy.patients_per_domain:
        cause = f"{offered.folder} has {patients} training patients, and a domain needs {policy.patients_per_domain}."
        raise InputError("policy_refused", cause, "Add patients, or join it with another folder.")
    if labels > terms.max_labels:
        width = COLUMNS_PER_LABEL * labels
        cause = (
            f"The study {offered.study} has {labels} labels, which need a basis {width} wide, and this site "
            f"allows {policy.basis_width}."
        )
        raise InputError("policy_refused", cause, f"To allow it, give --basis-width {width} or more.")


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
    return Release(terms.digest, offered.study, offered.name, preprocessing, members, terms.policy.epsilon)


def _keyed(key: bytes, value: object) -> str:
    return hmac.new(key, json.dumps(value).encode(), "sha256").hexdigest()
