"""What an open page asks every few seconds: whose sign-in this is, how long it lasts, and whether anything changed."""

from fastapi import APIRouter, Request

from wardround.protocol.base import Frozen
from wardround_server.api.access import GuardedRoute, TheService, allow
from wardround_server.api.cookies import read_cookie
from wardround_server.store import audit, sign_ins, tokens
from wardround_server.store.tables import now

_MARK_LENGTH = 16

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


class Pulse(Frozen):
    """`changes` differs after any change, since each is in the audit log."""

    sign_in: str
    seconds_left: float | None
    changes: str


@router.get("/console/pulse")
@allow("admin", "coordinator", "clinician", any_study=True)
def take_pulse(request: Request, service: TheService) -> Pulse:
    with service.database.reading() as session:
        _, head = audit.head(session)
        ends_at = sign_ins.ends_at(session, read_cookie(request))
    seconds_left = (ends_at - now()).total_seconds() if ends_at else None
    return Pulse(sign_in=sign_in_of(request), seconds_left=seconds_left, changes=_mark(head))


def sign_in_of(request: Request) -> str:
    """Tells one sign-in from another, and gives nothing of its cookie away. Empty for a request with none."""
    cookie = read_cookie(request)
    return _mark(cookie) if cookie and hasattr(request.state, "token") else ""


def _mark(secret: str) -> str:
    return tokens.hash_secret(f"pulse {secret}")[:_MARK_LENGTH]
