"""For the admin: the audit log."""

from wardround.protocol.views import AuditEntry
from wardround_server.api.access import TheService, allow, guarded_router
from wardround_server.api.paging import Page
from wardround_server.store import audit

router = guarded_router("admin")


@router.get("/v1/audit")
@allow("admin")
def read_audit_log(service: TheService, page: Page) -> list[AuditEntry]:
    with service.database.reading() as session:
        entries = [AuditEntry(**entry) for entry in audit.entries(session, page.after, page.limit)]
    page.link_next([entry.id for entry in entries])
    return entries
