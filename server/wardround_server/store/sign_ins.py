"""A browser's cookie stands for the token that it signed in with, and can do no more, and for no longer."""

import secrets
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from wardround_server.refusals import Unauthenticated
from wardround_server.store import tokens
from wardround_server.store.tables import SignInRow, TokenRow, now

LASTS = timedelta(hours=12)
MAX_PER_TOKEN = 100
_MARK_LENGTH = 16


def mark_of_token(secret: str) -> str:
    """A token's cookies begin with its mark, so that they share its rate limit before anything is looked up."""
    return tokens.hash_secret(secret)[:_MARK_LENGTH]


def mark_of_cookie(cookie: str) -> str:
    return cookie[:_MARK_LENGTH]


def begin(session: Session, token: TokenRow) -> str:
    """Returns the cookie, of which only the hash is stored."""
    newest_first = select(SignInRow.secret_sha256).filter_by(token_id=token.id).order_by(SignInRow.expires_at.desc())
    is_surplus = SignInRow.secret_sha256.in_(newest_first.offset(MAX_PER_TOKEN - 1))
    session.execute(delete(SignInRow).where(is_surplus | (SignInRow.expires_at <= now())))
    cookie = token.secret_sha256[:_MARK_LENGTH] + secrets.token_urlsafe(32)
    session.add(SignInRow(secret_sha256=tokens.hash_secret(cookie), token_id=token.id, expires_at=now() + LASTS))
    return cookie


def authenticate(session: Session, cookie: str) -> TokenRow:
    row = session.get(SignInRow, tokens.hash_secret(cookie))
    if row is None or row.expires_at <= now():
        raise Unauthenticated("signed_out", "This browser is no longer signed in.", "Sign in again with your token.")
    return tokens.require_current(session.get_one(TokenRow, row.token_id))


def end(session: Session, cookie: str) -> None:
    session.execute(delete(SignInRow).filter_by(secret_sha256=tokens.hash_secret(cookie)))
