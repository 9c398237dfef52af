"""The cases that a sheet lists. It is read as a site's label sheet is, and needs no labels."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from wardround.errors import InputError
from wardround.protocol.study import Study
from wardround_cli.prediction.sources import Case, remote
from wardround_cli.terminal import note
from wardround_client.dataset.columns import MAX_TITLE_ROWS, Header, name_key
from wardround_client.dataset.folder import Folder
from wardround_client.dataset.records import Problem, Row
from wardround_client.dataset.sheet import sheet_rows
from wardround_client.dataset.tables import Line, Table, read_tables

_ONLY_INPUT = {"path", "file", "filename", "filepath", "image", "imagepath", "folder"}
_MASK = {"maskpath", "maskfile", "segmentation"}


def cases_from_sheet(study: Study, sheet: Path) -> list[Case]:
    cases, folder = [], Folder(sheet.parent)
    for row in sheet_rows(_find_header(study, sheet), study):
        if isinstance(row, Row):
            cases.append(_case(study, sheet, folder, row))
        elif row.left_out:
            cases.append(_refused(sheet, row, InputError(row.kind, row.cause, row.remedy)))
        else:
            note(f"{sheet}, row {row.row}: {row.cause}")
    if not cases:
        raise InputError("sheet_empty", f"{sheet} lists no case.", "Give it one row per case, under its header.")
    return cases


def _case(study: Study, sheet: Path, folder: Folder, row: Row) -> Case:
    def find(typed: str) -> Path:
        # Unlike a site's, the user's own sheet may lead out of its folder.
        return sheet.parent / (typed if os.path.exists(sheet.parent / typed) else folder.find(typed))  # noqa: PTH110

    try:
        sources = {name: remote(text) or find(text) for name, text in zip(study.inputs, row.paths, strict=False)}
        return Case(" + ".join(map(str, sources.values())), sources, find(row.paths[-1]) if study.mask else None)
    except InputError as error:
        return _refused(sheet, row, error)


def _refused(sheet: Path, row: Row | Problem, error: InputError) -> Case:
    return Case(f"{sheet}, row {row.number if isinstance(row, Row) else row.row}", refusal=error)


def _find_header(study: Study, sheet: Path) -> Header:
    names = {name: _ONLY_INPUT if len(study.inputs) == 1 else set() for name in study.inputs}
    names |= {"mask": _MASK} if study.mask else {}
    headers: list[Header] = []
    errors = []
    for table in read_tables(sheet):
        try:
            headers += islice(_headers(sheet, _unlabelled(table), names), 1)
        except InputError as error:  # A wrong delimiter makes nonsense of quotation marks.
            errors.append(error)
    if not headers:
        cause = f"{sheet} has no header with the column(s) {', '.join(names)}."
        raise errors[0] if errors else InputError("column_missing", cause, "Name its columns so in its first row.")
    if len(headers) > 1 and headers[0].table.worksheet:
        cause = f"{sheet} lists cases on several worksheets: {', '.join(str(h.table.worksheet) for h in headers)}."
        raise InputError("sheet_ambiguous", cause, "Put them all on one, or save one as CSV.")
    return headers[0]


def _unlabelled(table: Table) -> Table:
    """With an empty first column, which `sheet_rows` takes for the labels."""

    def lines() -> Iterator[Line]:
        return ((number, ["", *cells]) for number, cells in table.lines())

    return Table(table.worksheet, lines)


def _headers(sheet: Path, table: Table, names: dict[str, set[str]]) -> Iterator[Header]:
    for number, cells in islice((line for line in table.lines() if any(line[1])), MAX_TITLE_ROWS):
        keys = list(enumerate(name_key(cell[:200]) for cell in cells))
        found = {
            role: [at for at, key in keys if key == name_key(role)] or [at for at, key in keys if key in others]
            for role, others in names.items()
        }
        if all(found.values()):
            if doubtful := [role for role, columns in found.items() if len(columns) > 1]:
                cause = f"In {sheet}, several columns could be the {doubtful[0]}."
                raise InputError("column_ambiguous", cause, f"Name just one of them {doubtful[0]}.")
            yield Header(table, number, cells, {role: columns[0] for role, columns in found.items()} | {"label": 0})
