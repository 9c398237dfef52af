"""The tables. Each change here needs a new file in migrations/versions."""

from datetime import UTC, date, datetime
from typing import Any, ClassVar

from sqlalchemy import JSON, DateTime, Dialect, ForeignKey, MetaData, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


def now() -> datetime:
    return datetime.now(UTC)


class _Utc(TypeDecorator[datetime]):
    """SQLite forgets the time zone, and PostgreSQL answers in its own."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


class Row(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        datetime: _Utc,
        dict[str, Any]: JSON(none_as_null=True),
        list[Any]: JSON(none_as_null=True),
    }


class StudyRow(Row):
    """The next round builds on `base_version`. That is the published one, unless a withdrawal has failed.

    `leaving` names the withdrawn domains that it still holds. No round gets a number below `first_free_number`,
    which a restore raises.
    """

    __tablename__ = "studies"

    name: Mapped[str] = mapped_column(primary_key=True)
    settings: Mapped[dict[str, Any]]
    backbone_sha256: Mapped[str]
    folder: Mapped[str]
    published_version: Mapped[int | None]
    base_version: Mapped[int | None]
    leaving: Mapped[list[Any]] = mapped_column(default=list)
    first_free_number: Mapped[int] = mapped_column(default=1)
    archived: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime] = mapped_column(default=now)
    labels: Mapped[list["LabelRow"]] = relationship(order_by="LabelRow.id")


class LabelRow(Row):
    __tablename__ = "labels"

    study: Mapped[str] = mapped_column(ForeignKey("studies.name"), primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]
    aliases: Mapped[list[Any]]
    code: Mapped[str | None]


class SiteRow(Row):
    """`node_id` is the hash of the site's public key. A site that has been shut out has none.

    An `unconfirmed` site has yet to say what it has withdrawn since the backup that this database was restored from.
    """

    __tablename__ = "sites"

    name: Mapped[str] = mapped_column(primary_key=True)
    node_id: Mapped[str | None] = mapped_column(unique=True)
    enrolled_at: Mapped[datetime]
    unconfirmed: Mapped[bool] = mapped_column(default=False)


class InvitationRow(Row):
    __tablename__ = "invitations"

    secret_sha256: Mapped[str] = mapped_column(primary_key=True)
    site: Mapped[str]
    expires_at: Mapped[datetime]
    used_at: Mapped[datetime | None]


class DomainRow(Row):
    __tablename__ = "domains"

    study: Mapped[str] = mapped_column(ForeignKey("studies.name"), primary_key=True)
    site: Mapped[str] = mapped_column(ForeignKey("sites.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    offer: Mapped[dict[str, Any]]
    offered_at: Mapped[datetime]
    withdrawn_at: Mapped[datetime | None]

    @property
    def id(self) -> str:
        return f"{self.site}/{self.name}"


class RoundRow(Row):
    """`id` orders a study's queue. `request` is what it asks beyond its domains, and `plan` what it pinned when it
    first started.

    `furthest` is how far any attempt has come, and `stalls` counts the attempts since one came further.
    """

    __tablename__ = "rounds"
    __table_args__ = (UniqueConstraint("study", "number"), UniqueConstraint("study", "idempotency_key"))

    id: Mapped[int] = mapped_column(primary_key=True)
    study: Mapped[str] = mapped_column(ForeignKey("studies.name"))
    number: Mapped[int]
    kind: Mapped[str]
    domains: Mapped[list[Any]]
    request: Mapped[dict[str, Any] | None]
    idempotency_key: Mapped[str | None]
    state: Mapped[str] = mapped_column(default="queued", index=True)
    plan: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    attempts: Mapped[int] = mapped_column(default=0)
    stalls: Mapped[int] = mapped_column(default=0)
    furthest: Mapped[list[Any]] = mapped_column(default=list)
    note: Mapped[str | None]
    progress: Mapped[list[Any]] = mapped_column(default=list)
    cancelled_by: Mapped[str | None]
    error: Mapped[dict[str, Any] | None]
    version: Mapped[int | None]
    changes: Mapped[list[Any]] = mapped_column(default=list)
    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]


class VersionRow(Row):
    """`releases` gives each domain's digest. A purged version has no `manifest`, and keeps only its `scores`.

    `evaluations` has what each domain last sent in an evaluation of the version.
    """

    __tablename__ = "model_versions"

    study: Mapped[str] = mapped_column(ForeignKey("studies.name"), primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    manifest: Mapped[dict[str, Any] | None]
    weights_sha256: Mapped[str]
    releases: Mapped[dict[str, Any]]
    traces: Mapped[list[Any]]
    scores: Mapped[dict[str, Any]] = mapped_column(default=dict)
    evaluations: Mapped[dict[str, Any]] = mapped_column(default=dict, deferred=True)
    created_at: Mapped[datetime] = mapped_column(default=now)
    purged_at: Mapped[datetime | None]
    purged_because: Mapped[str | None]


class AnswersRow(Row):
    """Counts for one day in UTC. As for a token, `study` is no foreign key."""

    __tablename__ = "daily_answers"

    study: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    predictions: Mapped[int]
    unfamiliar: Mapped[int]


class TokenRow(Row):
    """`study` is no foreign key, because `serve --model` has tokens and stores no study."""

    __tablename__ = "tokens"

    id: Mapped[int] = mapped_column(primary_key=True)
    secret_sha256: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    role: Mapped[str]
    study: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]


class SignInRow(Row):
    """A browser's cookie, which stands for a token."""

    __tablename__ = "sign_ins"

    secret_sha256: Mapped[str] = mapped_column(primary_key=True)
    token_id: Mapped[int] = mapped_column(ForeignKey("tokens.id"))
    expires_at: Mapped[datetime]


class SignOnRow(Row):
    """A browser's cookie, which stands for a person. Their `groups` are those that the settings of sign-on name."""

    __tablename__ = "sign_ons"

    secret_sha256: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str]
    name: Mapped[str]
    groups: Mapped[list[Any]]
    expires_at: Mapped[datetime]


class AuditRow(Row):
    """`id` counts from 1 without a gap. `hash` covers the row and the hash before it."""

    __tablename__ = "audit"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    at: Mapped[datetime]
    hash: Mapped[str]
    actor: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str]
    detail: Mapped[dict[str, Any]]
