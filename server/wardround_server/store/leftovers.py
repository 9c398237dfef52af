"""Deletes the files that the database no longer wants. It follows the commit, so a crash only delays it."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround_server.store import studies
from wardround_server.store.database import Database
from wardround_server.store.tables import RoundRow, StudyRow, VersionRow


def sweep(database: Database, models: Path) -> None:
    """Any process may call this. The write lock keeps a round from starting in a folder as it is deleted."""
    with database.writing() as session:
        unwanted = [path for study in studies.every(session) for path in _unwanted(session, study, models)]
        for path in unwanted:
            shutil.rmtree(path)
    if unwanted:
        database.scrub()


def clear(folder: Path) -> None:
    """A round takes a version that it finds in `folder` for its own, so a new plan must find none."""
    for path in list(folder.parent.glob("*")):
        if _round_of(path) == folder.name:
            shutil.rmtree(path)


def _unwanted(session: Session, study: StudyRow, models: Path) -> Iterator[Path]:
    """What belongs to no round that the database knows is left alone."""
    states = session.execute(select(RoundRow.number, RoundRow.state).filter_by(study=study.name)).all()
    at_rest = {str(number) for number, state in states if state != "running"}
    is_idle = len(at_rest) == len(states)
    kept = set(map(str, session.scalars(select(VersionRow.version).filter_by(study=study.name, purged_at=None))))
    for path in list((models / study.folder).glob("*")):
        if (_round_of(path) in at_rest and path.name not in kept) or (is_idle and path.name.startswith(".partial-")):
            yield path


def _round_of(path: Path) -> str:
    """Round 7 writes the folder `7`, and keeps unfinished work in `7.*`."""
    return path.name.partition(".")[0]
