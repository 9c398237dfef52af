"""What a site never forgets: everything that left, which cases it was about, and what it cost them."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wardround.errors import InputError
from wardround.protocol.versions import require_format
from wardround_client.consent.sent_messages import SentMessage
from wardround_client.consent.subtraction import Member, Release
from wardround_client.failures import needing_room

if TYPE_CHECKING:
    from wardround_client.dataset.splits import EarlierSplit

LEDGER_FILE = "ledger.db"
# What takes a ledger from each format to the next. A new one has format 0.
_UPGRADES = (
    (
        "CREATE TABLE log (id INTEGER PRIMARY KEY, line TEXT UNIQUE, entry TEXT NOT NULL)",
        "CREATE TABLE releases "
        "(digest TEXT PRIMARY KEY, study TEXT, name TEXT, preprocessing TEXT, members TEXT, epsilon REAL)",
        "CREATE TABLE kin (digest TEXT, other TEXT, PRIMARY KEY (digest, other))",
        "CREATE TABLE answers (digest TEXT, question TEXT, columns INTEGER NOT NULL, PRIMARY KEY (digest, question))",
        "CREATE TABLE draws (digest TEXT PRIMARY KEY, means BLOB NOT NULL)",
        "CREATE TABLE finished (study TEXT, name TEXT, round INTEGER, PRIMARY KEY (study, name))",
    ),
    (
        "ALTER TABLE kin RENAME TO overlaps",
        "ALTER TABLE releases ADD COLUMN account TEXT",
        # Its approval stays in force, and now sends statistics with noise.
        "UPDATE releases SET account = digest",
        "ALTER TABLE answers RENAME COLUMN columns TO cost",
        "UPDATE answers SET cost = 1",
        "CREATE TABLE statistics (account TEXT, kind TEXT, reply BLOB NOT NULL, PRIMARY KEY (account, kind))",
        "CREATE TABLE exposures (account TEXT, patients TEXT, question TEXT, allowance REAL NOT NULL, "
        "exposure REAL NOT NULL, PRIMARY KEY (account, question))",
    ),
    (
        "CREATE TABLE splits (patient TEXT PRIMARY KEY, split TEXT NOT NULL)",
        "INSERT OR IGNORE INTO splits SELECT json_extract(value, '$[2]'), 'hash' FROM releases, json_each(members)",
    ),
)
LEDGER_FORMAT = len(_UPGRADES)


@contextmanager
def open_ledger(path: Path, writing: bool = False) -> Iterator["Ledger"]:
    """One transaction. What it wrote is on the disk when the block ends, or else an error is raised."""
    try:
        with needing_room(path):
            if not path.exists():
                path.touch(mode=0o600)
            with closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.execute("PRAGMA synchronous = EXTRA")
                is_current = _format(database) == LEDGER_FORMAT
                database.execute("BEGIN" if is_current and not writing else "BEGIN IMMEDIATE")
                if not is_current:
                    _upgrade(database, path)
                yield Ledger(database)
    except (sqlite3.DatabaseError, OSError) as error:
        raise InputError(
            "state_damaged",
            f"Cannot use {path}: {error}.",
            "Run as the user who joined, or restore the file from a backup. Until then nothing leaves the site.",
        ) from None


def _format(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(database: sqlite3.Connection, path: Path) -> None:
    found = _format(database)
    require_format(str(path), found or LEDGER_FORMAT, LEDGER_FORMAT)
    for statements in _UPGRADES[found:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {LEDGER_FORMAT}")


class Ledger:
    """A release is named by its keyed digest. It overlaps with itself, and with those that share cases with it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute

    def log(self, sent: SentMessage, line: str | None = None) -> None:
        """Messages with the same `line` share one entry, which counts them."""
        entry = self._one("SELECT entry FROM log WHERE line = ?", line)
        if entry:
            first = SentMessage.model_validate_json(entry)
            sent = sent.model_copy(update={"at": first.at, "times": first.times + 1})
        self._run(
            "INSERT INTO log (line, entry) VALUES (?, ?) ON CONFLICT (line) DO UPDATE SET entry = excluded.entry",
            [line, sent.model_dump_json()],
        )

    def departures(self) -> list[SentMessage]:
        return [SentMessage.model_validate_json(entry) for (entry,) in self._run("SELECT entry FROM log ORDER BY id")]

    def releases(self) -> Iterator[Release]:
        for digest, study, name, preprocessing, members, *rest in self._run("SELECT * FROM releases").fetchall():
            yield Release(digest, study, name, preprocessing, [Member(*each) for each in json.loads(members)], *rest)

    def add_release(self, release: Release, overlapping: Iterable[str]) -> None:
        fields = [release.digest, release.study, release.name, release.preprocessing, json.dumps(release.members)]
        self._run(
            "INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET account = excluded.account",
            [*fields, release.epsilon, release.account],
        )
        for other in {release.digest, *overlapping}:
            self._run("INSERT OR IGNORE INTO overlaps VALUES (:a, :b), (:b, :a)", {"a": release.digest, "b": other})

    def splits(self) -> dict[str, "EarlierSplit"]:
        """The side of each patient who was ever approved, by a keyed hash."""
        return dict(self._run("SELECT patient, split FROM splits"))

    def keep_splits(self, splits: Mapping[str, "EarlierSplit"]) -> None:
        """A patient's first stands for good."""
        for row in splits.items():
            self._run("INSERT OR IGNORE INTO splits VALUES (?, ?)", row)

    def overlapping(self, digest: str) -> list[str]:
        """Empty for a release that was never approved."""
        return [other for (other,) in self._run("SELECT other FROM overlaps WHERE digest = ?", [digest])]

    def spent(self, digests: Collection[str]) -> int:
        """How many answers these releases have paid for."""
        query = "SELECT total(cost) FROM answers WHERE digest = ?"
        return sum(int(self._run(query, [digest]).fetchone()[0]) for digest in digests)

    def answered(self, digests: Collection[str]) -> int:
        """How many questions these releases have answered, the free ones too."""
        return sum(self._one("SELECT count(*) FROM answers WHERE digest = ?", digest) for digest in digests)

    def sent_exact_means(self, study: str, name: str) -> bool:
        """Whether the domain did so in format 1, where only differential privacy added noise."""
        query = 'SELECT entry FROM log WHERE instr(entry, \'"step":"means"\')'
        sent = [SentMessage.model_validate_json(entry) for (entry,) in self._run(query)]
        ours = [each for each in sent if (each.study, each.domain) == (study, name)]
        return any(not any(field.name.startswith("noise") for field in each.fields) for each in ours)

    def has_answered(self, digest: str, question: str) -> bool:
        return bool(self._run("SELECT 1 FROM answers WHERE digest = ? AND question = ?", [digest, question]).fetchone())

    def charge(self, digest: str, question: str, cost: int) -> None:
        """A question is paid for once."""
        self._run("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", [digest, question, cost])

    def draw(self, digest: str) -> bytes | None:
        """The private means that a release sent in format 1. They took all of its epsilon."""
        return self._one("SELECT means FROM draws WHERE digest = ?", digest)

    def statistics(self, account: str, kind: str) -> bytes | None:
        return self._one("SELECT reply FROM statistics WHERE account = ? AND kind = ?", account, kind)

    def keep_statistics(self, account: str, kind: str, reply: bytes) -> bytes:
        """The first reply of this kind, which is `reply` unless another was quicker."""
        self._run("INSERT OR IGNORE INTO statistics VALUES (?, ?, ?)", [account, kind, reply])
        return self.statistics(account, kind) or reply

    def exposure(self, account: str, patients: str) -> float:
        return self._one("SELECT total(exposure) FROM exposures WHERE account = ? AND patients = ?", account, patients)

    def allowance(self, account: str, question: str) -> float | None:
        return self._one("SELECT allowance FROM exposures WHERE account = ? AND question = ?", account, question)

    def expose(self, account: str, patients: str, question: str, allowance: float, exposure: float) -> None:
        row = [account, patients, question, allowance, exposure]
        self._run("INSERT OR IGNORE INTO exposures VALUES (?, ?, ?, ?, ?)", row)

    def finished_round(self, study: str, name: str) -> int | None:
        """The first round that the domain saw to its end since it was last approved."""
        return self._one("SELECT round FROM finished WHERE study = ? AND name = ?", study, name)

    def finish_round(self, study: str, name: str, number: int) -> None:
        self._run("INSERT OR IGNORE INTO finished VALUES (?, ?, ?)", [study, name, number])

    def reopen(self, study: str, name: str) -> None:
        self._run("DELETE FROM finished WHERE study = ? AND name = ?", [study, name])

    def _one(self, query: str, *values: object) -> Any:
        row = self._run(query, values).fetchone()
        return row[0] if row else None
