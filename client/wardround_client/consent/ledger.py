"""What a site never forgets: everything that left, which cases it was about, and the budget that it spent."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.versions import require_format
from wardround_client.consent.sent_messages import SentMessage
from wardround_client.consent.subtraction import Member, Release
from wardround_client.failures import needing_room

LEDGER_FORMAT = 1
_TABLES = (
    "log (id INTEGER PRIMARY KEY, line TEXT UNIQUE, entry TEXT NOT NULL)",
    "releases (digest TEXT PRIMARY KEY, study TEXT, name TEXT, preprocessing TEXT, members TEXT, epsilon REAL)",
    "kin (digest TEXT, other TEXT, PRIMARY KEY (digest, other))",
    "answers (digest TEXT, question TEXT, columns INTEGER NOT NULL, PRIMARY KEY (digest, question))",
    "draws (digest TEXT PRIMARY KEY, means BLOB NOT NULL)",
    "finished (study TEXT, name TEXT, round INTEGER, PRIMARY KEY (study, name))",
)


@contextmanager
def open_ledger(path: Path, writing: bool = False) -> Iterator["Ledger"]:
    """One transaction. What it wrote is on the disk when the block ends, or else an error is raised."""
    try:
        with needing_room(path):
            if not path.exists():
                path.touch(mode=0o600)
            with closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE" if writing or not path.stat().st_size else "BEGIN")
                _prepare(database, path)
                yield Ledger(database)
    except (sqlite3.DatabaseError, OSError) as error:
        raise InputError(
            "state_damaged",
            f"Cannot use {path}: {error}.",
            "Run as the user who joined, or restore the file from a backup. Until then nothing leaves the site.",
        ) from None


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    if found := database.execute("PRAGMA user_version").fetchone()[0]:
        require_format(str(path), found, LEDGER_FORMAT)
        return
    for table in _TABLES:
        database.execute(f"CREATE TABLE {table}")
    database.execute(f"PRAGMA user_version = {LEDGER_FORMAT}")


class Ledger:
    """A release is named by its keyed digest. Its kin are itself and the releases that share cases with it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def log(self, sent: SentMessage, line: str | None = None) -> None:
        """Messages with the same `line` share one entry, which counts them."""
        if found := self._run("SELECT entry FROM log WHERE line = ?", [line]).fetchone():
            first = SentMessage.model_validate_json(found[0])
            sent = sent.model_copy(update={"at": first.at, "times": first.times + 1})
        self._run(
            "INSERT INTO log (line, entry) VALUES (?, ?) ON CONFLICT (line) DO UPDATE SET entry = excluded.entry",
            [line, sent.model_dump_json()],
        )

    def departures(self) -> list[SentMessage]:
        return [SentMessage.model_validate_json(entry) for (entry,) in self._run("SELECT entry FROM log ORDER BY id")]

    def releases(self) -> Iterator[Release]:
        for digest, study, name, preprocessing, members, epsilon in self._run("SELECT * FROM releases").fetchall():
            yield Release(digest, study, name, preprocessing, [Member(*each) for each in json.loads(members)], epsilon)

    def add_release(self, release: Release, kin: Iterable[str]) -> None:
        fields = [release.digest, release.study, release.name, release.preprocessing, json.dumps(release.members)]
        self._run("INSERT OR IGNORE INTO releases VALUES (?, ?, ?, ?, ?, ?)", [*fields, release.epsilon])
        for other in {release.digest, *kin}:
            self._run("INSERT OR IGNORE INTO kin VALUES (:a, :b), (:b, :a)", {"a": release.digest, "b": other})

    def kin(self, digest: str) -> list[str]:
        """Empty for a release that was never approved."""
        return [other for (other,) in self._run("SELECT other FROM kin WHERE digest = ?", [digest])]

    def spent(self, digests: Collection[str]) -> int:
        query = "SELECT total(columns) FROM answers WHERE digest = ?"
        return sum(int(self._run(query, [digest]).fetchone()[0]) for digest in digests)

    def has_answered(self, digest: str, question: str) -> bool:
        return bool(self._run("SELECT 1 FROM answers WHERE digest = ? AND question = ?", [digest, question]).fetchone())

    def charge(self, digest: str, question: str, columns: int) -> None:
        """A question is paid for once."""
        self._run("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", [digest, question, columns])

    def draw(self, digest: str) -> bytes | None:
        """The noised means that a private release has sent."""
        found = self._run("SELECT means FROM draws WHERE digest = ?", [digest]).fetchone()
        return found[0] if found else None

    def keep_first_draw(self, digest: str, means: bytes) -> None:
        self._run("INSERT OR IGNORE INTO draws VALUES (?, ?)", [digest, means])

    def finished_round(self, study: str, name: str) -> int | None:
        """The first round that the domain saw to its end since it was last approved."""
        found = self._run("SELECT round FROM finished WHERE study = ? AND name = ?", [study, name]).fetchone()
        return found[0] if found else None

    def finish_round(self, study: str, name: str, number: int) -> None:
        self._run("INSERT OR IGNORE INTO finished VALUES (?, ?, ?)", [study, name, number])

    def reopen(self, study: str, name: str) -> None:
        self._run("DELETE FROM finished WHERE study = ? AND name = ?", [study, name])
