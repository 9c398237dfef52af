"""Sites, and the invitations by which they enrol."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround_server.refusals import Conflict, Forbidden, NotFound
from wardround_server.store import audit, tokens
from wardround_server.store.tables import InvitationRow, SiteRow, TokenRow, now


def every(session: Session) -> Sequence[SiteRow]:
    return session.scalars(select(SiteRow).order_by(SiteRow.name)).all()


def nodes(session: Session, names: Collection[str]) -> dict[str, str]:
    """The node id of each of these sites that has not been shut out."""
    return {site.name: site.node_id for site in every(session) if site.node_id and site.name in names}


def get(session: Session, name: str) -> SiteRow:
    site = session.get(SiteRow, name)
    if site is None:
        cause = f"No site named {name} is enrolled."
        raise NotFound("site_not_found", cause, "`wardround study sites` shows the names.")
    return site


def unconfirmed(session: Session) -> set[str]:
    return set(session.scalars(select(SiteRow.name).filter_by(unconfirmed=True)))


def is_enrolled(session: Session, name: str) -> bool:
    return session.get(SiteRow, name) is not None


def invite(session: Session, actor: str, site: str, days: float) -> tuple[str, datetime]:
    """The secret, and when it expires. Earlier invitations for the site stop working."""
    _require_no_twin(session, site)
    session.execute(delete(InvitationRow).filter_by(site=site, used_at=None))
    secret, expires_at = tokens.new_secret(), now() + timedelta(days=days)
    session.add(InvitationRow(secret_sha256=tokens.hash_secret(secret), site=site, expires_at=expires_at))
    audit.record(session, actor, "site.invite", site)
    return secret, expires_at


def _require_no_twin(session: Session, name: str) -> None:
    known = [*(site.name for site in every(session)), *(invitation.site for invitation in invited(session))]
    twins = [other for other in known if other.lower() == name.lower()]
    if twins and name not in twins:
        cause = f"There is already a site named {twins[0]}, which differs from {name} only in its capitals."
        raise Conflict("site_exists", cause, f"Write {twins[0]} for that hospital, or a clearly different name.")


def invited(session: Session) -> Sequence[InvitationRow]:
    """The invitations that can still be used."""
    query = select(InvitationRow).filter_by(used_at=None).where(InvitationRow.expires_at > now())
    return session.scalars(query.order_by(InvitationRow.site)).all()


def cancel_invitation(session: Session, actor: str, site: str) -> InvitationRow:
    """An enrolled site keeps its key."""
    for invitation in invited(session):
        if invitation.site == site:
            session.delete(invitation)
            audit.record(session, actor, "site.uninvite", site)
            return invitation
    cause = f"The site {site} has no open invitation: it was used, has expired or was cancelled."
    raise NotFound("invitation_not_found", cause, "To shut out a site that has joined, revoke it.")


def open_invitation(session: Session, secret: str) -> InvitationRow:
    invitation = session.get(InvitationRow, tokens.hash_secret(secret))
    remedy = "Ask the coordinator for a new invitation."
    if invitation is None:
        cause = "The coordinator does not know this invitation, or has replaced it with a newer one."
        raise Forbidden("invitation_unknown", cause, remedy)
    if invitation.used_at:
        cause = f"The invitation works once, and was used at {invitation.used_at:%Y-%m-%d %H:%M} UTC."
        raise Forbidden("invitation_used", cause, remedy)
    if invitation.expires_at <= now():
        cause = f"The invitation expired at {invitation.expires_at:%Y-%m-%d %H:%M} UTC."
        raise Forbidden("invitation_expired", cause, remedy)
    return invitation


def redeem(session: Session, secret: str) -> str:
    """Uses the invitation up, and returns its site's name."""
    invitation = open_invitation(session, secret)
    invitation.used_at = now()
    return invitation.site


def enrol(session: Session, name: str, node_id: str) -> str:
    """Returns the site's token. Its earlier key and token end."""
    if session.scalar(select(SiteRow).filter_by(node_id=node_id)):
        remedy = "Run `wardround site join` again, which makes a new key."
        raise InputError("key_invalid", "A site already uses this public key.", remedy)
    shut_out(session, name, name)
    session.merge(SiteRow(name=name, node_id=node_id, enrolled_at=now()))
    audit.record(session, name, "site.enrol", name, node_id=node_id)
    return tokens.issue(session, name, name, "site")[1]


def revoke(session: Session, actor: str, name: str) -> None:
    """As `shut_out`, and no invitation that is still unused lets the site back in."""
    invitations = session.scalars(select(InvitationRow).filter_by(site=name, used_at=None)).all()
    if not invitations and not is_enrolled(session, name):
        cause = f"No site named {name} is enrolled or invited."
        raise NotFound("site_not_found", cause, "`wardround study sites` shows the names.")
    for invitation in invitations:
        session.delete(invitation)
    audit.record(session, actor, "site.revoke", name)
    shut_out(session, actor, name)


def shut_out(session: Session, actor: str, name: str) -> None:
    """Revokes the site's token and forgets its key. Its domains stay."""
    for token in session.scalars(select(TokenRow).filter_by(role="site", name=name)).all():
        tokens.revoke(session, actor, token)
    site = session.get(SiteRow, name)
    if site:
        site.node_id = None
