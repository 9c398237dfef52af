"""A sheet of cases: its header, the column for each role (an input, label, patient, split or mask), and its rows.

Cells stay text.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from wardround.cases.folder import Folder
from wardround.cases.patterns import filled
from wardround.cases.rows import NO_VALUE, SPLIT_NAMES, Problem, Row, name_key
from wardround.cases.settings import PLACEHOLDER, RECORD_KEYWORDS, SETTINGS_FILE, DomainSettings, TraitColumn
from wardround.cases.tables import Table, read_tables
from wardround.errors import InputError
from wardround.protocol.labels import label_key
from wardround.protocol.study import Study

MAX_TITLE_ROWS = 50

# What a column may be called, besides its role. A name in an earlier group beats one in a later group.
_USUAL_NAMES = {
    "path": ["path file filename filepath image imagename imagepath imagefile folder", "imageid"],
    "label": ["labels class classname diagnosis dx category"],
    "patient": ["patientid patientnumber patid subject subjectid mrn"],
    "split": ["set subset partition"],
    "mask": ["maskpath maskfile segmentation"],
    "study_uid": ["studyinstanceuid"],
    "accession": ["accessionnumber accessionno"],
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u202a\u202c\u2060\x1a"))
_QUOTED = re.compile(r"=?\"(.*)\"|'(.*)'|“(.*)”")  # Explorer's "Copy as path", and Excel's ="007"
_FORMULA_ERROR = re.compile(r"#(N/A|NV|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")
_SUMMARY = re.compile(r"((grand |sub)?totals?|summe?|count|gesamt)([ :][^./\\]*)?", re.I)
_LONG_NUMBER_EXPONENT = 11
_SCIENTIFIC = re.compile(r"[1-9](?:[.,](\d+))?[eE]\+(\d\d)")
_RULE = re.compile(r"[-=_:+|` ]*")


@dataclass(frozen=True)
class Header:
    table: Table
    number: int
    names: list[str]
    columns: dict[str, int]  # by role


class Sheet:
    """A sheet whose header has been found. One that is not `labelled` lists cases to predict."""

    def __init__(self, path: Path, study: Study, settings: DomainSettings, labelled: bool) -> None:
        self.path = path
        self._settings, self._labelled = settings, labelled
        self._files = [*study.inputs, *(["mask"] if study.mask else [])]
        self.patterns = {role: settings.paths[role] for role in self._files if role in settings.paths}
        patterns = *self.patterns.values(), *settings.row_picks.values()
        self._keys = [label_key(key) for pattern in patterns for key in PLACEHOLDER.findall(pattern)]
        self._inputs = study.inputs
        self._names = self._names_by_role()
        self._header = self._settled(self._find_header())
        self._traits: list[tuple[int | None, TraitColumn]] = []

    @property
    def columns(self) -> dict[str, str]:
        """The sheet's own name for each role."""
        return {role: self._header.names[at].strip() for role, at in self._header.columns.items()}

    def rows(self, folder: Folder) -> Iterator[Row | Problem]:
        """A row, or the problem that keeps it from being one, for each line under the header that has text."""
        header = self._header
        titles = {role: name_key(name) for role, name in self.columns.items()}
        for number, cells in header.table.lines():
            if number <= header.number or all(_RULE.fullmatch(_clean(cell)) for cell in cells if cell):
                continue
            text = {role: _cell(cells, at) for role, at in header.columns.items()}
            if all(name_key(text[role]) == title for role, title in titles.items()):
                continue  # Sheets that were pasted together repeat the header.
            yield self._row(number, cells, text, folder)

    def carry(self, names: Sequence[str]) -> list[str]:
        """From now on, each row has its cells in these columns as its `traits`. Returns those that the sheet lacks."""
        columns = [self._settings.subgroups.get(label_key(name), TraitColumn()) for name in names]
        places = [self._place_of(column.column or name) for name, column in zip(names, columns, strict=True)]
        self._traits = list(zip(places, columns, strict=True))
        return [name for name, place in zip(names, places, strict=True) if place is None]

    @property
    def titles(self) -> str:
        return _titles(self._header)

    def _place_of(self, title: str) -> int | None:
        found = [at for at, name in enumerate(self._header.names) if name_key(name) == name_key(title) and name]
        if len(found) > 1:
            cause = f'In {self.path}, columns {found[0] + 1} and {found[1] + 1} are both called "{title}".'
            raise InputError("column_ambiguous", cause, "Rename all but one.")
        return found[0] if found else None

    def ignore_labels(self) -> None:
        """Read a label sheet for its cases alone, whatever is wrong with its labels, patients and splits."""
        self._labelled = False
        self._header = self._settled(self._header)

    def _names_by_role(self) -> dict[str, list[set[str]]]:
        """The groups of names that each role answers to, the best first."""
        chosen = self._settings.columns
        roles = [*self._inputs, "label", "patient", "split", *self._files[len(self._inputs) :], *RECORD_KEYWORDS]
        if any(map(chosen.get, RECORD_KEYWORDS)) and chosen.keys().isdisjoint(self._inputs) and self._labelled:
            roles = [role for role in roles if chosen.get(role) or role not in (*self._inputs, *RECORD_KEYWORDS)]
        if self.patterns.keys() & set(self._inputs):
            roles = [role for role in roles if role not in RECORD_KEYWORDS]
        roles = [*(role for role in roles if role not in self.patterns), *self._keys]
        taken = {name_key(name) for name in chosen.values() if name}
        names = {}
        for role in roles:
            usual = _USUAL_NAMES["path"] if (role,) == self._inputs else _USUAL_NAMES.get(role, [])
            groups = [set(group.split()) - taken for group in (name_key(role), *usual)]
            if role in self._keys:
                groups.append({name_key(role)})
            choice = chosen.get(role)
            if choice:
                # The settings were written for the label sheet, and another sheet need not follow them.
                names[role] = [{name_key(choice)}, *([] if self._labelled else groups)]
            elif choice is None:
                names[role] = groups
        return names

    def _find_header(self) -> Header:
        candidates, errors = [], []
        for table in self._tables():
            try:
                candidates.append(self._likeliest_header(table))
            except InputError as error:  # A wrong delimiter makes nonsense of quotation marks.
                errors.append(error)
        whole = [header for header in candidates if not self._lacking(header)]
        if not whole:
            raise errors[0] if errors else self._no_header(candidates)
        if len(whole) > 1 and whole[0].table.worksheet:
            raise InputError(
                "sheet_ambiguous",
                f"{self.path} lists cases on several worksheets: {', '.join(str(h.table.worksheet) for h in whole)}.",
                f'Put them all on one, or choose in {SETTINGS_FILE}: worksheet = "{whole[0].table.worksheet}".',
            )
        return whole[0]

    def _tables(self) -> list[Table]:
        tables, wanted = read_tables(self.path), self._settings.worksheet
        chosen = [table for table in tables if wanted and label_key(table.worksheet or "") == label_key(wanted)]
        if wanted and not chosen and self._labelled:
            cause = f'{self.path} has no worksheet "{wanted}".'
            raise InputError("sheet_missing", cause, f"Correct `worksheet` in {SETTINGS_FILE}.")
        return chosen or tables

    def _matches(self, cells: list[str]) -> dict[str, list[int]]:
        """For each role, the columns that answer to its best group of names that any does."""
        keys = [name_key(cell[:200]) if cell else "" for cell in cells]
        matches = {}
        for role, groups in self._names.items():
            best = next((group for group in groups if not group.isdisjoint(keys)), ())
            matches[role] = [at for at, key in enumerate(keys) if key in best]
        return matches

    def _likeliest_header(self, table: Table) -> Header:
        best = Header(table, 0, [], {})
        filled = (line for line in table.lines() if any(line[1]))
        for number, cells in islice(filled, MAX_TITLE_ROWS):
            columns = {role: found[0] for role, found in self._matches(cells).items() if found}
            header = Header(table, number, cells, columns)
            if not self._lacking(header):
                return header
            best = max(best, header, key=_likeness)
        return best

    def _lacking(self, header: Header) -> list[str]:
        is_by_record = header.columns.keys() & RECORD_KEYWORDS.keys() and self.patterns.keys().isdisjoint(self._inputs)
        files = self._files[len(self._inputs) :] if is_by_record else self._files
        needed = [role for role in files if role not in self.patterns] + self._keys + ["label"] * self._labelled
        return [role for role in needed if role not in header.columns]

    def _settled(self, header: Header) -> Header:
        """Keep one way to find the images, and refuse a column that is in doubt."""
        ways = [set(self._inputs) - self.patterns.keys(), *({role} for role in RECORD_KEYWORDS)]
        way = next(roles for roles in ways if header.columns.keys() >= roles)
        unused = set().union(*ways, () if self._labelled else ("label", "patient", "split")) - way - set(self._keys)
        for role, found in self._matches(header.names).items():
            if len(found) > 1 and role not in unused:
                rivals = " and ".join(f'"{header.names[at].strip()}" (column {at + 1})' for at in found[:3])
                remedy = f"Rename all but one, or choose under [columns] in {SETTINGS_FILE}."
                raise InputError("column_ambiguous", f"In {self.path}, {rivals} could each be the {role}.", remedy)
            if not found and role not in unused and self._settings.columns.get(role):
                raise self._no_column(header, role)
        return replace(header, columns={role: at for role, at in header.columns.items() if role not in unused})

    def _no_header(self, candidates: list[Header]) -> InputError:
        header = max(candidates, key=_likeness, default=None)
        if header is None or not header.names:
            return InputError("sheet_empty", f"{self.path} is empty.", "Give it a header, and one row per case.")
        error = self._no_column(header, self._lacking(header)[0])
        hint = " If the labels are the folders' names, say there: sheet = false." if self._labelled else ""
        return InputError(error.code, error.cause, error.remedy + hint)

    def _no_column(self, header: Header, role: str) -> InputError:
        wanted = self._settings.columns.get(role) or role
        return InputError(
            "column_missing",
            f'{self.path} has no column "{wanted}". Row {header.number} has {_titles(header)}.',
            f'Give it a header with that name, or say under [columns] in {SETTINGS_FILE}: {role} = "YOUR NAME".',
        )

    def _row(self, number: int, cells: list[str], text: dict[str, str], folder: Folder) -> Row | Problem:
        first = next(iter(text.values()))
        if self._is_remark(cells, text) and not folder.has(first):
            cause = f'"{_clean(next(filter(None, cells)))[:60]}" was read as a remark, not as a case.'
            return Problem("remark", number, None, cause, "If it is a case, give it a path and a label.")
        fault = self._fault(cells, text)
        if fault:
            return Problem("bad_row", number, first[:200] or None, *fault, left_out=1)
        paths = [filled(self.patterns[role], text) if role in self.patterns else text.get(role) for role in self._files]
        is_by_record = not any(role in text or role in self.patterns for role in self._inputs)
        records = ((keyword, text[role]) for role, keyword in RECORD_KEYWORDS.items() if is_by_record and role in text)
        return Row(
            number=number,
            label=text.get("label", ""),
            patient=text.get("patient", ""),
            split=SPLIT_NAMES.get(name_key(text.get("split", ""))),
            paths=tuple(filter(None, paths)),
            record=next(records, None),
            picks=tuple((name, filled(pattern, text)) for name, pattern in self._settings.row_picks.items()),
            traits=tuple(column.study_value(_cell(cells, at)) for at, column in self._traits),
        )

    def _is_remark(self, cells: list[str], text: dict[str, str]) -> bool:
        """A comment, a total, or a lone sentence such as "Exported on 3 May"."""
        first, *others = (cell.strip() for cell in cells if cell.strip())
        label = text.get("label", "")
        if first.startswith("# ") or (_SUMMARY.fullmatch(first) and not re.search(r"[^\W\d]", label)):
            return True
        if others or label not in ("", cells[0].strip()):
            return False
        # Where a row needs no label, "Case 02" on its own is a whole row.
        is_sentence = len(first.split()) > (1 if self._labelled else 2)
        return (is_sentence or first.startswith("#")) and not re.search(r"[/\\]|\.[A-Za-z]{2,5}$", first)

    def _fault(self, cells: list[str], text: dict[str, str]) -> tuple[str, str] | None:
        if any(cell.strip() for cell in cells[len(self._header.names) :]):
            return (
                "The row has more cells than the header, so its columns may have shifted.",
                "Put quotation marks around text that holds the delimiter, or name every column.",
            )
        for role, value in text.items():
            if _FORMULA_ERROR.fullmatch(value):
                return f"The {role} is a formula's error, {value}.", "Correct the formula."
            if role not in ("label", "split") and _has_lost_digits(value):
                return (
                    f"The {role} {value} is in scientific notation: it has lost digits in a spreadsheet.",
                    "Get the ids again from their source, into a column that is formatted as text.",
                )
            if not value and (role in self._keys or role not in ("label", "patient", "split")):
                return f"The {role} is empty.", "Fill it in, or delete the row."
        split = label_key(text.get("split", ""))
        if split and split not in NO_VALUE and name_key(split) not in SPLIT_NAMES:
            return f'The split is "{text["split"][:60]}".', "Write train, val or test, or leave it empty."
        return None


def _titles(header: Header) -> str:
    return ", ".join([f'"{name.strip()[:40]}"' for name in header.names if name][:20])


def _cell(cells: list[str], at: int | None) -> str:
    return _clean(cells[at]) if at is not None and at < len(cells) else ""


def _likeness(header: Header) -> tuple[int, int]:
    return len(header.columns), sum(map(bool, header.names))


def _has_lost_digits(cell: str) -> bool:
    """Excel saves a long number as it shows it, 1.23451E+15. R writes a short one so only if it is whole, 1.2e+07."""
    number = _SCIENTIFIC.fullmatch(cell)
    if number is None:
        return False
    decimals, exponent = len(number[1] or ""), int(number[2])
    return exponent > decimals and (exponent >= _LONG_NUMBER_EXPONENT or ("E" in cell and decimals > 0))


def _clean(cell: str) -> str:
    text = (cell if cell.isascii() and cell.isprintable() else cell.translate(_INVISIBLE)).strip()
    quoted = _QUOTED.fullmatch(text)
    return quoted[quoted.lastindex or 0].strip() if quoted else text
