"""What a folder says that it holds, from its sheet or its class folders. Reads no pixels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wardround.cases.class_folders import class_folders, class_rows
from wardround.cases.dicom_index import Examinations, HeaderCache
from wardround.cases.folder import Folder, visible
from wardround.cases.patterns import bids_settings, is_bids
from wardround.cases.rows import NO_VALUE, Problem, Row, as_whole_number
from wardround.cases.settings import SETTINGS_FILE, DomainSettings, is_settings, read_settings
from wardround.cases.sheet import Sheet
from wardround.cases.sources import CaseFiles, Selection, Source, remote
from wardround.errors import InputError
from wardround.imaging.series_rules import with_picks
from wardround.protocol.labels import MAX_LABELS, NewLabel, label_key
from wardround.protocol.study import Study

_SHEET = re.compile(r".+\.(csv|tsv|xlsx|xlsm|xls|ods)|labels?\.txt", re.I)
_USUAL_SHEET = re.compile(r"labels?(\.\w+)+", re.I)
_VALID_LABEL = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}")


class Listing:
    """A folder's rows, and their files. Rows are read again on each pass, so a long sheet is never held as objects."""

    def __init__(self, folder: Folder, study: Study, settings: DomainSettings, sheet: Sheet | None) -> None:
        self.folder, self.study, self.settings, self.sheet = folder, study, settings, sheet
        self._classes = [] if sheet else class_folders(folder)
        self._examinations: Examinations | None = None
        self.expect(study.labels)
        self.carry([each.column for each in study.subgroups])

    def expect(self, labels: Sequence[NewLabel]) -> None:
        """The study's labels tell whether "1.0" is "1", and whether "NA" is a class or an empty cell."""
        self._known = {key for label in labels for key in label.keys}
        self._by_number = {as_whole_number(key): label.name for label in labels for key in label.keys}

    def carry(self, columns: Sequence[str]) -> None:
        """Has each row bring its cells in these other `columns`. The folder is `lacking` some of them."""
        self.traits = tuple(columns)
        self.lacking = self.sheet.carry(columns) if self.sheet else list(columns)

    def typed_rows(self) -> Iterator[Row | Problem]:
        return self.sheet.rows(self.folder) if self.sheet else class_rows(self.folder, self._classes, self.study)

    def rows(self) -> Iterator[Row | Problem]:
        """With labels under the study's names."""
        for row in self.typed_rows():
            yield self._labelled(row) if isinstance(row, Row) else row

    def count(self) -> tuple[int, dict[str, int]]:
        """How many items `rows` yields, and the rows of each label under its commonest spelling."""
        spellings: Counter[str] = Counter()
        total = 0
        for row in self.rows():
            total += 1
            if isinstance(row, Row):
                spellings[row.label] += 1
        names: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for name in sorted(spellings, key=lambda name: (name == as_whole_number(name), spellings[name], name))[::-1]:
            counts[names.setdefault(as_whole_number(label_key(name)), name)] += spellings[name]
        if len(counts) > MAX_LABELS:
            place = self.sheet.path if self.sheet else self.folder.root
            raise InputError(
                "too_many_labels",
                f"{place} has {len(counts):,} labels; a study takes {MAX_LABELS}.",
                "Check that the label column, or each folder's name, is a class and not free text or an id.",
            )
        return total, dict(sorted(counts.items()))

    def examination(self, row: Row, cache: HeaderCache | None = None) -> list[str]:
        """The files that a row names by accession number or study UID."""
        if row.record is None:
            return []
        keyword, value = row.record
        self._examinations = self._examinations or Examinations(self.folder, keyword, cache)
        return self._examinations.files(value)

    def case(self, row: Row) -> CaseFiles:
        """Raises InputError for a row that leads to no file."""
        inputs, typed = self.study.inputs, list(row.paths)
        mask = self._path(typed.pop()) if self.study.mask else None
        rules = with_picks(self.settings.series, inputs, dict(row.picks))
        picked = "".join(f", {name} = {value}" for name, value in row.picks)  # Rows may share their files.
        if row.record:
            examination = Selection(tuple(self.folder.as_given / file for file in self.examination(row)))
            return CaseFiles(row.shown + picked, dict.fromkeys(inputs, examination), mask, rules)
        sources = dict(zip(inputs, map(self._source, typed), strict=True))
        return CaseFiles(" + ".join(map(str, sources.values())) + picked, sources, mask, rules)

    def _source(self, typed: str) -> Source:
        return self._path(typed) if self.folder.confined else remote(typed) or self._path(typed)

    def _path(self, typed: str) -> Path:
        return self.folder.as_given / self.folder.find(typed)

    def _labelled(self, row: Row) -> Row | Problem:
        typed = " ".join(unicodedata.normalize("NFC", row.label).split())
        name = self.settings.study_name(typed)
        key = label_key(name or "")
        if name == typed and key in NO_VALUE and key not in {*self._known, *self.settings.labels} and self.sheet:
            name = self.settings.study_name("")
        elif name and key not in self._known:
            name = self._by_number.get(as_whole_number(key), name)
        if name is None:
            cause, remedy = f'{SETTINGS_FILE} ignores the label "{typed}".', "Nothing to do."
            return Problem("ignored", row.number, row.shown, cause, remedy, left_out=1)
        if not _VALID_LABEL.fullmatch(name):
            cause = "The label is over 200 characters, or not plain text." if name else "The label is empty."
            if typed and not name:
                cause = f'The label is "{typed}", which stands for an empty cell unless the study lists it as a class.'
            remedy = f'Give it one. To skip rows that await a label, put ignore = [""] in {SETTINGS_FILE}.'
            return Problem("no_label", row.number, row.shown, cause, remedy, left_out=1)
        return row if name == row.label else replace(row, label=name)


def open_listing(root: Path, study: Study) -> Listing:
    """A site's labelled folder."""
    settings = read_settings(root, study)
    folder = Folder(root, settings.linked_folders)
    path = _find_sheet(folder, [path for path in visible(root) if not path.is_dir()], settings)
    if path is None and (settings.paths or settings.row_picks):
        cause = f"{SETTINGS_FILE} names a column in braces, and {root} has no label sheet."
        raise InputError("sheet_missing", cause, "Add labels.csv with that column.")
    return Listing(folder, study, settings, _open(path, folder, study, settings, labelled=True) if path else None)


def open_sheet(path: Path, study: Study) -> Listing:
    """A user's own sheet of cases to predict: any label sheet, or one with no labels. It may lead out of its folder."""
    settings = read_settings(path.parent, study) if path.is_file() else DomainSettings()
    folder = Folder(path.parent, confined=False)
    try:
        # Labels tell the header from a title, and the worksheet from its neighbours.
        sheet = _open(path, folder, study, settings, labelled=True)
        sheet.ignore_labels()
    except InputError:
        sheet = _open(path, folder, study, settings, labelled=False)
    return Listing(folder, study, settings, sheet)


def _open(path: Path, folder: Folder, study: Study, settings: DomainSettings, labelled: bool) -> Sheet:
    """A BIDS folder's sheet needs no paths. Nor need a sheet to predict follow the patterns of the label sheet."""
    if not labelled and settings.paths:
        with suppress(InputError):
            return Sheet(path, study, settings.model_copy(update={"paths": {}}), labelled)
    try:
        return Sheet(path, study, settings, labelled)
    except InputError:
        if not is_bids(path):
            raise
    return Sheet(path, study, bids_settings(folder, study, settings), labelled)


def is_described(root: Path) -> bool:
    """Whether a folder has a label sheet under the usual name, or settings, and so is one domain."""
    return any(is_settings(path) or _USUAL_SHEET.fullmatch(path.name) or is_bids(path) for path in visible(root))


def _find_sheet(folder: Folder, files: list[Path], settings: DomainSettings) -> Path | None:
    if settings.sheet is False:
        return None
    if settings.sheet:
        return folder.root / folder.find(settings.sheet)
    sheets = [path for path in files if _SHEET.fullmatch(path.name.replace(".csv.txt", ".csv"))]
    sheets = [path for path in sheets if _USUAL_SHEET.fullmatch(path.name)] or list(filter(is_bids, sheets)) or sheets
    if len(sheets) > 1:
        raise InputError(
            "sheet_ambiguous",
            f"{folder.root} has several label sheets: {', '.join(path.name for path in sheets[:10])}.",
            f'Keep one, or choose in {SETTINGS_FILE}: sheet = "{sheets[0].name}".',
        )
    return sheets[0] if sheets else None
