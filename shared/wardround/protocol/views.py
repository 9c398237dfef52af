"""What the coordinator's REST API answers. Its routes write these, and `wardround.Client` reads them."""

from datetime import date, datetime
from typing import Any, Literal, Self

from pydantic import Field

from wardround.protocol.base import Frozen
from wardround.protocol.domains import DomainOffer
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions

DomainState = Literal["offered", "approved", "in_model", "changed", "leaving", "withdrawn"]
RoundKind = Literal["arrival", "withdrawal", "rebuild"]
RoundState = Literal["queued", "running", "succeeded", "rejected", "failed", "cancelled"]
Role = Literal["admin", "coordinator", "clinician", "site"]


class Alive(Frozen):
    status: Literal["alive"] = "alive"
    versions: Versions = Versions()


class StudyView(StudyState):
    name: str
    published_version: int | None

    @classmethod
    def of(cls, state: StudyState, published_version: int | None) -> Self:
        return cls(**dict(state), name=state.settings.name, published_version=published_version)


class InvitationView(Frozen):
    invitation: str
    site: str
    url: str
    expires_at: datetime
    replaces_key: bool = Field(description="The site is enrolled, and redeeming this ends its present key")


class SiteView(Frozen):
    name: str
    online: bool
    revoked: bool
    enrolled_at: datetime


class Revocation(Frozen):
    site: str
    studies: list[str] = Field(description="Those whose model still holds what the site taught")


class DomainView(DomainOffer):
    id: str
    site: str
    offered_at: datetime
    withdrawn_at: datetime | None
    state: DomainState


class DomainProgress(Frozen):
    domain: str
    activity: str
    done: int
    total: int


class Why(Frozen):
    code: str
    cause: str
    remedy: str


class RoundView(Frozen):
    study: str
    number: int
    kind: RoundKind
    domains: list[str] = Field(description="Those that arrive, that are withdrawn, or that are learnt again")
    state: RoundState
    progress: list[DomainProgress]
    note: str | None = Field(description="Why the round waits, or why it succeeded without a version")
    error: Why | None = Field(description="Why the round was rejected, failed or was cancelled")
    version: int | None
    attempts: int
    cancelled_by: str | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


class Withdrawal(Frozen):
    domains: list[str]
    round: RoundView | None = Field(description="The round that makes a version without them, if one is needed")
    note: str


class VersionView(Manifest):
    published: bool
    traces: list[str] = Field(description="Domains with a release that is gone, but that other sites trained against")


class Tombstone(Frozen):
    """What stays of a purged version."""

    version: int
    weights_sha256: str
    purged_at: datetime
    purged_because: str


class DailyCounts(Frozen):
    day: date = Field(description="In UTC")
    version: int
    predictions: int
    unfamiliar: int


class TokenView(Frozen):
    id: int
    name: str
    role: Role
    study: str | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class IssuedToken(TokenView):
    token: str = Field(description="Shown this once")


class AuditEntry(Frozen):
    id: int
    at: str = Field(description="ISO 8601, in the spelling that is hashed")
    actor: str
    action: str
    subject: str
    # Whatever is stored is shown, so that a verifier can name the entry that was tampered with.
    detail: Any
    hash: str = Field(description="Covers this entry and the hash before it")
