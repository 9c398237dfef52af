"""Sites, and the invitations by which they enrol."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from wardround_server.refusals import Forbidden
from wardround_server.store import audit, tokens
from wardround_server.store.tables import InvitationRow, SiteRow, TokenRow, now


def every(session: Session) -> Sequence[SiteRow]:
    return session.scalars(select(SiteRow).order_by(SiteRow.name)).all()


def is_enrolled(session: Session, name: str) -> bool:
    return session.get(SiteRow, name) is not None


def invite(session: Session, actor: str, site: str, days: float) -> tuple[str, datetime]:
    """The secret, and when it expires. Earlier invitations for the site stop working."""
    session.execute(delete(InvitationRow).filter_by(site=site, used_at=None))
    secret, expires_at = tokens.new_secret(), now() + timedelta(days=days)
    session.add(InvitationRow(secret_sha256=tokens.hash_secret(secret), site=site, expires_at=expires_at))
    audit.record(session, actor, "site.invite", site)
    return secret, expires_at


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
    """Returns the site's token."""
    session.merge(SiteRow(name=name, node_id=node_id, enrolled_at=now()))
    audit.record(session, name, "site.enrol", name, node_id=node_id)
    return tokens.issue(session, name, name, "site")[1]


def shut_out(session: Session, actor: str, name: str) -> str | None:
    """Revokes the site's token and forgets its node, whose id is returned. Its domains stay."""
    if (site := session.get(SiteRow, name)) is None:
        return None
    for token in session.scalars(select(TokenRow).filter_by(role="site", name=name)).all():
        tokens.revoke(session, actor, token)
    node_id, site.node_id = site.node_id, None
    return node_id
