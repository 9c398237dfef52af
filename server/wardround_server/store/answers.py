"""How many predictions each version gave on each day, and how many of them were unfamiliar."""

from collections.abc import Sequence
from datetime import date

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround_server.store.tables import AnswersRow


def add(session: Session, study: str, day: date, version: int, predictions: int, unfamiliar: int) -> None:
    """Writers take turns, so no other process's counts are lost."""
    row = session.get(AnswersRow, (study, day, version))
    if row:
        row.predictions += predictions
        row.unfamiliar += unfamiliar
    else:
        session.add(AnswersRow(study=study, day=day, version=version, predictions=predictions, unfamiliar=unfamiliar))


def since(session: Session, study: str, first_day: date) -> Sequence[AnswersRow]:
    query = select(AnswersRow).filter_by(study=study).where(AnswersRow.day >= first_day)
    return session.scalars(query.order_by(AnswersRow.day, AnswersRow.version)).all()
