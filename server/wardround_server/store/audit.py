"""Who changed what. An entry is written in the transaction of its change, so neither exists alone."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround_server.store.tables import AuditRow

SYSTEM = "wardround"


def record(session: Session, actor: str, action: str, subject: str, **detail: object) -> None:
    session.add(AuditRow(actor=actor, action=action, subject=subject, detail=detail))


def entries(session: Session, after: int, limit: int) -> Sequence[AuditRow]:
    return session.scalars(select(AuditRow).where(AuditRow.id > after).order_by(AuditRow.id).limit(limit)).all()
