"""Invitations, enrolment and revocation."""

from pydantic import Field

from wardround.protocol.base import Frozen, Name
from wardround.protocol.enrolment import Enrolled, Enrolment, Invitation
from wardround.protocol.views import InvitationView, OpenInvitation, Revocation, SiteView
from wardround_server.api.access import Actor, NameInPath, TheCoordinator, allow, guarded_router
from wardround_server.flower.node_keys import node_id_of
from wardround_server.store import sites, studies, versions
from wardround_server.tls.own_certificate import invitation_trust

router = guarded_router("sites")


class NewInvitation(Frozen):
    site: Name
    expires_in_days: float = Field(default=7, gt=0, le=90)


@router.post("/v1/invitations", status_code=201)
@allow("admin", "coordinator")
def invite_site(body: NewInvitation, coordinator: TheCoordinator, actor: Actor) -> InvitationView:
    """The invitation works once, and replaces any earlier one for this site."""
    with coordinator.database.writing() as session:
        secret, expires_at = sites.invite(session, actor, body.site, body.expires_in_days)
        replaces_key = sites.is_enrolled(session, body.site)
    url = coordinator.public_url
    text = Invitation(url=url, site=body.site, secret=secret, **invitation_trust(coordinator.state)).to_text()
    return InvitationView(invitation=text, site=body.site, url=url, expires_at=expires_at, replaces_key=replaces_key)


@router.get("/v1/invitations")
@allow("admin", "coordinator")
def list_invitations(coordinator: TheCoordinator) -> list[OpenInvitation]:
    """Those that can still be used."""
    with coordinator.database.reading() as session:
        return [OpenInvitation.model_validate(row, from_attributes=True) for row in sites.invited(session)]


@router.delete("/v1/invitations/{name}")
@allow("admin", "coordinator")
def cancel_invitation(name: NameInPath, coordinator: TheCoordinator, actor: Actor) -> OpenInvitation:
    """Ends the site's open invitation. If the site is enrolled, it keeps its key."""
    with coordinator.database.writing() as session:
        return OpenInvitation.model_validate(sites.cancel_invitation(session, actor, name), from_attributes=True)


@router.post("/v1/sites", status_code=201)
@allow(work="enrolments")
def enrol_site(enrolment: Enrolment, coordinator: TheCoordinator) -> Enrolled:
    """Redeems an invitation. One that is refused for any other reason can be used again."""
    with coordinator.database.reading() as session:
        # A stranger is turned away without the write lock.
        sites.open_invitation(session, enrolment.secret)
    enrolment.versions.require_same("The site")
    with coordinator.database.writing() as session:
        name = sites.redeem(session, enrolment.secret)
        return Enrolled(site=name, token=sites.enrol(session, name, node_id_of(enrolment.public_key_pem)))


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
                unconfirmed=site.unconfirmed,
            )
            for site in sites.every(session)
        ]


@router.delete("/v1/sites/{name}")
@allow("admin", "coordinator")
def revoke_site(name: NameInPath, coordinator: TheCoordinator, actor: Actor) -> Revocation:
    """Ends the site's key, its token and any unused invitation. What it has taught stays until it is withdrawn."""
    with coordinator.database.writing() as session:
        sites.revoke(session, actor, name)
        taught = [
            study.name
            for study in studies.every(session)
            if any(domain.startswith(f"{name}/") for domain in versions.held(session, study))
        ]
    return Revocation(site=name, studies=taught)
