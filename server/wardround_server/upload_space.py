"""The folders in which cases lie while they are classified. Several processes share their parent."""

import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wardround_server.state import StateFolder

_LOCK_PREFIX = "uploads-"


class UploadSpace:
    """A folder's name starts with that of its process, which holds a lock of that name for as long as it lives."""

    def __init__(self, state: StateFolder) -> None:
        self._state, self._owner = state, secrets.token_hex(8)
        state.uploads.mkdir(mode=0o700, exist_ok=True)
        self._held = self._lock(self._owner)
        self._held.acquire(timeout=-1)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._state.uploads, prefix=f"{self._owner}-"))

    def sweep(self) -> None:
        """Whatever a crash left here is a patient's image."""
        for folder in self._state.uploads.iterdir():
            lock = self._lock(folder.name.partition("-")[0])
            with suppress(Timeout), lock:
                shutil.rmtree(folder, ignore_errors=True)
                Path(lock.lock_file).unlink(missing_ok=True)

    def close(self) -> None:
        Path(self._held.lock_file).unlink(missing_ok=True)
        self._held.release()

    def _lock(self, owner: str) -> FileLock:
        return FileLock(self._state.locks / f"{_LOCK_PREFIX}{owner}", timeout=0, thread_local=False)
