"""Prepared pixels on disk: one file per case, readable by its owner alone.

An entry is a line of JSON and then the pixels. It is replaced in one step, so processes can share a cache.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from wardround.cases.folder import Folder
from wardround.errors import InputError
from wardround.files import write_atomically
from wardround.imaging.prepare import preprocessing_key
from wardround.protocol.study import Study
from wardround_client.failures import ROOM_REMEDY, is_disk_full

CACHE_FORMAT = 1
# Changes when the reader comes to refuse or correct a kind of file, so that no cache keeps the old reading.
READER_REVISION = b"2"


def entry_name(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:16]


def content_hash(pixels: np.ndarray) -> bytes:
    return b"".join(hashlib.sha256(image.tobytes()).digest() for image in pixels)


class Cache:
    """The part of a site's cache for one folder under one preprocessing."""

    def __init__(self, root: Path, folder: Folder, study: Study) -> None:
        self.shape = (len(study.inputs), study.views, 3, study.size_px, study.size_px)
        owner = entry_name(str(folder.root), preprocessing_key(study), study.inputs)
        self.directory = root / f"cases-{CACHE_FORMAT}-{owner.hex()}"
        self._folder = folder
        self._used: set[bytes] = set()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.directory.mkdir(mode=0o700, exist_ok=True)
            os.utime(self.directory)  # So that pruning sees it in use.
        except OSError as error:
            raise self._unwritable(error) from None

    def stamp(self, files: Iterable[str]) -> str:
        """Changes with any of the files. The change time catches a copy that kept the modification time."""
        digest = hashlib.sha256(READER_REVISION)
        for file in files:
            try:
                found = os.stat(self._folder.full(file))  # noqa: PTH116
                digest.update(ascii((file, found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode())
            except OSError:
                digest.update(ascii(file).encode())  # The reader says what is wrong with it.
        return digest.hexdigest()

    def facts(self, entry: bytes, stamp: str) -> Any:
        """What was stored with the entry, or None when it is absent, stale or cut off."""
        self._used.add(entry)
        try:
            with open(self._path(entry), "rb") as file:  # noqa: PTH123
                line = file.readline()
                stored_stamp, size, facts = json.loads(line)
                is_whole = os.fstat(file.fileno()).st_size == len(line) + size
        except (OSError, ValueError):
            return None
        return facts if is_whole and stored_stamp == stamp else None

    def store(self, entry: bytes, stamp: str, facts: Any, pixels: bytes = b"") -> None:
        line = json.dumps([stamp, len(pixels), facts]).encode()
        try:
            write_atomically(Path(self._path(entry)), line + b"\n" + pixels)
        except OSError as error:
            raise self._unwritable(error) from None

    def remembered(self, key: object, files: list[str], read: Callable[[], Any]) -> Any:
        entry, stamp = entry_name(key), self.stamp(files)
        facts = self.facts(entry, stamp)
        if facts is None:
            facts = read()
            self.store(entry, stamp, facts)
        return facts

    def read_into(self, entry: bytes, content: bytes, pixels: np.ndarray) -> None:
        """Fill `pixels` [inputs, views, 3, size, size] with exactly those that `content` stands for."""
        path = Path(self._path(entry))
        try:
            with path.open("rb") as file:
                file.readline()
                file.readinto(pixels.data)
            if content_hash(pixels) == content:
                return
            path.unlink()
        except FileNotFoundError:
            pass
        cause = f"{self._folder.root} or its cache changed while it was in use."
        raise InputError("data_changed", cause, "Run it again, once the folder is as it should be.")

    def drop_unused(self) -> None:
        """Forget the pixels of cases that the folder no longer lists: a patient who withdrew, say."""
        with os.scandir(self.directory) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and bytes.fromhex(entry.name) not in self._used:
                    Path(entry).unlink(missing_ok=True)
        self._used.clear()

    def _path(self, entry: bytes) -> str:
        return f"{self.directory}/{entry.hex()}"

    def _unwritable(self, error: OSError) -> "CacheError":
        cause = f"Cannot write to the cache {self.directory.parent}: {error.strerror}."
        if is_disk_full(error):
            return CacheError("disk_full", cause, ROOM_REMEDY)
        return CacheError("cache_unwritable", cause, "Check its permissions, or choose another state folder.")


class CacheError(InputError):
    """The fault of no single case."""
