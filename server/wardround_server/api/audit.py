"""For the admin: the audit log."""

from typing import Any

from pydantic import Field

from wardround.protocol.base import Frozen
from wardround_server.api.access import TheService, allow, guarded_router
from wardround_server.api.paging import Page
from wardround_server.store import audit

router = guarded_router("admin")


class AuditEntry(Frozen):
    id: int
    at: str = Field(description="ISO 8601, in the spelling that is hashed")
    actor: str
    action: str
    subject: str
    # Whatever is stored is shown, so that a verifier can name the entry that was tampered with.
    detail: Any
    hash: str = Field(description="Covers this entry and the hash before it")


@router.get("/v1/audit")
@allow("admin")
def read_audit_log(service: TheService, page: Page) -> list[AuditEntry]:
    with service.database.reading() as session:
        entries = [AuditEntry(**entry) for entry in audit.entries(session, page.after, page.limit)]
    page.link_next([entry.id for entry in entries])
    return entries
