"""Rounds that fit thresholds or evaluate a version, and what an evaluation brings."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("rounds", Column("request", JSON))
    op.add_column("model_versions", Column("evaluations", JSON, nullable=False, server_default="{}"))
