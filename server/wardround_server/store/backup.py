"""A coordinator in one file: a zip of its keys, its model versions, and an SQLite copy of its database.

The copy is made row by row, so a backup of either kind of database restores into either.
"""

import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_attempt

from wardround.errors import InputError, WardroundError
from wardround.files import PARTIAL, atomic_file
from wardround.protocol.versions import require_format
from wardround_server.state import StateFolder, sqlite_url
from wardround_server.store import audit, rounds, sites, studies, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import Row, SignInRow, SignOnRow, TokenRow

BACKUP_FORMAT = 1
_CONTENTS = "backup.json"
_DATABASE = "coordinator.db"
_MAX_CONTENTS_BYTES = 16 << 20
_TRIES = 3
_SPARE_NUMBERS = 1000
_ROWS_AT_ONCE = 200


def back_up(state: StateFolder, target: Path) -> int:
    """Works while the service runs, and holds nothing of it up. Returns the number of model versions."""
    if target.exists():
        raise InputError("backup_exists", f"{target} exists, and is left as it is.", "Name a new file.")
    if not target.parent.is_dir():
        raise InputError("file_unusable", f"There is no folder {target.parent}.", "Make it, or mount its disk.")
    with _explained(f"Cannot write {target}"), closing(_open_existing(state)) as database:
        unless_purged = Retrying(retry=retry_if_exception_type(_Purged), stop=stop_after_attempt(_TRIES))
        with suppress(RetryError):
            return unless_purged(_write, state, database, target)
    raise WardroundError("backup_overtaken", "Versions kept being purged during the backup.", "Run it again.")


def restore(source: Path, state: StateFolder) -> datetime:
    """Returns when the backup was made. Nothing is put in place unless all of it is sound."""
    with _explained(f"Cannot restore {source} into {state.root}"):
        if state.root.exists() and any(path.name != "lost+found" for path in state.root.iterdir()):
            cause = f"{state.root} is not empty, and is left as it is."
            raise InputError("state_not_empty", cause, "Name a new folder with --state, or move this one away.")
        state.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        unpacked = state.unfinished_restore
        unpacked.mkdir(mode=0o700)
        try:
            made_at = _unpack(source, unpacked)
            _install_database(unpacked / _DATABASE, state, made_at)
        except BaseException:
            shutil.rmtree(unpacked)
            raise
        for path in unpacked.iterdir():
            path.rename(state.root / path.name)
        unpacked.rmdir()
        state.ca_file.chmod(0o644)
        os.sync()
    return made_at


class _Purged(Exception):
    """A version of the snapshot was purged meanwhile, so its files may be incomplete."""


def _open_existing(state: StateFolder) -> Database:
    if not state.ca_key_file.exists():
        cause = f"No coordinator has run in {state.root}."
        raise InputError("state_unusable", cause, "Name its folder with --state or WARDROUND_STATE.")
    if state.database or state.sqlite_file.exists():
        database = Database(state.database_url)
        with database.reading() as session:
            if session.scalar(select(func.count(TokenRow.id))):
                return database
        database.close()
    cause = f"The database of the coordinator in {state.root} was not found."
    raise InputError("database_mismatch", cause, "Set WARDROUND_DATABASE_URL as it is for `wardround serve`.")


def _write(state: StateFolder, database: Database, target: Path) -> int:
    with (
        atomic_file(target) as file,
        zipfile.ZipFile(file, "w", strict_timestamps=False) as archive,
        tempfile.TemporaryDirectory(dir=target.parent, prefix=PARTIAL) as scratch,
    ):
        copy = Path(scratch) / _DATABASE
        with database.snapshot() as session, closing(Database(sqlite_url(copy))) as copied, copied.writing() as rows:
            _copy_rows(session, rows)
            folders = _version_folders(session, state)
        archive.write(copy, _DATABASE)
        try:
            for path in _files(state, folders):
                archive.write(path, path.relative_to(state.root))
        finally:
            with database.reading() as session:
                if not folders <= _version_folders(session, state):
                    raise _Purged
        contents = {"format": BACKUP_FORMAT, "made_at": datetime.now(UTC).isoformat(), "files": archive.namelist()}
        archive.writestr(_CONTENTS, json.dumps(contents, indent=1))
    return len(folders)


def _version_folders(session: Session, state: StateFolder) -> set[Path]:
    return {
        versions.folder_of(state.models, study, kept.version)
        for study in studies.every(session)
        for kept in versions.kept(session, study)
    }


def _files(state: StateFolder, version_folders: set[Path]) -> Iterator[Path]:
    yield from (state.ca_key_file, state.ca_file)
    optional = state.server_key_file, state.admin_token_file, state.public_url_file, state.own_certificate_file
    yield from filter(Path.exists, optional)
    for folder in sorted(version_folders):
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        if not files:
            cause = f"The model version in {folder} has lost its files, so no backup was made."
            raise WardroundError("model_unavailable", cause, "Copy the folder from an earlier backup, or purge it.")
        yield from files


def _copy_rows(source: Session, target: Session) -> None:
    """Without sign-ins, so that a restore signs no browser in again."""
    cookies = SignInRow.__tablename__, SignOnRow.__tablename__
    for table in (table for table in Row.metadata.sorted_tables if table.name not in cookies):
        for rows in source.execute(select(table).execution_options(yield_per=_ROWS_AT_ONCE)).mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
        number = table.autoincrement_column
        if target.get_bind().dialect.name == "postgresql" and number is not None:
            counter = func.pg_get_serial_sequence(table.name, number.name)
            target.execute(select(func.setval(counter, func.max(number))))


def _unpack(source: Path, folder: Path) -> datetime:
    """Reading a file of a zip to its end checks its CRC."""
    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                made_at, names = _read_contents(archive, source)
                for name in names:
                    with archive.open(name) as packed, atomic_file(folder / name) as unpacked:
                        shutil.copyfileobj(packed, unpacked)
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, TypeError, ValueError):
            raise InputError(
                "backup_damaged",
                f"{source} is damaged, or is no wardround backup. Nothing was restored.",
                "Copy it again, or use an earlier backup.",
            ) from None
    return made_at


def _read_contents(archive: zipfile.ZipFile, source: Path) -> tuple[datetime, list[str]]:
    # With no compression, a small file cannot unpack into a large one.
    if any(each.compress_type != zipfile.ZIP_STORED or each.header_offset < 0 for each in archive.infolist()):
        raise ValueError("not as it was written")
    with archive.open(_CONTENTS) as file:
        contents = json.loads(file.read(_MAX_CONTENTS_BYTES))
    require_format(f"The backup {source}", contents["format"], BACKUP_FORMAT)
    names = contents["files"]
    leaves_folder = any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, names))
    if leaves_folder or not {_DATABASE, "ca.key", "ca.pem"} <= set(names):
        raise ValueError("not the files of a state folder")
    return datetime.fromisoformat(contents["made_at"]).astimezone(UTC), names


def _install_database(copy: Path, state: StateFolder, made_at: datetime) -> None:
    """Opening the copy brings it up to date, or refuses one of a newer release."""
    with closing(Database(sqlite_url(copy))) as copied:
        with copied.writing() as session:
            _allow_for_lost_time(session, made_at)
        if state.database_url == sqlite_url(state.sqlite_file):
            return
        with copied.reading() as rows, closing(Database(state.database_url)) as database, database.writing() as session:
            if any(session.scalar(select(func.count()).select_from(table)) for table in Row.metadata.sorted_tables):
                cause = f"The database {database.engine.url} is not empty, and is left as it is."
                raise InputError("database_not_empty", cause, "Name a new database in WARDROUND_DATABASE_URL.")
            _copy_rows(rows, session)
    copy.unlink()


def _allow_for_lost_time(session: Session, made_at: datetime) -> None:
    """The coordinator may have gone on after the backup: made versions, and heard of withdrawals.

    No study makes a round every second, so skipping a number for each second passes all that it may have used, also
    when the same backup is restored twice.
    """
    skipped = _SPARE_NUMBERS + max(0, math.ceil((datetime.now(UTC) - made_at).total_seconds()))
    audit.record(session, audit.SYSTEM, "coordinator.restore", "coordinator", made_at=made_at.isoformat())
    for study in studies.every(session):
        rounds.skip_numbers(session, study, skipped)
    for site in sites.every(session):
        # A site that had been shut out could not have withdrawn anything.
        site.unconfirmed = site.unconfirmed or site.node_id is not None


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{failure}: {error.strerror}" + (f" ({error.filename})." if error.filename else ".")
        raise InputError("file_unusable", cause, "Check the path, its permissions and the free disk.") from None
    except DBAPIError as error:
        cause = f"{failure}: {' '.join(str(error.orig).split())}."
        raise WardroundError("database_unavailable", cause, "Check the database and the free disk.") from None
