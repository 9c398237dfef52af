"""A study can be archived."""

from alembic import op
from sqlalchemy import Boolean, Column, false

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("studies", Column("archived", Boolean, nullable=False, server_default=false()))
