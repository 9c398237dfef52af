"""Scores that outlive a version's weights, and what a restored coordinator must remember."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Integer, false

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("studies", Column("first_free_number", Integer, nullable=False, server_default="1"))
    op.add_column("sites", Column("unconfirmed", Boolean, nullable=False, server_default=false()))
    op.add_column("rounds", Column("changes", JSON, nullable=False, server_default="[]"))
    op.add_column("model_versions", Column("scores", JSON, nullable=False, server_default="{}"))
