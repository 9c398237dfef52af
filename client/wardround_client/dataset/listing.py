"""What a folder says that it holds, from its sheet or its class folders. Reads no pixels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.labels import MAX_LABELS, label_key
from wardround.protocol.study import Study
from wardround_client.dataset.class_folders import class_folders, class_rows
from wardround_client.dataset.columns import find_header
from wardround_client.dataset.folder import Folder, visible
from wardround_client.dataset.records import Problem, Row
from wardround_client.dataset.settings import SETTINGS_FILE, DomainSettings, read_settings
from wardround_client.dataset.sheet import sheet_rows

_SHEET = re.compile(r".+\.(csv|tsv|xlsx|xlsm|xls|ods)|labels?\.txt", re.I)
_USUAL_SHEET = re.compile(r"labels?(\.\w+)+", re.I)
_VALID_LABEL = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}")


@dataclass(frozen=True)
class Listing:
    """Rows are read again on each pass, so that a long sheet is never held as objects."""

    folder: Folder
    settings: DomainSettings
    sheet: Path | None
    columns: dict[str, str]  # the sheet's own name for each role
    typed_rows: Callable[[], Iterator[Row | Problem]]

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
        for name, rows in sorted(spellings.items(), key=lambda item: item[::-1], reverse=True):
            counts[names.setdefault(label_key(name), name)] += rows
        if len(counts) > MAX_LABELS:
            raise InputError(
                "too_many_labels",
                f"{self.sheet or self.folder.root} has {len(counts):,} labels; a study takes {MAX_LABELS}.",
                "Check that the label column, or each folder's name, is a class and not free text or an id.",
            )
        return total, dict(sorted(counts.items()))

    def _labelled(self, row: Row) -> Row | Problem:
        typed = " ".join(unicodedata.normalize("NFC", row.label).split())
        name = self.settings.study_name(typed)
        if name is None:
            cause, remedy = f'{SETTINGS_FILE} ignores the label "{typed}".', "Nothing to do."
            return Problem("ignored", row.number, row.shown, cause, remedy, left_out=1)
        if not _VALID_LABEL.fullmatch(name):
            cause = "The label is over 200 characters, or not plain text." if name else "The label is empty."
            remedy = f'Give it one. To skip rows that await a label, put ignore = [""] in {SETTINGS_FILE}.'
            return Problem("no_label", row.number, row.shown, cause, remedy, left_out=1)
        return row if name == row.label else replace(row, label=name)


def open_listing(root: Path, study: Study) -> Listing:
    files = [path for path in visible(root) if not path.is_dir()]
    settings = read_settings(next((path for path in files if _is_settings(path)), None), study)
    folder = Folder(root, settings.linked_folders)
    sheet = _find_sheet(folder, files, settings)
    if sheet is None:
        return Listing(folder, settings, None, {}, partial(class_rows, folder, class_folders(folder), study))
    header = find_header(sheet, study, settings)
    columns = {role: header.names[at].strip() for role, at in header.columns.items()}
    return Listing(folder, settings, sheet, columns, partial(sheet_rows, header, study))


def is_described(root: Path) -> bool:
    """Whether a folder has a label sheet under the usual name, or settings, and so is one domain."""
    return any(_is_settings(path) or _USUAL_SHEET.fullmatch(path.name) for path in visible(root))


def _is_settings(path: Path) -> bool:
    return path.name.lower().removesuffix(".txt") == SETTINGS_FILE  # Notepad adds .txt, and Explorer hides it.


def _find_sheet(folder: Folder, files: list[Path], settings: DomainSettings) -> Path | None:
    if settings.sheet is False:
        return None
    if settings.sheet:
        return folder.root / folder.find(settings.sheet)
    sheets = [path for path in files if _SHEET.fullmatch(path.name.replace(".csv.txt", ".csv"))]
    sheets = [path for path in sheets if _USUAL_SHEET.fullmatch(path.name)] or sheets
    if len(sheets) > 1:
        raise InputError(
            "sheet_ambiguous",
            f"{folder.root} has several label sheets: {', '.join(path.name for path in sheets[:10])}.",
            f'Keep one, or choose in {SETTINGS_FILE}: sheet = "{sheets[0].name}".',
        )
    return sheets[0] if sheets else None
