"""Opens the database, brings its tables up to date, and hands out transactions."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Engine, create_engine, event, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from wardround.errors import InputError, MismatchError, WardroundError

_WRITE_LOCK = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": "SELECT pg_advisory_xact_lock(hashtext('wardround'))",
}
_SNAPSHOT = {"sqlite": "BEGIN", "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"}
_SCRUB = {"sqlite": "PRAGMA wal_checkpoint(TRUNCATE)", "postgresql": "VACUUM model_versions, domains, rounds"}
_SQLITE_SETTINGS = (
    "busy_timeout = 30000",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = ON",
)
# By default libpq waits minutes for a server that has vanished.
_POSTGRESQL_SETTINGS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 20}
_CONNECTIONS = 16


class Database:
    def __init__(self, url: str) -> None:
        self.engine = _create_engine(url)
        try:
            with self.writing() as session:
                _migrate(session)
        except DBAPIError as error:
            self.close()
            raise WardroundError(
                "database_unavailable",
                f"Cannot open the database {self.engine.url}: {' '.join(str(error.orig).split())}.",
                "Check that it is running and can be written, or restore it from a backup.",
            ) from None

    def reading(self) -> Session:
        return Session(self.engine)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """Writers take turns, so what one has read stays true until it commits. An error undoes it all."""
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.execute(text(_WRITE_LOCK[self.engine.dialect.name]))
            yield session

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        """Every query sees the moment of the first one, and holds no writer up."""
        with self.reading() as session:
            session.execute(text(_SNAPSHOT[self.engine.dialect.name]))
            yield session

    def scrub(self) -> None:
        """Lets go of deleted rows, which SQLite keeps in its log and PostgreSQL in its tables."""
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text(_SCRUB[self.engine.dialect.name]))

    def close(self) -> None:
        self.engine.dispose()


def _create_engine(url: str) -> Engine:
    remedy = "Write it as postgresql://user:password@host/name, and install wardround[postgres]."
    try:
        settings = _POSTGRESQL_SETTINGS if url.startswith("postgresql") else {}
        engine = create_engine(
            url, pool_pre_ping=True, pool_size=_CONNECTIONS, hide_parameters=True, connect_args=settings
        )
    except (ArgumentError, ImportError, TypeError, ValueError) as error:
        cause = f"WARDROUND_DATABASE_URL cannot be used ({type(error).__name__})."
        raise InputError("database_url_invalid", cause, remedy) from None
    if engine.dialect.name not in _WRITE_LOCK:
        raise InputError("database_url_invalid", "The database is neither SQLite nor PostgreSQL.", remedy)
    if engine.dialect.name == "sqlite":
        event.listen(engine, "connect", _set_up_sqlite)
    return engine


def _set_up_sqlite(connection: Any, _: object) -> None:
    for setting in _SQLITE_SETTINGS:
        connection.execute(f"PRAGMA {setting}")


def _migrate(session: Session) -> None:
    config = Config(attributes={"connection": session.connection()})
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    found = MigrationContext.configure(session.connection()).get_current_revision()
    if found is not None and found not in known:
        raise MismatchError(
            "format_mismatch",
            f"The database is in format {found}, of a newer release; this one reads up to {known[0]}.",
            "Upgrade wardround to the release that wrote it, or a later one.",
        )
    command.upgrade(config, "head")
