"""The browsers of people who signed in at the sign-on provider."""

from alembic import op
from sqlalchemy import JSON, Column, DateTime, PrimaryKeyConstraint, String

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "sign_ons",
        Column("secret_sha256", String, nullable=False),
        Column("subject", String, nullable=False),
        Column("name", String, nullable=False),
        Column("groups", JSON, nullable=False),
        Column("expires_at", DateTime(timezone=True), nullable=False),
        PrimaryKeyConstraint("secret_sha256", name="pk_sign_ons"),
    )
