"""A browser's cookie stands for the token or the person that signed in, and can do no more, and for no longer."""

import secrets
from dataclasses import asdict
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from wardround_server.refusals import Unauthenticated
from wardround_server.store import audit, tokens
from wardround_server.store.callers import Identity, Person
from wardround_server.store.tables import SignInRow, SignOnRow, TokenRow, now

LASTS = timedelta(hours=12)
MAX_PER_TOKEN = 100
_MARK_LENGTH = 16


def mark_of_token(secret: str) -> str:
    """A token's cookies begin with its mark, so that they share its rate limit before anything is looked up."""
    return tokens.hash_secret(secret)[:_MARK_LENGTH]


def mark_of_cookie(cookie: str) -> str:
    return cookie[:_MARK_LENGTH]


def ends_at(session: Session, cookie: str) -> datetime | None:
    """With its token, if that expires first. None for a cookie that is not known."""
    row = _find(session, cookie)
    if not isinstance(row, SignInRow):
        return row.expires_at if row else None
    return min(row.expires_at, session.get_one(TokenRow, row.token_id).expires_at or row.expires_at)


def begin(session: Session, token: TokenRow) -> str:
    """Returns the cookie, of which only the hash is stored."""
    _make_room(session, SignInRow, token_id=token.id)
    cookie = token.secret_sha256[:_MARK_LENGTH] + secrets.token_urlsafe(32)
    session.add(SignInRow(secret_sha256=tokens.hash_secret(cookie), token_id=token.id, expires_at=now() + LASTS))
    return cookie


def begin_for_person(session: Session, person: Person, lasts: timedelta) -> str:
    _make_room(session, SignOnRow, subject=person.subject)
    cookie = mark_of_token(person.subject) + secrets.token_urlsafe(32)
    session.add(SignOnRow(secret_sha256=tokens.hash_secret(cookie), expires_at=now() + lasts, **asdict(person)))
    audit.record(session, person.actor, "person.sign_in", person.actor, groups=list(person.groups))
    return cookie


def authenticate(session: Session, cookie: str) -> Identity | Person:
    """What a person may do is for the settings of the moment to say."""
    row = _find(session, cookie)
    if row is None or row.expires_at <= now():
        raise signed_out()
    if isinstance(row, SignOnRow):
        return Person(row.subject, row.name, tuple(row.groups))
    return tokens.identity_of(tokens.require_current(session.get_one(TokenRow, row.token_id)))


def signed_out() -> Unauthenticated:
    return Unauthenticated("signed_out", "This browser is no longer signed in.", "Sign in again.")


def end(session: Session, cookie: str) -> None:
    for table in SignInRow, SignOnRow:
        session.execute(delete(table).filter_by(secret_sha256=tokens.hash_secret(cookie)))


def _find(session: Session, cookie: str) -> SignInRow | SignOnRow | None:
    key = tokens.hash_secret(cookie)
    return session.get(SignInRow, key) or session.get(SignOnRow, key)


def _make_room(session: Session, table: type[SignInRow | SignOnRow], **owner: object) -> None:
    newest_first = select(table.secret_sha256).filter_by(**owner).order_by(table.expires_at.desc())
    is_surplus = table.secret_sha256.in_(newest_first.offset(MAX_PER_TOKEN - 1))
    session.execute(delete(table).where(is_surplus | (table.expires_at <= now())))
