"""What a site tells its coordinator: it enrols, offers domains and withdraws them. Each body is logged, then sent."""

import json
import logging
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import certifi

from wardround.errors import InputError, WardroundError
from wardround.protocol.base import as_name
from wardround.protocol.domains import Confirmation, DomainOffer, PastWithdrawal
from wardround.protocol.enrolment import Address, Enrolment, Invitation
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions
from wardround.rest.client import Client, body_of
from wardround.rest.connection import Connection, OnBytes, trusting
from wardround_client.consent import proposal as consent
from wardround_client.consent.sent_messages import departure
from wardround_client.consent.terms import Terms
from wardround_client.state import Addition, Membership, NodeKey, Offered, SiteState

if TYPE_CHECKING:
    from wardround_client.dataset.domain import Domain

# Takes each line of news for the user, as it happens.
Report = Callable[[str], None]

_OF_THE_CONNECTION = ("certificate_untrusted", "coordinator_unreachable", "not_a_coordinator")

log = logging.getLogger(__name__)


def join(site: SiteState, invitation: Invitation, report: Report = log.info) -> Membership:
    key = NodeKey()
    site.prepare_to_join(invitation)
    offers = site.offers()
    enrolment = Enrolment(secret=invitation.secret, public_key_pem=key.public_pem, versions=Versions())
    _log_sending(site, "enrolment", enrolment)
    with _calling(invitation, None) as client:
        enrolled = client.enrol(enrolment)
    membership = site.join(invitation, key, enrolled)
    report(f"Joined {membership.url} as {membership.site}.")
    if site.offers() != offers:
        report("The coordinator's address or certificate authorities are new, so run `wardround site approve` again.")
    return membership


def join_once(site: SiteState, invitation: Invitation, report: Report) -> None:
    """As `join`, for a container, which keeps its environment, and so its spent invitation, over every restart."""
    if site.has_joined() and site.membership().invitation_sha256 == invitation.sha256:
        return
    try:
        join(site, invitation, report)
    except WardroundError as error:
        if not site.has_joined():
            raise
        log.warning("The invitation was not used, so the site keeps its key. %s", error)


def fetch_study(site: SiteState, name: str) -> StudyState:
    with _client(site) as client:
        return client.study_to_approve(name.strip())


def download_published(site: SiteState, study: str, folder: Path) -> None:
    with _client(site) as client:
        client.download_for_site(study, folder)


def download_backbone(site: SiteState, study: StudyState, folder: Path, on_bytes: OnBytes) -> None:
    with _client(site) as client:
        client.download_backbone(study, folder, on_bytes)


def domain_name(site: SiteState, study: str, folder: Path, given: str | None) -> str:
    """The name that was `given`, or else the folder's, unless that would replace the offer of another folder."""
    name = as_name(folder if given is None else Path(given), "domain")
    if given is not None and given != name:
        cause = f'"{given}" cannot name a domain: use up to 56 letters, digits, dots, dashes and underscores.'
        raise InputError("name_invalid", cause, f"Try --name {name}.")
    earlier = site.find_folder(study, name)
    if given is None and earlier not in (None, folder.resolve()):
        raise InputError(
            "name_taken",
            f"The domain {name} is already offered to {study}, from {earlier}.",
            f"Give this folder another name with --name, or replace that one with --name {name}.",
        )
    return name


def offer(
    site: SiteState,
    study: str,
    name: str,
    folder: Path,
    domain: "Domain",
    report: Report = log.info,
    addition: Addition | None = None,
) -> Offered:
    """Offers the `domain` that was read from `folder`.

    An approval lasts while the cases are the same. Without one, only the name is sent.
    """
    # Told later, an earlier withdrawal would take this offer back.
    _tell_withdrawals(site, report)
    earlier = site.offered(study, name)
    terms = earlier.terms if earlier and earlier.terms and earlier.terms.cases_sha256 == domain.digest else None
    policy = site.policy_for(earlier).changed(validates=domain.validates)
    offered = Offered(
        study=study,
        name=name,
        folder=folder.resolve(),
        pixels=domain.cache.directory.name,
        policy=policy if (earlier and earlier.policy) or domain.validates else None,
        terms=terms,
        addition=addition or (earlier.addition if earlier else None),
    )
    with site.changing_offers():
        site.record(offered)
    if earlier and earlier.pixels != offered.pixels:
        site.delete_unused_copies()
    if not terms:
        site.delete_embeddings(study, name)
    send_offer(site, study, name, terms)
    return offered


def approve(site: SiteState, proposal: consent.Proposal, accepted: consent.Accepted, by: str | None = None) -> None:
    """Approves the terms at the site, and then tells the coordinator."""
    consent.approve(site, proposal, accepted, by)
    try:
        send_offer(site, proposal.offered.study, proposal.offered.name, proposal.terms)
    except WardroundError as error:
        remedy = f"{error.remedy} The approval stands: run `wardround site approve` again to tell the coordinator."
        raise WardroundError(error.code, error.cause, remedy) from None


def _with_limits(site: SiteState, terms: Terms, name: str) -> DomainOffer:
    with site.ledger() as ledger:
        spent = ledger.spent(ledger.overlapping(terms.digest))
    limits = {"answers_left": max(terms.policy.budget - spent, 0), "max_labels": terms.max_labels}
    return terms.offer(name).model_copy(update=limits)


def send_offer(site: SiteState, study: str, name: str, terms: Terms | None) -> None:
    domain = _with_limits(site, terms, name) if terms else DomainOffer(name=name)
    _log_sending(site, "offer", domain, study=study, domain=domain.name)
    with _client(site) as client:
        client.offer_domain(study, domain)


def withdraw(site: SiteState, offers: Sequence[Offered], report: Report = log.info) -> None:
    """Ends the `offers`, deletes the site's copies of their images, and tells the coordinator all it has not heard."""
    for each in offers:
        site.withdraw(each)
        report(f"Withdrawn here: nothing more is computed or sent for {each.name}.")
    _delete_copies(site, {each.folder for each in offers}, report)
    try:
        _tell_withdrawals(site, report)
    except WardroundError as error:
        ours = site.membership().site
        commands = [f"`wardround study withdraw {study} {ours}/{name}`" for study, name in site.untold_withdrawals()]
        raise WardroundError(
            error.code,
            f"The coordinator has NOT been told, so its model still holds what was sent. {error.cause}",
            "`wardround site run` keeps trying. Or repeat this command, or ask the coordinator to run "
            f"{' and '.join(commands)}.",
        ) from None


def trust_in(coordinator: Address) -> ssl.SSLContext:
    """TLS settings that accept the authorities which the invitation named, and none of this machine's."""
    public = certifi.contents() if coordinator.public_authorities else ""
    return trusting(pem=f"{coordinator.ca_pem}\n{public}".encode("ascii", "ignore").decode())


def _delete_copies(site: SiteState, folders: set[Path], report: Report) -> None:
    left = site.delete_unused_copies()
    for path in left:
        report(f"{path} holds patients' data and could NOT be deleted. Delete it as the user who owns it.")
    if not left:
        report("Its cached images and embeddings are deleted, and so is every contact sheet in the state folder.")
    for other in site.offers():
        if other.folder in folders:
            report(f"{other.folder} is still offered to {other.study} as {other.name}, so the copies for that stay.")


def _tell_withdrawals(site: SiteState, report: Report) -> None:
    """Each withdrawal is already in force at the site, and waits on disk until it is told."""
    with site.changing_offers():
        for study, name in site.untold_withdrawals():
            news = _tell_withdrawal(site, study, name)
            site.note_told(study, name)
            report(f"The coordinator knows that {name} is withdrawn from {study}. {news}")


def confirm_withdrawals(site: SiteState) -> list[str]:
    """Repeats every withdrawal in the site's log, and returns those that the coordinator had lost, as by a restore."""
    _tell_withdrawals(site, log.info)
    with site.changing_offers():
        with site.ledger() as ledger:
            last = {(sent.study, sent.domain): sent.at for sent in ledger.departures() if sent.step == "withdrawal"}
        withdrawals = [
            PastWithdrawal(study=study, name=name, at=at, offered_again=site.is_offered(study, name))
            for (study, name), at in last.items()
            if study and name
        ]
        confirmation = Confirmation(withdrawals=withdrawals)
        content = body_of(confirmation)
        with site.ledger(writing=True) as ledger:
            sent = departure("confirmation", json.loads(content), content)
            ledger.log(sent, line=f"confirmation {sent.sha256}")
        with _client(site) as client:
            return client.confirm_site(site.membership().site, confirmation).missed


def _tell_withdrawal(site: SiteState, study: str, name: str) -> str:
    with site.ledger(writing=True) as ledger:
        # The tries of one withdrawal share an entry.
        line = f"withdrawal {study} {name} {site.withdrawn_at_ns(study, name)}"
        ledger.log(departure("withdrawal", {}, b"", study=study, domain=name), line)
    try:
        with _client(site) as client:
            return client.withdraw_own_domain(study, name).note
    except WardroundError as error:
        if error.code in ("domain_not_found", "study_not_found"):
            return "It has no record of that domain."
        raise


def _log_sending(site: SiteState, step: str, message: Enrolment | DomainOffer, **address: str) -> None:
    content = body_of(message)
    with site.ledger(writing=True) as ledger:
        ledger.log(departure(step, json.loads(content), content, **address))


def _client(site: SiteState) -> AbstractContextManager[Client]:
    membership = site.membership()
    return _calling(membership, membership.token)


@contextmanager
def _calling(coordinator: Address, token: str | None) -> Iterator[Client]:
    """A client that trusts the invitation's authorities. Without a `token`, it is for a site that is joining."""
    try:
        with Client(Connection(coordinator.url, token, trust_in(coordinator))) as client:
            yield client
    except WardroundError as error:
        if error.code not in _OF_THE_CONNECTION:
            raise
        remedy = f"`wardround site doctor{'' if token else ' INVITATION'}` finds the reason and says what to do."
        raise type(error)(error.code, error.cause, remedy) from None
