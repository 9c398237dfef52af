"""Who changed what. An entry is written in the transaction of its change, so neither exists alone."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround_server.store.audit_chain import BEFORE_FIRST, FIELDS, chain_hash
from wardround_server.store.tables import AuditRow, now

SYSTEM = "wardround"


def record(session: Session, actor: str, action: str, subject: str, **detail: object) -> None:
    """Writers take turns. If two ever did not, the id that both chose would stop the chain from forking."""
    last_id, last_hash = head(session)
    row = AuditRow(id=last_id + 1, at=now(), actor=actor, action=action, subject=subject, detail=detail)
    row.hash = chain_hash(last_hash, _entry(row))
    session.add(row)


def head(session: Session) -> tuple[int, str]:
    last = session.execute(select(AuditRow.id, AuditRow.hash).order_by(AuditRow.id.desc()).limit(1)).first()
    return (last.id, last.hash) if last else (0, BEFORE_FIRST)


def entries(session: Session, after: int, limit: int) -> list[dict[str, Any]]:
    rows = session.scalars(select(AuditRow).where(AuditRow.id > after).order_by(AuditRow.id).limit(limit))
    return [_entry(row) | {"hash": row.hash} for row in rows]


def _entry(row: AuditRow) -> dict[str, Any]:
    return {field: getattr(row, field) for field in FIELDS} | {"at": row.at.isoformat(timespec="microseconds")}
