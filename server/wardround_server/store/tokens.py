"""Tokens. Only their hashes are stored; 256 random bits need no slow hash."""

import hashlib
import secrets
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.protocol.views import Role
from wardround_server.refusals import NotFound, Unauthenticated
from wardround_server.store import audit
from wardround_server.store.callers import Grant, Identity
from wardround_server.store.tables import TokenRow, now

# It keeps a leading "-" from being read as an option, and lets secret scanners find a leak.
PREFIX = "wr_"
_ASK_FOR_NEW = "Ask its admin for a new one (`wardround token create`); a site needs a new invitation."


def new_secret() -> str:
    return PREFIX + secrets.token_urlsafe(32)


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def actor_of(token: TokenRow) -> str:
    """Names need not be unique, so the audit log adds the id."""
    return f"{token.name} (token {token.id})"


def identity_of(token: TokenRow) -> Identity:
    return Identity(id=token.id, name=token.name, actor=actor_of(token), grants=(Grant(token.role, token.study),))


def issue(
    session: Session, actor: str, name: str, role: Role, study: str | None = None, days: float | None = None
) -> tuple[TokenRow, str]:
    secret = new_secret()
    expires_at = None if days is None else now() + timedelta(days=days)
    token = TokenRow(secret_sha256=hash_secret(secret), name=name, role=role, study=study, expires_at=expires_at)
    session.add(token)
    session.flush()
    audit.record(session, actor, "token.create", actor_of(token), role=role, study=study)
    return token, secret


def authenticate(session: Session, secret: str) -> TokenRow:
    token = session.scalar(select(TokenRow).filter_by(secret_sha256=hash_secret(secret)))
    if token is None:
        cause = "This coordinator does not know the token."
        raise Unauthenticated("token_invalid", cause, f"Check that it was copied whole. {_ASK_FOR_NEW}")
    return require_current(token)


def require_current(token: TokenRow) -> TokenRow:
    if token.revoked_at:
        cause = f"The coordinator revoked the token on {token.revoked_at:%Y-%m-%d}."
        raise Unauthenticated("token_revoked", cause, _ASK_FOR_NEW)
    if token.expires_at and token.expires_at <= now():
        cause = f"The token expired on {token.expires_at:%Y-%m-%d}."
        raise Unauthenticated("token_expired", cause, _ASK_FOR_NEW)
    return token


def every(session: Session) -> Sequence[TokenRow]:
    return session.scalars(select(TokenRow).order_by(TokenRow.id)).all()


def get(session: Session, token_id: int) -> TokenRow:
    token = session.get(TokenRow, token_id)
    if token:
        return token
    raise NotFound("token_not_found", f"There is no token {token_id}.", "`wardround token list` shows the ids.")


def revoke(session: Session, actor: str, token: TokenRow) -> None:
    if not token.revoked_at:
        token.revoked_at = now()
        audit.record(session, actor, "token.revoke", actor_of(token))
