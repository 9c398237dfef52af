"""Writes that a crash leaves either whole or absent."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from wardround.errors import InputError

StrPath = str | os.PathLike[str]

PARTIAL = ".partial-"


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to fill, which replaces `path` in one step if nothing is raised. Only its owner can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=PARTIAL)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    _outlast_power_cut(path.parent)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which becomes `folder` in one step if nothing is raised."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=PARTIAL) as scratch:
        partial = Path(scratch) / "folder"
        partial.mkdir()
        yield partial
        partial.rename(folder)
    _outlast_power_cut(folder.parent)


def share_file(source: Path, target: Path) -> None:
    """Gives a file that never changes a second name, or copies it on a disk that cannot."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        write_atomically(target, source.read_bytes())
    _outlast_power_cut(target.parent)


@contextmanager
def new_folder(folder: StrPath) -> Iterator[Path]:
    """As `atomic_folder`, for one that a user has named."""
    path = Path(folder).expanduser().absolute()
    try:
        # The renaming would find this out too, but only after all the work.
        if path.exists() and any(path.iterdir()):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        with atomic_folder(path) as partial:
            yield partial
    except OSError as error:
        cause = f"Cannot write the folder {folder}: {error.strerror}."
        raise InputError("folder_unusable", cause, "Name a new or empty folder with --to.") from None


def _outlast_power_cut(folder: Path) -> None:
    """A new name is on the disk only once its folder is. Some network shares refuse the call."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_line(path: Path) -> str | None:
    """What a one-line file holds, or None if it is absent or another user's."""
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return None
