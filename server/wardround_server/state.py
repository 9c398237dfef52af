"""Where a coordinator keeps its files. Commands on the same machine read them too, so this imports little."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from wardround.files import write_atomically

DEFAULT_STATE = "~/.local/share/wardround/coordinator"
DEFAULT_RATE_PER_S = 200


@dataclass(frozen=True)
class StateFolder:
    """With no `database`, which is a URL, the database is an SQLite file in the folder."""

    root: Path
    database: str | None = field(default=None, repr=False)

    @classmethod
    def find(cls, given: Path | None = None) -> "StateFolder":
        root = Path(given or os.environ.get("WARDROUND_STATE") or DEFAULT_STATE).expanduser().absolute()
        return cls(root, os.environ.get("WARDROUND_DATABASE_URL"))

    @property
    def ca_file(self) -> Path:
        return self.root / "ca.pem"

    @property
    def ca_key_file(self) -> Path:
        return self.root / "ca.key"

    @property
    def server_key_file(self) -> Path:
        return self.root / "server.key"

    @property
    def own_certificate_file(self) -> Path:
        """Where the operator's own certificate is, remembered like the public address."""
        return self.root / "own-certificate.json"

    @property
    def admin_token_file(self) -> Path:
        return self.root / "admin.token"

    @property
    def local_url_file(self) -> Path:
        """The address at which this machine reaches the coordinator."""
        return self.root / "local.url"

    @property
    def public_url_file(self) -> Path:
        """The last `--public-url`, so that a start without it does not lock the sites out."""
        return self.root / "public.url"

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


def read_line(path: Path) -> str | None:
    """What a one-line file of the state folder holds, or None if it is absent or another user's."""
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return None


def keep_line(path: Path, text: str) -> None:
    """Writes only what is new, so that a start needs no room on the disk for it."""
    if read_line(path) != text.strip():
        write_atomically(path, f"{text.strip()}\n".encode())
