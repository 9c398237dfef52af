"""A folder's files, and the one that a typed path means."""

# pathlib is several times slower, and interns every name that it sees, which adds up over a large folder.
# ruff: noqa: PTH110, PTH112, PTH113, PTH114, PTH206

import os
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path

from natsort import natsorted

from wardround.cases.rows import as_whole_number
from wardround.errors import InputError
from wardround.imaging.formats import looks_like_image

_CLUTTER = re.compile(r"\.|~\$|(__MACOSX|@eaDir|\$RECYCLE\.BIN|lost\+found|Thumbs\.db|desktop\.ini)$", re.I)
_IMAGE_SUFFIX = re.compile(r"\.(nii(\.gz)?|dcm|dicom|ima|zip|jpe?g|png|tiff?|bmp|(seg\.)?nrrd|mha|webp)$", re.I)
# As in `SIDE_FORMATS`: such a file gives way to another of the same name.
SIDE_SUFFIXES = (".nrrd", ".mha", ".webp")
# A star never cuts a number in two, so "sub-1*" does not find "sub-12".
_STAR = r"(?<!\d(?=\d)).*(?<!\d(?=\d))"
_ABSOLUTE = re.compile(r"[A-Za-z]:/|/|~/|file:/")
MAX_PATH_LENGTH = 1024
MAX_STARS = 8
_CACHED_DIRECTORIES = 64


def is_clutter(name: str) -> bool:
    """Whether an operating system or an office program left this behind."""
    return bool(_CLUTTER.match(name))


def stem(name: str) -> str:
    """`name` without an image's suffix."""
    return _IMAGE_SUFFIX.sub("", name)


def visible(directory: Path) -> list[Path]:
    """What a person sees in a directory, in natural order."""
    try:
        return natsorted((path for path in directory.iterdir() if not is_clutter(path.name)), key=_sort_name)
    except OSError as error:
        raise InputError(
            "folder_missing",
            f"Cannot open the folder {directory}: {error.strerror}.",
            "Check the path, and that this user may read it.",
        ) from None


def _sort_name(path: Path) -> tuple[str, str]:
    return path.name.casefold(), path.name


def _fold(name: str) -> str:
    # Windows ignores letter case, and macOS stores accents apart from their letters.
    # Names on disk are UTF-8, even where the locale says otherwise.
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="replace")).casefold()


class Folder:
    """Paths go in and out as text, relative to `root`, with forward slashes.

    A site's folder is `confined`: no path or link leads out of it, but to `linked_folders`.
    """

    def __init__(self, root: Path, linked_folders: Iterable[str] = (), confined: bool = True) -> None:
        self.as_given, self.root, self.confined = root, root.resolve(), confined
        self._allowed = tuple(f"{(self.root / path).resolve()}{os.sep}" for path in (".", *linked_folders))
        self._spellings = lru_cache(maxsize=_CACHED_DIRECTORIES)(self._list_spellings)
        self._directories = lru_cache(maxsize=_CACHED_DIRECTORIES)(self._list_directories)

    def full(self, path: str) -> str:
        return f"{self.root}/{path}"

    def find(self, typed: str) -> str:
        """The one file or folder that `typed` means, in spite of letter case or a missing suffix."""
        text = typed.replace("\\", "/")
        if "\0" in text or len(text) > MAX_PATH_LENGTH or text.count("*") > MAX_STARS:
            raise InputError("missing", f'"{typed[:60]}" is no file name.', "Correct the row.")
        if not self.confined and os.path.exists(self.root / text):
            return text
        if _ABSOLUTE.match(text):
            found = self._from_absolute(text)
        else:
            parts = os.path.normpath(text).split(os.sep)
            if parts[0] in ("..", "."):
                raise _outside(typed)
            found = self._from_relative(parts)
        if not found:
            remedy = "Correct the row, or put the file there. Paths start at the folder that holds the sheet."
            raise InputError("missing", f"There is no file {typed}.", remedy)
        if len(found) > 1:
            cause = f"{typed} could be {' or '.join(sorted(found)[:3])}."
            raise InputError(
                "ambiguous_path", cause, "Give the whole path with its suffix, or a pattern that fits one file."
            )
        self._require_inside(found[0])
        return found[0]

    def has(self, typed: str) -> bool:
        try:
            return bool(self.find(typed))
        except InputError:
            return False

    def is_image(self, path: str) -> bool:
        """By its name or its first bytes, so that a damaged image is still accounted for."""
        if path.upper().rpartition("/")[2] == "DICOMDIR":
            return False
        return stem(path) != path or looks_like_image(Path(self.full(path)))

    def files(self, path: str) -> list[str]:
        """The file `path`, or every file below it."""
        is_folder = os.path.isdir(self.full(path))
        found = [file for _, files in self.walk(path) for file in files] if is_folder else [path]
        for file in found:
            if os.path.islink(self.full(file)):
                self._require_inside(file)
        return found

    def walk(
        self, path: str = "", skip: Container[str] = (), closed: list[str] | None = None
    ) -> Iterator[tuple[str, list[str]]]:
        """Each directory from `path` down, once, with its files. Those that this user may not open go to `closed`."""
        pending, seen = [path], set()
        while pending:
            directory = pending.pop()
            real = os.path.realpath(self.full(directory)) + os.sep
            if real in seen or directory in skip or not self._is_inside(real):
                continue
            seen.add(real)
            if os.access(real, os.R_OK | os.X_OK):
                directories, files = self.children(directory)
                yield directory, files
                pending += reversed(directories)
            elif closed is not None:
                closed.append(directory)

    def children(self, directory: str) -> tuple[list[str], list[str]]:
        """The directories and the files in `directory`."""
        directories: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(self.full(directory)) as entries:
                for entry in entries:
                    path = f"{directory}/{entry.name}" if directory else entry.name
                    if is_clutter(entry.name):
                        continue
                    if os.path.isdir(entry):
                        directories.append(path)
                    elif os.path.isfile(entry) or not os.path.exists(entry):  # A broken link counts; a pipe not.
                        files.append(path)
        except OSError as error:
            cause = f"Cannot open the folder {self.full(directory)}: {error.strerror}."
            raise InputError("unreadable", cause, "Let this user read it, or move it away.") from None
        return sorted(directories), sorted(files)

    def _from_absolute(self, text: str) -> list[str]:
        """A path on this machine must lie inside. One from elsewhere counts by its longest known end."""
        if not text.startswith("//") and os.path.lexists(text):
            for spelling in (os.path.normpath(text), os.path.realpath(text)):
                if spelling.startswith(self._allowed):
                    return [os.path.relpath(spelling, self.root)]
            raise _outside(text)
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if ".." not in parts:
            for start in range(len(parts)):
                found = self._match(parts[start:])
                if found:
                    return found
        raise _outside(text)

    def _from_relative(self, parts: list[str]) -> list[str]:
        found, first = self._match(parts), _fold(parts[0])
        if len(parts) > 1:
            return found or (self._match(parts[1:]) if first == _fold(self.root.name) else [])
        if _is_sure(found, first):
            return found
        below = _fitting(self._one_level_down, first)
        return below if _is_sure(below, first) else found or below

    def _match(self, parts: list[str]) -> list[str]:
        """`*` stands for any part of a name, and `**` for any folders in between."""
        if os.path.exists(self.full("/".join(parts))):
            return ["/".join(parts)]
        found = [""]
        for part in parts:
            if part == "**":
                found = [path for parent in found for path in self._directories(parent)]
            else:
                found = [path for parent in found for path in _fitting(self._spellings(parent), _fold(part))]
        return [path for path in dict.fromkeys(found) if path]

    def _list_directories(self, path: str) -> list[str]:
        return [directory for directory, _ in self.walk(path)] if os.path.isdir(self.full(path)) else []

    def _list_spellings(self, directory: str) -> dict[str, list[str]]:
        if not os.path.isdir(self.full(directory)):
            return {}
        return _by_spelling(path for paths in self.children(directory) for path in paths)

    @cached_property
    def _one_level_down(self) -> dict[str, list[str]]:
        """Sheets often give a bare name for a file in `images/`."""
        directories, _ = self.children("")
        return _by_spelling(path for each in directories for paths in self.children(each) for path in paths)

    def _is_inside(self, real: str) -> bool:
        return not self.confined or (real + os.sep).startswith(self._allowed)

    def _require_inside(self, path: str) -> None:
        target = os.path.realpath(self.full(path))
        if not self._is_inside(target):
            raise InputError(
                "outside_folder",
                f"{path} is a link to {target}, outside the folder.",
                'Copy the file in, or allow its folder in domain.toml: linked_folders = ["/path"].',
            )


def _by_spelling(paths: Iterable[str]) -> dict[str, list[str]]:
    """Paths by their names, with and without a suffix. A less sure spelling counts only if it means no other."""
    sure: dict[str, list[str]] = {}
    less_sure: dict[str, list[str]] = {}
    for path in paths:
        name = _fold(path.rpartition("/")[2])
        bare = stem(name)
        sure.setdefault(name, []).append(path)
        if bare != name:
            (less_sure if name.endswith(SIDE_SUFFIXES) else sure).setdefault(bare, []).append(path)
        if bare.startswith("0") and bare.isdecimal():  # A spreadsheet drops leading zeros.
            less_sure.setdefault(bare.lstrip("0") or "0", []).append(path)
    return less_sure | sure


def _is_sure(paths: list[str], spelling: str) -> bool:
    names = (_fold(path.rpartition("/")[2]) for path in paths)
    return any(name == spelling or (stem(name) == spelling and not name.endswith(SIDE_SUFFIXES)) for name in names)


def _fitting(spellings: dict[str, list[str]], name: str) -> list[str]:
    if "*" not in name:
        return spellings.get(name) or spellings.get(as_whole_number(name), [])
    pieces = name.split("*")
    longest, regex = max(pieces, key=len), re.compile(_STAR.join(map(re.escape, pieces)))
    # Testing for the longest piece first keeps a folder of many thousands quick.
    fitting = (each for each in spellings if longest in each and regex.fullmatch(each))
    return list(dict.fromkeys(path for each in fitting for path in spellings[each]))


def _outside(typed: str) -> InputError:
    return InputError(
        "outside_folder",
        f"{typed} does not lead to a file inside the folder.",
        "Put the file in the folder, and give its path from there.",
    )
