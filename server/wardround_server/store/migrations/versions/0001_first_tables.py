"""The first tables."""

from alembic import op
from sqlalchemy import JSON, Column, Date, DateTime, ForeignKey, Integer, String
from sqlalchemy import PrimaryKeyConstraint as PrimaryKey
from sqlalchemy import UniqueConstraint as Unique

revision = "0001"
down_revision = None

_TIME = DateTime(timezone=True)


def _study(table: str) -> Column[str]:
    return Column("study", String, ForeignKey("studies.name", name=f"fk_{table}_study"), nullable=False)


def upgrade() -> None:
    op.create_table(
        "studies",
        Column("name", String, nullable=False),
        Column("settings", JSON, nullable=False),
        Column("backbone_sha256", String, nullable=False),
        Column("folder", String, nullable=False),
        Column("published_version", Integer),
        Column("base_version", Integer),
        Column("leaving", JSON, nullable=False),
        Column("created_at", _TIME, nullable=False),
        PrimaryKey("name", name="pk_studies"),
    )
    op.create_table(
        "labels",
        _study("labels"),
        Column("id", Integer, nullable=False, autoincrement=False),
        Column("name", String, nullable=False),
        Column("aliases", JSON, nullable=False),
        Column("code", String),
        PrimaryKey("study", "id", name="pk_labels"),
    )
    op.create_table(
        "sites",
        Column("name", String, nullable=False),
        Column("node_id", String),
        Column("enrolled_at", _TIME, nullable=False),
        PrimaryKey("name", name="pk_sites"),
        Unique("node_id", name="uq_sites_node_id"),
    )
    op.create_table(
        "invitations",
        Column("secret_sha256", String, nullable=False),
        Column("site", String, nullable=False),
        Column("expires_at", _TIME, nullable=False),
        Column("used_at", _TIME),
        PrimaryKey("secret_sha256", name="pk_invitations"),
    )
    op.create_table(
        "domains",
        _study("domains"),
        Column("site", String, ForeignKey("sites.name", name="fk_domains_site"), nullable=False),
        Column("name", String, nullable=False),
        Column("offer", JSON, nullable=False),
        Column("offered_at", _TIME, nullable=False),
        Column("withdrawn_at", _TIME),
        PrimaryKey("study", "site", "name", name="pk_domains"),
    )
    op.create_table(
        "rounds",
        Column("id", Integer, nullable=False),
        _study("rounds"),
        Column("number", Integer, nullable=False),
        Column("kind", String, nullable=False),
        Column("domains", JSON, nullable=False),
        Column("idempotency_key", String),
        Column("state", String, nullable=False),
        Column("plan", JSON),
        Column("attempts", Integer, nullable=False),
        Column("stalls", Integer, nullable=False),
        Column("furthest", JSON, nullable=False),
        Column("note", String),
        Column("progress", JSON, nullable=False),
        Column("cancelled_by", String),
        Column("error", JSON),
        Column("version", Integer),
        Column("created_at", _TIME, nullable=False),
        Column("started_at", _TIME),
        Column("ended_at", _TIME),
        PrimaryKey("id", name="pk_rounds"),
        Unique("study", "number", name="uq_rounds_study_number"),
        Unique("study", "idempotency_key", name="uq_rounds_study_idempotency_key"),
    )
    op.create_index("ix_rounds_state", "rounds", ["state"])
    op.create_table(
        "model_versions",
        _study("model_versions"),
        Column("version", Integer, nullable=False, autoincrement=False),
        Column("manifest", JSON),
        Column("weights_sha256", String, nullable=False),
        Column("releases", JSON, nullable=False),
        Column("traces", JSON, nullable=False),
        Column("purged_at", _TIME),
        Column("purged_because", String),
        Column("created_at", _TIME, nullable=False),
        PrimaryKey("study", "version", name="pk_model_versions"),
    )
    op.create_table(
        "daily_answers",
        Column("study", String, nullable=False),
        Column("day", Date, nullable=False),
        Column("version", Integer, nullable=False, autoincrement=False),
        Column("predictions", Integer, nullable=False),
        Column("unfamiliar", Integer, nullable=False),
        PrimaryKey("study", "day", "version", name="pk_daily_answers"),
    )
    op.create_table(
        "tokens",
        Column("id", Integer, nullable=False),
        Column("secret_sha256", String, nullable=False),
        Column("name", String, nullable=False),
        Column("role", String, nullable=False),
        Column("study", String),
        Column("created_at", _TIME, nullable=False),
        Column("expires_at", _TIME),
        Column("revoked_at", _TIME),
        PrimaryKey("id", name="pk_tokens"),
        Unique("secret_sha256", name="uq_tokens_secret_sha256"),
    )
    op.create_table(
        "sign_ins",
        Column("secret_sha256", String, nullable=False),
        Column("token_id", Integer, ForeignKey("tokens.id", name="fk_sign_ins_token_id"), nullable=False),
        Column("expires_at", _TIME, nullable=False),
        PrimaryKey("secret_sha256", name="pk_sign_ins"),
    )
    op.create_table(
        "audit",
        Column("id", Integer, nullable=False, autoincrement=False),
        Column("at", _TIME, nullable=False),
        Column("hash", String, nullable=False),
        Column("actor", String, nullable=False),
        Column("action", String, nullable=False),
        Column("subject", String, nullable=False),
        Column("detail", JSON, nullable=False),
        PrimaryKey("id", name="pk_audit"),
    )
