"""The files of a source, whether it is one file, a folder or a zip. A zip is never unpacked to disk."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path, PureWindowsPath
from typing import IO

from wardround.errors import ImageError
from wardround.imaging.limits import MAX_FILES, MAX_SOURCE_BYTES

MAX_ZIP_RATIO = 200
# Small synthetic images and masks do pack tighter than MAX_ZIP_RATIO, and cost nothing to read.
ZIP_RATIO_FROM_BYTES = 128 << 20
MAX_ZIP_INDEX_BYTES = 8 << 20


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    open: Callable[[], IO[bytes]]


def printable(text: object) -> str:
    """A file name or header value, with nothing in it that a terminal or a log would act on."""
    text = str(text)
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def source_name(path: Path) -> str:
    """Without its folders, which on a server are no business of the uploader."""
    return printable(path.name or path)


def damaged(name: str, reason: object) -> ImageError:
    return ImageError(
        "image_damaged",
        f"{name} is damaged or cut off: {printable(reason)[:200].rstrip('.')}.",
        "Copy or export it again.",
    )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file in whatever a parser raises: on bad bytes they raise nearly every kind of error."""
    try:
        yield
    except (ImageError, ImportError, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise ImageError(
            "image_missing", f"Cannot open {name}: {error.strerror}.", "Check the path and its permissions."
        ) from None
    except Exception as error:
        raise damaged(name, " ".join(str(error).split()) or type(error).__name__) from error


@contextmanager
def open_entries(path: Path) -> Iterator[list[Entry]]:
    """The files in `path`, in a stable order. They can be opened until the block ends."""
    name = source_name(path)
    with reading(name):
        if not path.is_file():
            yield _folder_entries(path, name)
            return
        with _ZipIndexGuard(path, name) as file:
            if file.read(4) != b"PK\x03\x04":
                yield [file_entry(path, name)]
                return
            with zipfile.ZipFile(file) as archive:
                file.index_is_read = True
                yield _zip_entries(archive, name, path.stat().st_size)


class _ZipIndexGuard(io.BufferedReader):
    """`ZipFile` takes in a whole index with one read, and parses it before anyone can count its entries."""

    def __init__(self, path: Path, source: str) -> None:
        super().__init__(io.FileIO(path))
        self.source = source
        self.index_is_read = False

    def read(self, size: int | None = -1) -> bytes:
        if not self.index_is_read and (size or 0) > MAX_ZIP_INDEX_BYTES:
            raise _too_many_files(self.source)
        return super().read(size)


def file_entry(path: Path, name: str | None = None) -> Entry:
    return Entry(name or source_name(path), path.stat().st_size, lambda: path.open("rb"))


def _folder_entries(folder: Path, name: str) -> list[Entry]:
    def stop(error: OSError) -> None:
        raise error

    entries = []
    seen = 0
    for parent, _, files in os.walk(folder, onerror=stop):
        seen += len(files)
        if seen > MAX_FILES:
            raise _too_many_files(name)
        directory = Path(parent)
        below = directory.relative_to(folder).parts
        for file in files:
            path = directory / file
            # Opening a pipe or a device could wait for ever.
            if path.is_file():
                entries.append(((*below, file), file_entry(path, printable("/".join([name, *below, file])))))
    return [entry for _, entry in sorted(entries, key=itemgetter(0))]


def _zip_entries(archive: zipfile.ZipFile, name: str, packed_bytes: int) -> list[Entry]:
    members = archive.infolist()
    if len(members) > MAX_FILES:
        raise _too_many_files(name)
    unpacked_bytes = sum(member.file_size for member in members)
    if unpacked_bytes > min(MAX_SOURCE_BYTES, max(ZIP_RATIO_FROM_BYTES, MAX_ZIP_RATIO * packed_bytes)):
        raise ImageError(
            "zip_too_large",
            f"{name} would unpack from {packed_bytes:,} to {unpacked_bytes:,} bytes; "
            f"the limit is {MAX_SOURCE_BYTES >> 30} GiB and {MAX_ZIP_RATIO} times its size.",
            "Zip only the series that is needed.",
        )
    for member in members:
        _require_plain_member(member, name)
    return [
        Entry(f"{name}/{printable(member.filename)}", member.file_size, partial(archive.open, member))
        for member in sorted(members, key=lambda member: member.filename)
        if not member.is_dir()
    ]


def _require_plain_member(member: zipfile.ZipInfo, name: str) -> None:
    path = PureWindowsPath(member.filename)  # Splits at both kinds of slash.
    if path.anchor or ".." in path.parts:
        raise ImageError(
            "zip_unsafe",
            f"{name} has an entry that leaves its folder: {printable(member.filename)[:200]}.",
            "Zip the folder of the series again.",
        )
    # `zipfile` unpacks bzip2 and LZMA without a bound on memory.
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ImageError(
            "zip_unsupported",
            f"{name} has a password, or a compression other than deflate.",
            "Unpack it, and give the folder or an ordinary zip of it.",
        )


def _too_many_files(name: str) -> ImageError:
    return ImageError(
        "too_many_files", f"{name} holds over {MAX_FILES:,} files.", "Give the folder or zip of one case."
    )
