"""What a site tells its coordinator: it enrols, offers domains and withdraws them. Each body is logged, then sent."""

import json
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from wardround.errors import WardroundError
from wardround.protocol.domains import DomainOffer
from wardround.protocol.enrolment import Address, Enrolment, Invitation
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions
from wardround.rest.client import Client, body_of
from wardround.rest.connection import Connection, trusting
from wardround_client.authorities import trusted_pem
from wardround_client.consent import proposal as consent
from wardround_client.consent.sent_messages import departure
from wardround_client.state import Membership, NodeKey, Offered, SiteState

if TYPE_CHECKING:
    from wardround_client.dataset.domain import Domain

_OF_THE_CONNECTION = ("certificate_untrusted", "coordinator_unreachable", "not_a_coordinator")

log = logging.getLogger(__name__)


def join(site: SiteState, invitation: Invitation) -> Membership:
    key = NodeKey()
    site.prepare_to_join(invitation)
    enrolment = Enrolment(secret=invitation.secret, public_key_pem=key.public_pem, versions=Versions())
    _log_sending(site, "enrolment", enrolment)
    with _calling(invitation, None) as client:
        enrolled = client.enrol(enrolment)
    return site.join(invitation, key, enrolled)


def fetch_study(site: SiteState, name: str) -> StudyState:
    with _client(site) as client:
        return client.study_to_approve(name.strip())


def offer(site: SiteState, study: str, name: str, folder: Path, domain: "Domain") -> Offered:
    """Offers the `domain` that was read from `folder`.

    An approval lasts while the cases are the same. Without one, only the name is sent.
    """
    # Told later, an earlier withdrawal would take this offer back.
    for news in tell_withdrawals(site):
        log.info("%s", news)
    earlier = site.offered(study, name)
    terms = earlier.terms if earlier and earlier.terms and earlier.terms.cases_sha256 == domain.digest else None
    offered = Offered(
        study=study,
        name=name,
        folder=folder.resolve(),
        pixels=domain.cache.directory.name,
        policy=earlier.policy if earlier else None,
        terms=terms,
    )
    site.record(offered)
    if earlier:
        site.delete_unused_pixels(earlier)
    if not terms:
        site.delete_embeddings(study, name)
    send_offer(site, study, terms.offer(name) if terms else DomainOffer(name=name))
    return offered


def approve(site: SiteState, proposal: consent.Proposal) -> None:
    """Approves the terms at the site, and then tells the coordinator."""
    consent.approve(site, proposal)
    try:
        send_offer(site, proposal.offered.study, proposal.terms.offer(proposal.offered.name))
    except WardroundError as error:
        remedy = f"{error.remedy} The approval stands: run `wardround site approve` again to tell the coordinator."
        raise WardroundError(error.code, error.cause, remedy) from None


def send_offer(site: SiteState, study: str, domain: DomainOffer) -> None:
    _log_sending(site, "offer", domain, study=study, domain=domain.name)
    with _client(site) as client:
        client.offer_domain(study, domain)


def tell_withdrawals(site: SiteState) -> Iterator[str]:
    """What the coordinator says of each withdrawal. Each is already in force, and waits on disk until it is told."""
    with FileLock(site.root / "withdrawals.lock"):
        for study, name in site.untold_withdrawals():
            news = _tell_withdrawal(site, study, name)
            site.note_told(study, name)
            yield f"The coordinator knows that {name} is withdrawn from {study}. {news}"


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
    trust = trusting(pem=trusted_pem(coordinator).decode("ascii", "ignore"))
    try:
        with Client(Connection(coordinator.url, token, trust)) as client:
            yield client
    except WardroundError as error:
        if error.code not in _OF_THE_CONNECTION:
            raise
        remedy = f"`wardround site doctor{'' if token else ' INVITATION'}` finds the reason and says what to do."
        raise type(error)(error.code, error.cause, remedy) from None
