"""What the coordinator's REST API answers. Its routes write these, and `wardround.Client` reads them."""

import math
from collections.abc import Iterable
from datetime import date, datetime
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from wardround.protocol.base import Frozen, Text
from wardround.protocol.counts import TOO_FEW, Count, Rate
from wardround.protocol.domains import ANSWERS_A_ROUND, DomainOffer
from wardround.protocol.labels import MAX_LABELS
from wardround.protocol.results import DomainResult, Manifest, Sensitivity
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions

DomainState = Literal["offered", "approved", "validates", "in_model", "changed", "leaving", "withdrawn"]
Obstacle = Literal["site_revoked", "domain_changed", "not_approved", "budget_spent"]
RoundKind = Literal["arrival", "withdrawal", "rebuild", "thresholds", "evaluation"]
RoundState = Literal["queued", "running", "succeeded", "rejected", "failed", "cancelled"]
WaitReason = Literal["offline", "no_progress", "unconfirmed"]
BackboneFile = Literal["config.json", "model.safetensors", "preprocessor_config.json"]
Role = Literal["admin", "coordinator", "clinician", "site"]

_FEW_ROUNDS = 3


class Alive(Frozen):
    status: Literal["alive"] = "alive"
    versions: Versions = Versions()


class StudyView(StudyState):
    name: str
    published_version: int | None
    archived: bool = False

    @classmethod
    def of(cls, state: StudyState, published_version: int | None, archived: bool = False) -> Self:
        return cls(**dict(state), name=state.settings.name, published_version=published_version, archived=archived)


class InvitationView(Frozen):
    invitation: str
    site: str
    url: str
    expires_at: datetime
    replaces_key: bool = Field(description="The site is enrolled, and redeeming this ends its present key")


class OpenInvitation(Frozen):
    site: str
    expires_at: datetime


class SiteView(Frozen):
    name: str
    online: bool
    revoked: bool
    enrolled_at: datetime
    unconfirmed: bool = Field(default=False, description="Since a restore, it has yet to say what it has withdrawn")


class Revocation(Frozen):
    site: str
    studies: list[str] = Field(description="Those whose model still holds what the site taught")


class DomainView(DomainOffer):
    id: str
    site: str
    offered_at: datetime
    withdrawn_at: datetime | None
    state: DomainState
    obstacle: Obstacle | None = Field(default=None, description="Why an approved domain would not answer in a round")

    @property
    def is_running_out(self) -> bool:
        """Whether its budget may end within the next few rounds."""
        return self.answers_left is not None and self.answers_left < _FEW_ROUNDS * ANSWERS_A_ROUND


class Waiting(Frozen):
    """A site that a round is waiting for."""

    site: str
    reason: WaitReason = Field(description="`unconfirmed`: it has yet to say whether it has withdrawn a domain")
    until: datetime = Field(description="When the round gives up on it")


class DomainProgress(Frozen):
    """A domain that is being asked just now."""

    domain: str
    activity: str
    done: int
    total: int = Field(description="0 for work that has no count")
    waiting: Waiting | None = None

    def __str__(self) -> str:
        return f"{self.domain}: {self.activity}" + (f", {self.done} of {self.total}" if self.total else "")


class Score(Count):
    """How many of a domain's `test` cases a version got right."""

    @classmethod
    def of(cls, result: DomainResult) -> Self | None:
        """None for a domain that scored no case."""
        answers = result.answers
        if answers is None or not answers.any():
            return None
        right, cases = int(answers.trace()), int(answers.sum())
        return cls(right=right, cases=cases, deviation=result.deviation, patients=result.test_patients)


class Change(Frozen):
    """A domain's score under the version that a round built on, and under the one that it made."""

    domain: str
    before: Score | None
    after: Score | None
    points: float | None = Field(description="The change of accuracy. Null unless both scored the same cases.")
    note: str | None = Field(description="Why there is nothing to compare")

    @property
    def noise_points(self) -> float:
        """The deviation of `points` that comes from sites' noise."""
        scores = [score for score in (self.before, self.after) if score]
        return math.hypot(*(100 * score.deviation / score.cases for score in scores))

    @classmethod
    def pooled(cls, changes: Iterable[Self]) -> Self | None:
        """Over the domains whose same cases both versions scored, if there are several."""
        compared = [change for change in changes if change.points is not None or change.note == TOO_FEW]
        before = Score.pooled(change.before for change in compared if change.before)
        after = Score.pooled(change.after for change in compared if change.after)
        if len(compared) < 2 or not before or not after or after.is_thin:
            return None
        points = 100 * (after.share - before.share)
        return cls(domain="All that both scored", before=before, after=after, points=points, note=None)


class Why(Frozen):
    code: str
    cause: str
    remedy: str


class RoundView(Frozen):
    study: str
    number: int
    kind: RoundKind
    domains: list[str] = Field(description="Those that arrive, are withdrawn, are learnt again, or are asked")
    state: RoundState
    progress: list[DomainProgress] = Field(description="Empty while the coordinator itself computes")
    note: str | None = Field(description="Why the round waits, why it needed no version, or whose budget ran out")
    error: Why | None = Field(description="Why the round was rejected, failed or was cancelled")
    version: int | None
    changes: list[Change] = Field(default=[], description="Before and after, for each domain of the round's version")
    attempts: int
    cancelled_by: str | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def overall_change(self) -> Change | None:
        return Change.pooled(self.changes)


class NewAims(Frozen):
    """What is to change of the published version's thresholds. The rest stays."""

    sensitivities: dict[Text, Sensitivity | None] = Field(
        default={},
        max_length=MAX_LABELS,
        description="By label, as a share. Null removes the class's operating point.",
        examples=[{"melanoma": 0.95}],
    )
    sets_by_class: bool | None = Field(default=None, description="Whether label sets hold for each class")

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.sensitivities and self.sets_by_class is None:
            raise ValueError("give sensitivities or sets_by_class")
        return self


class Withdrawal(Frozen):
    domains: list[str]
    round: RoundView | None = Field(description="The round that makes a version without them, if one is needed")
    note: str


class Confirmed(Frozen):
    missed: list[str] = Field(description="As STUDY/SITE/DOMAIN, the withdrawals that the coordinator did not know of")


class VersionView(Manifest):
    published: bool
    accuracy: Rate | None = Field(default=None, description="The figure to cite: on all of its domains' test cases")
    traces: list[str] = Field(description="Domains with a release that is gone, but that other sites trained against")
    superseded: list[str] = Field(
        default=[], description="Domains that were sent again since. The version is locked, and should be purged."
    )


class Tombstone(Frozen):
    """What stays of a purged version."""

    version: int
    weights_sha256: str
    purged_at: datetime
    purged_because: str
    scores: dict[str, Score] = Field(default={}, description="By domain, but for those that have been withdrawn")


class DailyCounts(Frozen):
    day: date = Field(description="In UTC")
    version: int
    predictions: int
    unfamiliar: int


class PruningRule(Frozen):
    keep: int = Field(default=5, ge=0, le=100_000, description="How many earlier published versions stay")
    days: int = Field(default=30, ge=0, le=36_500, description="Every version that is younger stays")
    dry_run: bool = Field(default=False, description="Only name the versions")


class Pruned(Frozen):
    versions: list[int]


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
