"""Adds a folder, such as one of corrected cases, to a domain that is approved.

The domain's release stands, since a second one would take its patients past the policy's limit. The addition is a
release of its own, of patients who are in no other. So each patient is exposed once, and there is nothing to subtract.
"""

from itertools import count
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.tasks import StudyState
from wardround_client import coordinator
from wardround_client.dataset.domain import Domain, OnProgress, open_domain
from wardround_client.history import history_of, image_marks, only_new_patients
from wardround_client.state import Addition, Offered, SiteState

_LONGEST_STEM = 50


def add_to(
    site: SiteState,
    study: StudyState,
    name: str,
    folder: Path,
    on_progress: OnProgress | None = None,
    report: coordinator.Report = coordinator.log.info,
) -> tuple[Offered, Domain]:
    """Offers the new patients in `folder`, under the policy of the domain `name`. They wait for their own approval."""
    settings, folder = study.settings, folder.resolve()
    parent = _parent(site, settings.name, name, folder)
    policy = site.policy_for(parent)
    domain = open_domain(
        folder, settings, study.labels, site.cache, on_progress, policy.exact_minimum, only_new_patients(site)
    )
    _require_enough(domain, folder, policy.patients_per_domain)
    if not all(case.patient_id for case in domain.cases):
        _require_no_ids(site, study, parent, folder)
    addition = Addition(to=parent.name, images=sorted(image_marks(site, domain.cases)))
    own_name = _free_name(site, parent, folder)
    return coordinator.offer(site, settings.name, own_name, folder, domain, report, addition), domain


def _parent(site: SiteState, study: str, name: str, folder: Path) -> Offered:
    offers = {each.name: each for each in site.offers() if each.study == study}
    parent = offers.get(name.strip())
    if parent and parent.addition:
        parent = offers.get(parent.addition.to)
    if not parent or not parent.terms:
        cause = f"This site has no approved domain {name} in {study}."
        remedy = "`wardround site status` lists them. Until a domain is approved, put the cases into its own folder."
        raise InputError("domain_not_offered", cause, remedy)
    if parent.terms.policy.validates:
        cause = f"{parent.name} only validates, and an addition teaches."
        raise InputError("policy_refused", cause, "Offer the folder as a domain of its own, with --validate-only.")
    if folder == parent.folder:
        cause = f"{folder} is the folder of {parent.name} itself, whose approved cases must stay as they are."
        raise InputError("folder_unusable", cause, "Put the further cases into a folder of their own, and add that.")
    return parent


def _require_enough(domain: Domain, folder: Path, needed: int) -> None:
    patients = len({case.patient for case in domain.cases if case.split != "test"})
    if patients < needed:
        reasons = [each.cause for each in domain.problems if each.kind in ("not_new", "class_too_small")]
        cause = " ".join([f"{folder} has {patients} new patients who can teach, and needs {needed}.", *reasons[:4]])
        raise InputError("too_few_new_patients", cause, "Nothing was offered. Collect more there, and repeat this.")


def _require_no_ids(site: SiteState, study: StudyState, parent: Offered, folder: Path) -> None:
    """A domain that has no ids protects each image alone, and its addition may do the same."""
    minimum, history = site.policy_for(parent).exact_minimum, history_of(site, parent)
    domain = open_domain(parent.folder, study.settings, study.labels, site.cache, None, minimum, history)
    if any(case.patient_id for case in domain.cases):
        cause = f"Some cases in {folder} have no patient id, so they may be of patients who are in {parent.name}."
        raise InputError("no_patient", cause, f"Give the sheet a patient column, with the ids that {parent.name} uses.")


def _free_name(site: SiteState, parent: Offered, folder: Path) -> str:
    """An addition from the same folder that was never approved gives way."""
    taken = {
        each.name
        for each in site.offers()
        if each.study == parent.study and (each.terms or each.folder != folder or not each.addition)
    }
    names = (f"{parent.name[:_LONGEST_STEM]}-{number}" for number in count(2))
    return next(name for name in names if name not in taken)
