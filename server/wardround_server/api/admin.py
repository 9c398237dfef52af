"""For the admin: tokens and the audit log."""

from typing import Literal, Self

from pydantic import Field, model_validator

from wardround.protocol.base import Frozen, Name, Text
from wardround.protocol.views import AuditEntry, IssuedToken, TokenView
from wardround_server.api.access import Actor, NumberInPath, TheService, allow, guarded_router
from wardround_server.api.paging import Page
from wardround_server.store import audit, tokens
from wardround_server.store.tables import TokenRow

router = guarded_router("admin")


class NewToken(Frozen):
    """A site gets its token by enrolling."""

    name: Text
    role: Literal["admin", "coordinator", "clinician"]
    study: Name | None = None
    expires_in_days: float = Field(default=365, gt=0, le=3650)

    @model_validator(mode="after")
    def _admin_has_no_study(self) -> Self:
        if self.role == "admin" and self.study:
            raise ValueError("an admin token cannot be limited to one study")
        return self


@router.post("/v1/tokens", status_code=201)
@allow("admin")
def create_token(body: NewToken, service: TheService, actor: Actor) -> IssuedToken:
    if body.study:
        service.study(body.study)
    with service.database.writing() as session:
        token, secret = tokens.issue(session, actor, body.name, body.role, body.study, body.expires_in_days)
    return IssuedToken(**dict(_view(token)), token=secret)


@router.get("/v1/tokens")
@allow("admin")
def list_tokens(service: TheService) -> list[TokenView]:
    with service.database.reading() as session:
        return [_view(token) for token in tokens.every(session)]


@router.delete("/v1/tokens/{token_id}")
@allow("admin")
def revoke_token(token_id: NumberInPath, service: TheService, actor: Actor) -> TokenView:
    """Revoking a site's token also ends its key, until it redeems a new invitation."""
    service.revoke_token(actor, token_id)
    with service.database.reading() as session:
        return _view(tokens.get(session, token_id))


@router.get("/v1/audit")
@allow("admin")
def read_audit_log(service: TheService, page: Page) -> list[AuditEntry]:
    with service.database.reading() as session:
        entries = [AuditEntry(**entry) for entry in audit.entries(session, page.after, page.limit)]
    page.link_next([entry.id for entry in entries])
    return entries


def _view(token: TokenRow) -> TokenView:
    return TokenView.model_validate(token, from_attributes=True)
