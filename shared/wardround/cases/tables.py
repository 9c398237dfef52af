"""A CSV, TSV or xlsx file as lines of text cells."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit
from defusedxml.ElementTree import iterparse

from wardround.errors import InputError

MAX_SHEET_MIB = 64
MAX_ROWS = 1 << 20  # Excel's own limit
MAX_COLUMNS = 256  # of a worksheet; later ones are not read
MAX_CELLS_PER_ROW = 1 << 14
MAX_LINES_PER_ROW = 1000
MAX_WORKBOOK_PARTS = 1000
MAX_WORKBOOK_TAGS = 3_000_000
MAX_TAGS_AT_ONCE = 500_000  # openpyxl streams rows and strings, and holds all else whole.
MAX_PACKING_RATIO = 100  # Spreadsheet programs reach about 20.

Line = tuple[int, list[str]]
Merges = dict[int, list[tuple[int, int]]]  # By their first row: the column, from 0, and the last row.


@dataclass(frozen=True)
class Table:
    """One way to read a file: a worksheet (which has a name), or text cut at one delimiter."""

    worksheet: str | None
    lines: Callable[[], Iterator[Line]]


def read_tables(path: Path) -> list[Table]:
    content = read_bytes(path, MAX_SHEET_MIB)
    if content.startswith(b"PK\x03\x04"):
        return _worksheets(path, content)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise _unreadable(path, "it is an old .xls workbook, or it has a password")
    text = decode(content)
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise _too_large(path, f"it has over {MAX_ROWS:,} rows")
    return [Table(None, partial(_text_lines, path, text, delimiter)) for delimiter in ",;\t|"]


def _text_lines(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    taken: list[str] = []
    number = 0

    def physical_lines() -> Iterator[str]:
        for match in re.finditer(r"(?!\Z)[^\r\n]*+(?:\r{0,2}\n|\r|\Z)", text):
            taken.append(match[0])
            if match[0].count(delimiter) > MAX_CELLS_PER_ROW or len(taken) > MAX_LINES_PER_ROW:
                raise csv.Error
            yield match[0]

    try:
        for cells in reader(physical_lines()):
            if len(taken) > 1:  # A stray quotation mark is harmless, unless it swallows the next rows.
                next(reader(taken, strict=True))
            taken.clear()
            number += 1
            yield number, cells
    except csv.Error:
        reason = f"row {number + 1} has a quotation mark that is not closed, or is far too long"
        raise _unreadable(path, reason) from None


def _worksheets(path: Path, content: bytes) -> list[Table]:
    from openpyxl.reader.excel import ExcelReader  # Slow to import, and most sheets are text.

    try:
        reader = ExcelReader(_unpacked(path, content), read_only=True, data_only=True, keep_links=False)
        with warnings.catch_warnings(action="ignore"):
            reader.read()
            parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        merges = {sheet.title: _merges(reader.archive.read(parts[sheet.title])) for sheet in reader.wb.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl raises whatever its parsers meet
        raise _unreadable(path, f"it is damaged, or no xlsx workbook ({error})") from None
    return [
        Table(sheet.title, partial(_worksheet_lines, path, sheet, merges[sheet.title]))
        for sheet in reader.wb.worksheets
    ]


def _unpacked(path: Path, content: bytes) -> io.BytesIO:
    """The same workbook without compression, so that no part can grow past the size that it declares."""
    plain, tags = io.BytesIO(), 0
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(plain, "w") as copy:
        parts = {part.filename: part for part in source.infolist()}.values()
        limit = min(MAX_SHEET_MIB << 20, max(1 << 20, MAX_PACKING_RATIO * len(content)))
        if len(parts) > MAX_WORKBOOK_PARTS:
            raise _too_large(path, f"it has over {MAX_WORKBOOK_PARTS:,} parts")
        if sum(part.file_size for part in parts) > limit:
            raise _too_large(path, f"it unpacks to over {MAX_SHEET_MIB} MiB or {MAX_PACKING_RATIO} times its size")
        for part in parts:
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _unreadable(path, "it is packed in a way that no spreadsheet program uses")
            with source.open(part) as stream:
                data = stream.read(part.file_size)
            tags += data.count(b"<")
            if tags > MAX_WORKBOOK_TAGS:
                raise _too_large(path, f"it has over {MAX_WORKBOOK_TAGS:,} XML tags (about 700,000 cells)")
            if any(piece.count(b"<") > MAX_TAGS_AT_ONCE for piece in re.split(rb"row>|si>", data)):
                raise _too_large(path, f"one row or style list has over {MAX_TAGS_AT_ONCE:,} XML tags")
            copy.writestr(part.filename, data)
    return plain


def _worksheet_lines(path: Path, sheet: Any, merges: Merges) -> Iterator[Line]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield from _merged_down(merges, _stored_lines(path, sheet))
    except InputError:
        raise
    except Exception as error:
        raise _unreadable(path, f'its worksheet "{sheet.title}" is damaged ({error})') from None


def _stored_lines(path: Path, sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs declare too few rows.
    previous = None
    for number, row in enumerate(sheet.iter_rows(max_col=MAX_COLUMNS), 1):
        if number > MAX_ROWS:
            raise _too_large(path, f"it has over {MAX_ROWS:,} rows")
        if row is not previous:  # One object stands for every row that the file leaves out.
            yield number, ["" if cell.value is None else _as_shown(cell) for cell in row]
        previous = row


def _merges(worksheet: bytes) -> Merges:
    """The cells that are merged down one column. openpyxl reports them only when it holds every cell in memory."""
    from openpyxl.utils import range_boundaries

    merges: Merges = {}
    if b"mergeCell" not in worksheet:
        return merges
    for _, element in iterparse(io.BytesIO(worksheet)):
        if element.tag.endswith("}mergeCell"):
            left, top, right, bottom = range_boundaries(element.attrib["ref"])
            if left == right and top and left <= MAX_COLUMNS:
                merges.setdefault(top, []).append((left - 1, bottom))
        element.clear()
    return merges


def _merged_down(merges: Merges, lines: Iterator[Line]) -> Iterator[Line]:
    """Give a merged cell's text to each of its rows: one patient's images, say."""
    merged: dict[int, tuple[int, str]] = {}
    for number, cells in lines:
        if any(cells):
            merged |= {at: (last, cells[at]) for at, last in merges.get(number, ())}
            for at, (last, text) in merged.items():
                if number <= last:
                    cells[at] = text
            yield number, cells


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        padding = re.fullmatch("0+", cell.number_format)  # 7 that shows as 007
        return str(int(value)).zfill(len(padding[0]) if padding else 0)
    return str(value).removesuffix(" 00:00:00") if cell.is_date else str(value)


def _unreadable(path: Path, reason: str) -> InputError:
    remedy = "Correct it in a spreadsheet program, and save it as xlsx or CSV."
    return InputError("sheet_unreadable", f"Cannot read {path}: {reason}.", remedy)


def _too_large(path: Path, reason: str) -> InputError:
    remedy = "Keep only the rows and columns that wardround reads, and save it as CSV."
    return InputError("file_too_large", f"{path} is too large: {reason}.", remedy)


def read_bytes(path: Path, limit_mib: int) -> bytes:
    try:
        if not path.is_file():
            raise InputError("file_missing", f"There is no file {path}.", "Check its name.")
        if path.stat().st_size > limit_mib << 20:
            raise InputError(
                "file_too_large",
                f"{path} is over the limit of {limit_mib} MiB.",
                "Remove what wardround does not need from it, or cut the folder into several domains.",
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            "file_unreadable", f"Cannot open {path}: {error.strerror}.", "Let this user read it."
        ) from None


def decode(content: bytes) -> str:
    """Text in any encoding that Excel or Notepad writes."""
    if not content:
        return ""  # UnicodeDammit would log that it could not decode it.
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
