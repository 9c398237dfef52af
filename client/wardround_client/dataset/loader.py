"""Turns a row into cached pixels."""

from dataclasses import dataclass
from pathlib import Path

from wardround.cases.listing import Listing
from wardround.cases.rows import Row
from wardround.imaging.prepare import prepare_case
from wardround.imaging.reader import b_value_file
from wardround.protocol.study import Study
from wardround_client.dataset.cache import Cache, content_hash, entry_name


@dataclass(frozen=True, slots=True)
class Loaded:
    path: str
    entry: bytes
    content: bytes
    patient_id: str | None
    notes: list[str]


class Loader:
    def __init__(self, listing: Listing, study: Study, cache: Path) -> None:
        self._listing, self._study = listing, study
        self.cache = Cache(cache, listing.folder, study)
        self._rules_key = sorted((name, rule.model_dump_json()) for name, rule in listing.settings.series.items())

    def load(self, row: Row) -> Loaded:
        """Decodes only when a file or a rule has changed. Raises InputError for a row that cannot be used."""
        folder = self._listing.folder
        paths = [folder.find(path) for path in row.paths]
        examination = self._listing.examination(row, self.cache)
        entry = entry_name(paths, row.record, self._rules_key, *row.picks)
        files = [file for path in (*examination, *paths) for file in folder.files(path)]
        stamp = self.cache.stamp([*files, *(map(b_value_file, paths) if self._rules_key or row.picks else ())])
        facts = self.cache.facts(entry, stamp)
        if facts is None:
            found = self._listing.case(row)
            with found.opened() as sources:
                case = prepare_case(self._study, sources, found.mask, found.rules)
            facts = [content_hash(case.pixels).hex(), case.patient_id, list(case.notes)]
            self.cache.store(entry, stamp, facts, case.pixels.tobytes())
        content, patient_id, notes = facts
        return Loaded(row.shown if row.record else paths[0], entry, bytes.fromhex(content), patient_id, notes)
