"""The folders in which cases lie while they are classified. Several processes share their parent."""

import itertools
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wardround_server.state import StateFolder


class UploadSpace:
    """Each process holds the lock of one number for as long as it lives, and its folders' names start with that."""

    def __init__(self, state: StateFolder) -> None:
        self._state = state
        state.uploads.mkdir(mode=0o700, exist_ok=True)
        for owner in map(str, itertools.count()):
            with suppress(Timeout):
                self._owner, self._held = owner, self._lock(owner)
                self._held.acquire()
                break
        self._delete(self._owner)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._state.uploads, prefix=f"{self._owner}-"))

    def sweep(self) -> None:
        """Whatever a crash left here is a patient's image."""
        for owner in {folder.name.partition("-")[0] for folder in self._state.uploads.iterdir()}:
            with suppress(Timeout), self._lock(owner):
                self._delete(owner)

    def close(self) -> None:
        self._held.release()

    def _delete(self, owner: str) -> None:
        for folder in self._state.uploads.glob(f"{owner}-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _lock(self, owner: str) -> FileLock:
        return FileLock(self._state.locks / f"uploads-{owner}", timeout=0, thread_local=False)
