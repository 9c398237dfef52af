"""Deletes the files that the database no longer wants. It follows the commit, so a crash only delays it.

A round may be writing at any moment, even one that has been sent back to the queue. So only the thread that runs a
study's rounds deletes unfinished work, and the write lock keeps two from deleting one purged version at once.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.files import PARTIAL
from wardround_server.refusals import Unavailable
from wardround_server.store import studies, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import RoundRow, StudyRow, VersionRow


def delete_purged(database: Database, models: Path) -> None:
    """Any process may call this at any time."""

    def purged(session: Session) -> list[Path]:
        query = select(StudyRow, VersionRow.version).join(VersionRow).where(VersionRow.purged_at.is_not(None))
        folders = [versions.folder_of(models, study, version) for study, version in session.execute(query)]
        return [folder for folder in folders if folder.exists()]

    _delete(database, purged)


def delete_unfinished(database: Database, models: Path, name: str) -> None:
    """Only between the study's attempts. What belongs to no round that the database knows is left alone."""

    def unwanted(session: Session) -> list[Path]:
        study = studies.get(session, name)
        numbers = session.scalars(select(RoundRow.number).filter_by(study=name).where(RoundRow.state != "running"))
        at_rest = set(map(str, numbers))
        kept = {str(row.version) for row in versions.kept(session, study)}
        return [
            path
            for path in (models / study.folder).glob("*")
            if path.name.startswith(PARTIAL) or (_round_of(path) in at_rest and path.name not in kept)
        ]

    _delete(database, unwanted)


def clear(folder: Path) -> None:
    """A round takes a version that it finds in `folder` for its own, so a new plan must find none."""
    for path in list(folder.parent.glob("*")):
        if _round_of(path) == folder.name:
            shutil.rmtree(path)


def _delete(database: Database, find: Callable[[Session], list[Path]]) -> None:
    with database.reading() as session:
        if not find(session):
            return
    try:
        with database.writing() as session:
            for folder in find(session):
                shutil.rmtree(folder)
    except OSError as error:
        cause = f"A version is out of use, but its files cannot be deleted: {error.strerror}."
        remedy = "Ask the coordinator's operator to check its disk, then repeat this."
        raise Unavailable("model_unavailable", cause, remedy) from None
    database.scrub()


def _round_of(path: Path) -> str:
    """Round 7 writes the folder `7`, and keeps unfinished work in `7.*`."""
    return path.name.partition(".")[0]
