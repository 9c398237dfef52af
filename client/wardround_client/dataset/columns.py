"""Finds a sheet's header, and the column for each role: an input, label, patient, split or mask."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.labels import label_key
from wardround.protocol.study import Study
from wardround_client.dataset.settings import RECORD_KEYWORDS, SETTINGS_FILE, DomainSettings
from wardround_client.dataset.tables import Table, read_tables

MAX_TITLE_ROWS = 50
_USUAL_NAMES = {
    "path": "path file filename filepath image imageid imagename imagepath imagefile folder",
    "label": "labels class classname diagnosis dx category",
    "patient": "patientid patientnumber patid subject subjectid mrn",
    "split": "set subset partition",
    "mask": "maskpath maskfile segmentation",
    "study_uid": "studyinstanceuid",
    "accession": "accessionnumber accessionno",
}


@dataclass(frozen=True)
class Header:
    table: Table
    number: int
    names: list[str]
    columns: dict[str, int]  # by role


def name_key(name: str) -> str:
    """`Patient ID`, `patient_id` and `PatientID` are one name."""
    return re.sub(r"[\W_]", "", label_key(name))


def find_header(path: Path, study: Study, settings: DomainSettings) -> Header:
    tables = read_tables(path)
    if settings.worksheet:
        wanted = label_key(settings.worksheet)
        if not (tables := [table for table in tables if label_key(table.worksheet or "") == wanted]):
            cause = f'{path} has no worksheet "{settings.worksheet}".'
            raise InputError("sheet_missing", cause, f"Correct `worksheet` in {SETTINGS_FILE}.")
    names = _names_by_role(study, settings)
    candidates, errors = [], []
    for table in tables:
        try:
            candidates.append(_likeliest_header(table, names, study))
        except InputError as error:  # A wrong delimiter makes nonsense of quotation marks.
            errors.append(error)
    whole = [header for header in candidates if not _lacking(header, study)]
    if not whole:
        raise errors[0] if errors else _no_header(path, candidates, study, settings)
    if len(whole) > 1 and whole[0].table.worksheet:
        raise InputError(
            "sheet_ambiguous",
            f"{path} has labels on several worksheets: {', '.join(str(h.table.worksheet) for h in whole)}.",
            f'Put them all on one, or choose in {SETTINGS_FILE}: worksheet = "{whole[0].table.worksheet}".',
        )
    return _settled(path, whole[0], names, study, settings)


def _names_by_role(study: Study, settings: DomainSettings) -> dict[str, list[str]]:
    """The names that each role answers to. The first beats the others."""
    usual = {name: _USUAL_NAMES["path"] if len(study.inputs) == 1 else "" for name in study.inputs}
    for role in ["label", "patient", "split", *(["mask"] if study.mask else []), *RECORD_KEYWORDS]:
        usual[role] = _USUAL_NAMES[role]
    if settings.columns.keys() & RECORD_KEYWORDS.keys() and not settings.columns.keys() & set(study.inputs):
        chosen = [role for role in RECORD_KEYWORDS if settings.columns.get(role)]
        for role in {*study.inputs, *RECORD_KEYWORDS}.difference(chosen) if chosen else ():
            del usual[role]
    taken = {name_key(name) for name in settings.columns.values() if name}
    names = {}
    for role, others in usual.items():
        if chosen_name := settings.columns.get(role):
            names[role] = [name_key(chosen_name)]
        elif chosen_name is None:
            names[role] = ["\0" if name in taken else name for name in (name_key(role), *others.split())]
    return names


def _matches(keys: list[str], names: list[str]) -> list[int]:
    exact = [at for at, key in enumerate(keys) if key == names[0]]
    return exact or [at for at, key in enumerate(keys) if key in names]


def _likeliest_header(table: Table, names: dict[str, list[str]], study: Study) -> Header:
    best = Header(table, 0, [], {})
    filled = (line for line in table.lines() if any(line[1]))
    for number, cells in islice(filled, MAX_TITLE_ROWS):
        keys = [name_key(cell[:200]) for cell in cells]
        columns = {role: found[0] for role in names if (found := _matches(keys, names[role]))}
        header = Header(table, number, cells, columns)
        if not _lacking(header, study):
            return header
        best = max(best, header, key=_likeness)
    return best


def _likeness(header: Header) -> tuple[int, int]:
    return len(header.columns), sum(map(bool, header.names))


def _lacking(header: Header, study: Study) -> list[str]:
    by_record = header.columns.keys() & RECORD_KEYWORDS.keys()
    needed = [*(() if by_record else study.inputs), "label", *(["mask"] if study.mask else [])]
    return [role for role in needed if role not in header.columns]


def _settled(path: Path, header: Header, names: dict[str, list[str]], study: Study, settings: DomainSettings) -> Header:
    """Keep one way to find the images, and refuse a column that is in doubt."""
    ways = [list(study.inputs), *([role] for role in RECORD_KEYWORDS)]
    way = next(roles for roles in ways if header.columns.keys() >= set(roles))
    unused = {role for roles in ways for role in roles}.difference(way)
    columns = {role: at for role, at in header.columns.items() if role not in unused}
    keys = [name_key(name[:200]) for name in header.names]
    for role in names.keys() - unused:
        found = _matches(keys, names[role])
        if len(found) > 1:
            rivals = " and ".join(f'"{header.names[at].strip()}" (column {at + 1})' for at in found[:3])
            remedy = f"Rename all but one, or choose under [columns] in {SETTINGS_FILE}."
            raise InputError("column_ambiguous", f"In {path}, {rivals} could each be the {role}.", remedy)
        if not found and settings.columns.get(role):
            raise _no_column(path, header, role, settings)
    return Header(header.table, header.number, header.names, columns)


def _no_header(path: Path, candidates: list[Header], study: Study, settings: DomainSettings) -> InputError:
    header = max(candidates, key=_likeness, default=None)
    if header is None or not header.names:
        return InputError("sheet_empty", f"{path} is empty.", "Give it a header, and one row per case.")
    error = _no_column(path, header, _lacking(header, study)[0], settings)
    remedy = f"{error.remedy} If the labels are the folders' names, say there: sheet = false."
    return InputError(error.code, error.cause, remedy)


def _no_column(path: Path, header: Header, role: str, settings: DomainSettings) -> InputError:
    present = ", ".join([f'"{name.strip()[:40]}"' for name in header.names if name][:20])
    return InputError(
        "column_missing",
        f'{path} has no column "{settings.columns.get(role) or role}". Row {header.number} has {present}.',
        f'Give it a header with that name, or say under [columns] in {SETTINGS_FILE}: {role} = "YOUR NAME".',
    )
