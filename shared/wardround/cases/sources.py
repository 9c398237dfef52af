"""Where a case's images are, and how they become paths that the reader takes."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from wardround.errors import InputError
from wardround.imaging.series_rules import SeriesRule

_PACS = "pacs:"
_UID = r"[0-9]+(?:\.[0-9]+)+"


@dataclass(frozen=True)
class Selection:
    """The DICOM files of one series or examination, which may lie among others."""

    files: tuple[Path, ...]

    @property
    def folder(self) -> Path:
        return Path(os.path.commonpath([file.parent for file in self.files]))

    def linked_in(self, scratch: Path) -> Path:
        """A folder with these files alone, under their own names, which the reader's errors quote."""
        own = self.folder
        linked = scratch / (own.resolve().name or "series")
        for file in self.files:
            link = linked / file.relative_to(own)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
        return linked


@dataclass(frozen=True)
class Remote:
    """A series in the PACS, or one instance of it."""

    study_uid: str
    series_uid: str
    instance_uid: str | None

    def __str__(self) -> str:
        return _PACS + "/".join(filter(None, (self.study_uid, self.series_uid, self.instance_uid)))


Source = Path | Selection | Remote


@dataclass(frozen=True)
class CaseFiles:
    """A source for each input, and the rules that pick within them. One with a `refusal` has no sources."""

    name: str
    sources: Mapping[str, Source] = field(default_factory=dict)
    mask: Path | None = None
    rules: Mapping[str, SeriesRule] = field(default_factory=dict)
    refusal: InputError | None = None

    @property
    def is_remote(self) -> bool:
        return any(isinstance(source, Remote) for source in self.sources.values())

    @contextmanager
    def opened(
        self, scratch: Path | None = None, fetch: Callable[[Remote, Path], Path] | None = None
    ) -> Iterator[dict[str, Path]]:
        """A path for each input, which lasts until the block ends. `fetch` brings a series from the PACS."""
        paths = {name: source for name, source in self.sources.items() if isinstance(source, Path)}
        if len(paths) == len(self.sources):
            yield paths
            return
        with tempfile.TemporaryDirectory(dir=scratch) as own:
            for name, source in self.sources.items():
                folder = Path(own, name)
                folder.mkdir()
                if isinstance(source, Selection):
                    paths[name] = source.linked_in(folder)
                elif isinstance(source, Remote):
                    if fetch is None:
                        raise InputError("pacs_url_invalid", f"No PACS is named for {source}.", "Give its address.")
                    paths[name] = fetch(source, folder)
            yield paths


def remote(text: str) -> Remote | None:
    """None when `text` is a path."""
    if not text.lower().startswith(_PACS):
        return None
    uids = re.fullmatch(rf"({_UID})/({_UID})(?:/({_UID}))?", text[len(_PACS) :].strip())
    if not uids:
        remedy = f"Write {_PACS}STUDY_UID/SERIES_UID, and add /INSTANCE_UID for one image of the series."
        raise InputError("pacs_series_invalid", f"{text} names no series.", remedy)
    return Remote(*uids.groups())
