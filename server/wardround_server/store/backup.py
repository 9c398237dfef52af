"""A coordinator in one file: a zip of its keys, its model versions, and an SQLite copy of its database.

The copy is made row by row, so a backup of either kind of database restores into either. An encrypted backup
is a zip around that zip.
"""

import itertools
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import IO, Any

from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session
from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_attempt

from wardround.errors import InputError, WardroundError
from wardround.files import PARTIAL, atomic_file, share_file
from wardround.protocol.versions import require_format
from wardround_server.prediction.upload_space import UploadSpace
from wardround_server.rounds.contributions import PARTS_FOLDER
from wardround_server.state import StateFolder, sqlite_url
from wardround_server.store import audit, encryption, rounds, sites, studies, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import Row, SignInRow, SignOnRow, TokenRow

BACKUP_FORMAT = 2
_CONTENTS = "backup.json"
_DATABASE = "coordinator.db"
_MAX_CONTENTS_BYTES = 256 << 20
_TRIES = 3
_SPARE_NUMBERS = 1000
_ROWS_AT_ONCE = 200


def back_up(state: StateFolder, target: Path, passphrase: str | None = None) -> int:
    """Works while the service runs, and holds nothing of it up. Returns the number of model versions."""
    if target.exists():
        raise InputError("backup_exists", f"{target} exists, and is left as it is.", "Name a new file.")
    if not target.parent.is_dir():
        raise InputError("file_unusable", f"There is no folder {target.parent}.", "Make it, or mount its disk.")
    with _explained(f"Cannot write {target}"), closing(_open_existing(state)) as database:
        unless_purged = Retrying(retry=retry_if_exception_type(_Purged), stop=stop_after_attempt(_TRIES))
        with suppress(RetryError):
            return unless_purged(_write, state, database, target, passphrase)
    raise WardroundError("backup_overtaken", "Versions kept being purged during the backup.", "Run it again.")


def restore(source: Path, state: StateFolder, get_passphrase: Callable[[], str] = str) -> datetime:
    """Returns when the backup was made. Nothing is put in place unless all of it is sound.

    `get_passphrase` is called only for an encrypted backup.
    """
    with _explained(f"Cannot restore {source} into {state.root}"):
        if state.root.exists() and any(path.name != "lost+found" for path in state.root.iterdir()):
            cause = f"{state.root} is not empty, and is left as it is."
            raise InputError("state_not_empty", cause, "Name a new folder with --state, or move this one away.")
        state.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        unpacked = state.unfinished_restore
        unpacked.mkdir(mode=0o700)
        try:
            made_at = _unpack(source, unpacked, get_passphrase)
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


def _write(state: StateFolder, database: Database, target: Path, passphrase: str | None) -> int:
    with atomic_file(target) as file:
        if passphrase is None:
            return _pack(state, database, file, target.parent)
        with zipfile.ZipFile(file, "w") as envelope, closing(UploadSpace(state)) as space:
            envelope.writestr(_CONTENTS, json.dumps({"format": BACKUP_FORMAT, "encrypted": "age"}))
            # The database's copy must not touch the backup's disk, and here the service clears it after a crash.
            scratch = space.new_folder()
            try:
                with encryption.encrypting(envelope, passphrase) as stream:
                    return _pack(state, database, stream, scratch)
            finally:
                shutil.rmtree(scratch)


def _pack(state: StateFolder, database: Database, file: IO[bytes], scratch_parent: Path) -> int:
    with (
        zipfile.ZipFile(file, "w", strict_timestamps=False) as archive,
        tempfile.TemporaryDirectory(dir=scratch_parent, prefix=PARTIAL) as scratch,
    ):
        copy = Path(scratch) / _DATABASE
        with database.snapshot() as session, closing(Database(sqlite_url(copy))) as copied, copied.writing() as rows:
            _copy_rows(session, rows)
            folders = _version_folders(session, state)
        archive.write(copy, _DATABASE)
        try:
            links = _add_files(archive, state, folders)
        finally:
            with database.reading() as session:
                if not folders <= _version_folders(session, state):
                    raise _Purged
        contents = {"format": BACKUP_FORMAT, "made_at": datetime.now(UTC).isoformat(), "files": archive.namelist()}
        archive.writestr(_CONTENTS, json.dumps(contents | {"links": links}, indent=1))
    return len(folders)


def _add_files(archive: zipfile.ZipFile, state: StateFolder, version_folders: set[Path]) -> dict[str, list[str]]:
    """A file that several versions share is added once. Returns, for each such file, its other folders."""
    first_names: dict[object, str] = {}
    links = defaultdict(list)
    for path in _files(state, version_folders):
        name = path.relative_to(state.root)
        # Such a file is named by its hash.
        key = path.name if path.parent.name == PARTS_FOLDER else path
        if key in first_names:
            links[first_names[key]].append(name.parent.as_posix())
        else:
            first_names[key] = name.as_posix()
            archive.write(path, name)
    return links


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


def _unpack(source: Path, folder: Path, get_passphrase: Callable[[], str]) -> datetime:
    """Reading a file of a zip to its end checks its CRC."""
    with source.open("rb") as file, ExitStack() as opened:
        try:
            archive = opened.enter_context(zipfile.ZipFile(file))
            if _read_contents(archive, source).get("encrypted"):
                plain = opened.enter_context(tempfile.TemporaryFile(dir=folder))
                encryption.decrypt(archive, get_passphrase(), plain)
                archive = opened.enter_context(zipfile.ZipFile(plain))
            contents = _read_contents(archive, source)
            _extract(archive, contents["files"], dict(contents.get("links", {})), folder)
            return datetime.fromisoformat(contents["made_at"]).astimezone(UTC)
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, TypeError, ValueError):
            raise InputError(
                "backup_damaged",
                f"{source} is damaged, or is no wardround backup. Nothing was restored.",
                "Copy it again, or use an earlier backup.",
            ) from None


def _read_contents(archive: zipfile.ZipFile, source: Path) -> dict[str, Any]:
    # With no compression, a small file cannot unpack into a large one.
    if any(each.compress_type != zipfile.ZIP_STORED or each.header_offset < 0 for each in archive.infolist()):
        raise ValueError("not as it was written")
    with archive.open(_CONTENTS) as file:
        contents = json.loads(file.read(_MAX_CONTENTS_BYTES))
    require_format(f"The backup {source}", contents["format"], BACKUP_FORMAT)
    return contents


def _extract(archive: zipfile.ZipFile, names: list[str], links: dict[str, list[str]], folder: Path) -> None:
    paths = map(PurePosixPath, itertools.chain(names, *links.values()))
    leaves_folder = any(path.is_absolute() or ".." in path.parts for path in paths)
    if leaves_folder or not {_DATABASE, "ca.key", "ca.pem", *links} <= set(names):
        raise ValueError("not the files of a state folder")
    for name in names:
        with archive.open(name) as packed, atomic_file(folder / name) as unpacked:
            shutil.copyfileobj(packed, unpacked)
        for other_folder in links.get(name, ()):
            share_file(folder / name, folder / other_folder / PurePosixPath(name).name)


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
