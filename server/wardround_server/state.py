"""Where a coordinator keeps its files. Commands on the same machine read them too, so this imports little."""

import os
from dataclasses import dataclass
from pathlib import Path

DEFAULT_STATE = "~/.local/share/wardround/coordinator"


@dataclass(frozen=True)
class StateFolder:
    root: Path

    @classmethod
    def find(cls, given: Path | None = None) -> "StateFolder":
        return cls(Path(given or os.environ.get("WARDROUND_STATE") or DEFAULT_STATE).expanduser().absolute())

    @property
    def ca_file(self) -> Path:
        return self.root / "ca.pem"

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
    def database_url(self) -> str:
        return os.environ.get("WARDROUND_DATABASE_URL") or f"sqlite:///{self.root / 'coordinator.db'}"

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def uploads(self) -> Path:
        """Emptied at each start, so it has a name that no folder of the user's has."""
        return self.root / "wardround-uploads"


def read_line(path: Path) -> str | None:
    """What a one-line file of the state folder holds, or None if it is absent or another user's."""
    try:
        return path.read_text().strip()
    except OSError:
        return None
