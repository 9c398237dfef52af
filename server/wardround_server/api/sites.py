"""Invitations, enrolment, and the domains that sites offer."""

from datetime import datetime
from typing import Literal

from pydantic import Field
from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround.protocol.base import Frozen, Name
from wardround.protocol.domains import DomainOffer
from wardround.protocol.enrolment import Enrolled, Enrolment, Invitation
from wardround_server.api.access import Actor, Caller, NameInPath, TheCoordinator, allow, guarded_router
from wardround_server.store import domains, sites, studies, versions
from wardround_server.store.tables import DomainRow, StudyRow

router = guarded_router("sites")


class NewInvitation(Frozen):
    site: Name
    expires_in_days: float = Field(default=7, gt=0, le=90)


class InvitationView(Frozen):
    invitation: str
    site: str
    url: str
    expires_at: datetime
    replaces_key: bool = Field(description="The site is enrolled, and redeeming this ends its present key")


class SiteView(Frozen):
    name: str
    online: bool
    revoked: bool
    enrolled_at: datetime


class DomainView(DomainOffer):
    id: str
    site: str
    offered_at: datetime
    state: Literal["offered", "learned", "changed"] = Field(
        description="The published version holds none of it, holds it, or holds an earlier offer of it"
    )


@router.post("/v1/invitations", status_code=201)
@allow("admin", "coordinator")
def invite_site(body: NewInvitation, coordinator: TheCoordinator, actor: Actor) -> InvitationView:
    """The invitation works once, and replaces any earlier one for this site."""
    with coordinator.database.writing() as session:
        secret, expires_at = sites.invite(session, actor, body.site, body.expires_in_days)
        replaces_key = sites.is_enrolled(session, body.site)
    url, ca_pem = coordinator.public_url, coordinator.state.ca_file.read_text()
    text = Invitation(url=url, site=body.site, secret=secret, ca_pem=ca_pem).to_text()
    return InvitationView(invitation=text, site=body.site, url=url, expires_at=expires_at, replaces_key=replaces_key)


@router.post("/v1/sites", status_code=201)
@allow()
def enrol_site(enrolment: Enrolment, coordinator: TheCoordinator) -> Enrolled:
    """Redeems an invitation. One that is refused for any other reason can be used again."""
    with coordinator.database.reading() as session:
        sites.open_invitation(session, enrolment.secret)
    enrolment.versions.require_same("The site")
    # Flower may be slow to answer, so it is asked outside the transaction that decides a race.
    node_id = coordinator.link.register_node(enrolment.public_key_pem)
    try:
        with coordinator.database.writing() as session:
            name = sites.redeem(session, enrolment.secret)
            earlier_node = sites.shut_out(session, name, name)
            token = sites.enrol(session, name, node_id)
    except Exception:
        coordinator.retire_node(node_id)
        raise
    coordinator.retire_node(earlier_node)
    return Enrolled(site=name, token=token)


@router.get("/v1/sites")
@allow("admin", "coordinator", any_study=True)
def list_sites(coordinator: TheCoordinator) -> list[SiteView]:
    online = coordinator.link.online_nodes()
    with coordinator.database.reading() as session:
        return [
            SiteView(
                name=site.name,
                online=site.node_id in online,
                revoked=site.node_id is None,
                enrolled_at=site.enrolled_at,
            )
            for site in sites.every(session)
        ]


@router.put("/v1/studies/{study}/domains/{name}")
@allow("site")
def offer_domain(
    study: NameInPath,
    name: NameInPath,
    offer: DomainOffer,
    coordinator: TheCoordinator,
    site: Caller,
    actor: Actor,
) -> DomainView:
    """Offering a name again replaces its digest. A round that has started keeps the one that it pinned."""
    if name != offer.name:
        cause = f"The path names the domain {name}, and the body names {offer.name}."
        raise InputError("request_invalid", cause, "Use one name in both.")
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        return _view(domains.put(session, actor, row, site.name, offer), _learned(session, row))


@router.get("/v1/studies/{study}/domains")
@allow("admin", "coordinator")
def list_domains(study: NameInPath, coordinator: TheCoordinator) -> list[DomainView]:
    with coordinator.database.reading() as session:
        learned = _learned(session, studies.get(session, study))
        return [_view(domain, learned) for domain in domains.offered(session, study).values()]


def _learned(session: Session, study: StudyRow) -> dict[str, str]:
    """The digest of each domain in the published version."""
    if study.published_version is None:
        return {}
    manifest = versions.get(session, study, study.published_version)
    return {result.domain.id: result.domain.digest for result in manifest.domains}


def _view(domain: DomainRow, learned: dict[str, str]) -> DomainView:
    ref = domains.ref_of(domain)
    return DomainView(
        **domain.offer,
        id=ref.id,
        site=ref.site,
        offered_at=domain.offered_at,
        state="offered" if ref.id not in learned else "learned" if learned[ref.id] == ref.digest else "changed",
    )
