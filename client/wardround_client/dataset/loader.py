"""Turns a row into cached pixels."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from wardround.imaging.prepare import PreparedCase, prepare_case
from wardround.protocol.study import Study
from wardround_client.dataset.cache import Cache, content_hash, entry_name
from wardround_client.dataset.listing import Listing
from wardround_client.dataset.pacs import Export
from wardround_client.dataset.records import Row


@dataclass(frozen=True)
class Loaded:
    path: str
    entry: bytes
    content: bytes
    patient_id: str | None
    notes: list[str]


class Loader:
    def __init__(self, listing: Listing, study: Study, cache: Path) -> None:
        self._folder, self._rules = listing.folder, listing.settings.series
        self._study = study
        self.cache = Cache(cache, listing.folder, study)
        self._rules_key = sorted((name, rule.model_dump_json()) for name, rule in self._rules.items())
        self._export: Export | None = None

    def load(self, row: Row) -> Loaded:
        """Decodes only when a file or a rule has changed. Raises InputError for a row that cannot be used."""
        paths = [self._folder.find(path) for path in row.paths]
        examination = self.examination(row)
        files = [file for path in (*examination, *paths) for file in self._folder.files(path)]
        entry = entry_name(paths, row.record, self._rules_key)
        stamp = self.cache.stamp(files)
        if (facts := self.cache.facts(entry, stamp)) is None:
            case = self._prepare(paths, examination)
            facts = [content_hash(case.pixels).hex(), case.patient_id, list(case.notes)]
            self.cache.store(entry, stamp, facts, case.pixels.tobytes())
        content, patient_id, notes = facts
        return Loaded(row.shown if row.record else paths[0], entry, bytes.fromhex(content), patient_id, notes)

    def examination(self, row: Row) -> list[str]:
        """The files that a row names by accession number or study UID."""
        if row.record is None:
            return []
        keyword, value = row.record
        self._export = self._export or Export(self._folder, self.cache, keyword)
        return self._export.files(value)

    def _prepare(self, paths: list[str], examination: list[str]) -> PreparedCase:
        sources = [Path(self._folder.full(path)) for path in paths]
        mask = sources.pop() if self._study.mask else None
        with ExitStack() as stack:
            if examination:
                sources = [stack.enter_context(self._gathered(examination))] * len(self._study.inputs)
            inputs = dict(zip(self._study.inputs, sources, strict=True))
            return prepare_case(self._study, inputs, mask, self._rules)

    @contextmanager
    def _gathered(self, files: list[str]) -> Iterator[Path]:
        """An export may mix examinations in one directory, so the reader gets links to this one alone."""
        with tempfile.TemporaryDirectory() as scratch:
            gathered = Path(scratch, "examination")
            for file in files:
                (gathered / file).parent.mkdir(parents=True, exist_ok=True)
                (gathered / file).symlink_to(self._folder.full(file))
            yield gathered
