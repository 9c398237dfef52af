"""Turns a row into cached pixels."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from wardround.errors import ImageError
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
        if not examination:
            return prepare_case(
                self._study, dict(zip(self._study.inputs, sources, strict=True)), mask, self._rules
            )
        # An export may mix examinations in one directory, so the reader gets a folder with this one alone.
        with tempfile.TemporaryDirectory(dir=self.cache.directory, prefix=".") as gathered:
            try:
                for index, file in enumerate(examination):
                    shutil.copyfile(self._folder.full(file), Path(gathered, f"{index}-{Path(file).name}"))
                return prepare_case(
                    self._study, dict.fromkeys(self._study.inputs, Path(gathered)), mask, self._rules
                )
            except ImageError as error:
                cause = error.cause.replace(gathered, "the examination").replace(
                    Path(gathered).name, "the examination"
                )
                raise ImageError(error.code, cause, error.remedy) from None
