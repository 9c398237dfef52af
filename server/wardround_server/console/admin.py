"""The admin's pages: tokens and the audit log."""

from collections.abc import Iterator
from typing import Any

from fastapi import Response
from sqlalchemy.orm import Session

from wardround.errors import WardroundError
from wardround_server.api import admin
from wardround_server.api.access import MAX_INTEGER, TheService, allow_like
from wardround_server.console.pages import Number, Viewer, page_router
from wardround_server.store import audit, audit_chain
from wardround_server.store.tables import now

ENTRIES_ON_A_PAGE = 50
_ENTRIES_AT_ONCE = 1000

router = page_router()


@router.get("/console/tokens")
@allow_like(admin.list_tokens)
def show_tokens(viewer: Viewer, service: TheService) -> Response:
    """A site's token is not listed, since it comes and goes with the site."""
    tokens = [token for token in admin.list_tokens(service) if token.role != "site"]
    return viewer.page("tokens.html", tokens=tokens, studies=service.studies(), now=now())


@router.get("/console/audit")
@allow_like(admin.read_audit_log)
def show_audit_log(viewer: Viewer, service: TheService, before: Number = MAX_INTEGER, check: bool = False) -> Response:
    with service.database.reading() as session:
        last_id = min(audit.head(session)[0], before - 1)
        after = max(last_id - ENTRIES_ON_A_PAGE, 0)
        entries = audit.entries(session, after, max(last_id - after, 0))
        checked = _checked(session) if check else None
    return viewer.page("audit.html", entries=entries[::-1], has_older=after > 0, checked=checked)


def _checked(session: Session) -> tuple[int, str] | WardroundError:
    try:
        return audit_chain.verify(_every_entry(session))
    except WardroundError as error:
        return error


def _every_entry(session: Session) -> Iterator[dict[str, Any]]:
    entries = audit.entries(session, 0, _ENTRIES_AT_ONCE)
    while entries:
        yield from entries
        entries = audit.entries(session, entries[-1]["id"], _ENTRIES_AT_ONCE)
