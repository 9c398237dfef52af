"""Where a coordinator keeps its files. Commands on the same machine read them too, so this imports little."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from wardround.files import read_line, write_atomically
from wardround.rest.access import AccessFiles, state_root

DEFAULT_RATE_PER_S = 200
DEFAULT_SITE_TIMEOUT_S = 900


@dataclass(frozen=True)
class StateFolder(AccessFiles):
    """With no `database`, which is a URL, the database is an SQLite file in the folder."""

    database: str | None = field(default=None, repr=False)

    @classmethod
    def find(cls, given: Path | None = None) -> "StateFolder":
        return cls(state_root(given), os.environ.get("WARDROUND_DATABASE_URL"))

    @property
    def ca_key_file(self) -> Path:
        return self.root / "ca.key"

    @property
    def server_key_file(self) -> Path:
        return self.root / "server.key"

    @property
    def sqlite_file(self) -> Path:
        return self.root / "coordinator.db"

    @property
    def database_url(self) -> str:
        return self.database or sqlite_url(self.sqlite_file)

    @property
    def locks(self) -> Path:
        return self.root / "locks"

    @property
    def unfinished_restore(self) -> Path:
        return self.root / "unfinished-restore"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def uploads(self) -> Path:
        """Whatever no process is using is deleted, so it has a name that no folder of the user's has."""
        return self.root / "wardround-uploads"


def sqlite_url(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def keep_line(path: Path, text: str) -> None:
    """Writes only what is new, so that a start needs no room on the disk for it."""
    if read_line(path) != text.strip():
        write_atomically(path, f"{text.strip()}\n".encode())
