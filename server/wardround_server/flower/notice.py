"""What the process that runs the SuperLink tells the other processes of its state folder, and its successor."""

from pathlib import Path
from typing import Self

from wardround.protocol.base import Frozen


class Notice(Frozen):
    machine: str = ""
    local_url: str = ""
    online: frozenset[str] = frozenset()
    in_round: bool = False
    awaited: frozenset[str] = frozenset()

    @classmethod
    def read(cls, path: Path) -> Self:
        """The file is made anew at each start, so one that is absent or unreadable only means no news."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValueError):
            return cls()
