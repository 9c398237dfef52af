"""The CSV of a run. A row is written as soon as it is known, so a run that is stopped can be resumed."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from wardround.cases.sources import CaseFiles
from wardround.errors import InputError
from wardround.files import write_atomically
from wardround.prediction.outputs import private, writing
from wardround.prediction.result import Result
from wardround.protocol.labels import Label

COLUMNS = (
    *("path", "mask", "status", "label", "probability", "label_set", "study", "model_version"),
    *("warnings", "notes", "files", "stored_uid", "error_code", "error", "flagged"),
)
# Without it Excel reads UTF-8 in the machine's old code page.
_BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet of another country cuts the line at the other delimiter, so a cell may also start there.
_FORMULA = re.compile(r"""^(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])|(?<=[,;])(?="*[-=+@])""")
# Excel would turn 007 into 7, 1-2 into a day in January, and a long id into 1.2E+17.
_MISREAD = re.compile(r"(?!(0|[1-9][0-9]{0,10})$)(?!([0-9]+\.){3})[.,]?[0-9][-0-9 .,:/%E+]*", re.IGNORECASE)

Row = dict[str, str]
Cell = str | float | None


class ResultTable:
    def __init__(self, path: Path, study: str, labels: Sequence[Label], resume: bool, decimal_comma: bool) -> None:
        self.path = path
        self._study, self._resume = study, resume
        self._delimiter, self._point = (";", ",") if decimal_comma else (",", ".")
        self._columns = [*COLUMNS, *(_column(label.name) for label in labels)]

    def start(self, cases: Sequence[CaseFiles]) -> list[CaseFiles]:
        """Writes the header and any earlier answers, and returns the cases that are still to do."""
        with writing(self.path):
            if not self.path.is_file() or not self.path.stat().st_size:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._append(self._head())
                return list(cases)
            rows = self._earlier_rows()
            done = {_key(row) for row in rows if not row["error_code"]}
            todo = [case for case in cases if _key(_naming(case)) not in done]
            again = {_key(_naming(case)) for case in todo}
            write_atomically(
                self.path, (self._head() + self._lines(row for row in rows if _key(row) not in again)).encode()
            )
        return todo

    def add(self, result: Result) -> None:
        with writing(self.path):
            self._append(self._lines([self._row(result)]))

    def _append(self, text: str) -> None:
        with open(self.path, "ab", opener=private) as file:
            file.write(text.encode())

    def _head(self) -> str:
        return _BYTE_ORDER_MARK + self._lines([{name: name for name in self._columns}])

    def _lines(self, rows: Iterable[Row]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, extrasaction="ignore", delimiter=self._delimiter).writerows(rows)
        return text.getvalue()

    def _earlier_rows(self) -> list[Row]:
        if not self._resume:
            remedy = "Name another file, or add --resume to go on with the run that wrote it."
            raise InputError("output_exists", f"{self.path} exists, and is not overwritten.", remedy)
        try:
            text = self.path.read_bytes().decode("utf-8-sig")
            # A power cut may have left half a row.
            reader = csv.DictReader(text.split("\r\n")[:-1], delimiter=self._delimiter, restval="")
            columns, rows = list(reader.fieldnames or ()), list(reader)
        except (UnicodeError, csv.Error):
            columns, rows = [], []
        expected = [name for name in self._columns if name != "flagged" or name in columns]
        is_ours = len(columns) > len(COLUMNS) and columns == expected[: len(columns)]
        if not is_ours or any(row["study"] != as_text(self._study) for row in rows):
            cause = f"{self.path} is not as `wardround predict` writes it for the study {self._study}."
            remedy = "Resume with the same options, before a spreadsheet has saved the file. Or name another file."
            raise InputError("output_exists", cause, remedy)
        return rows

    def _row(self, result: Result) -> Row:
        texts = {"status": result.status, "study": self._study, "stored_uid": result.stored_uid or ""}
        texts["files"] = " | ".join(map(str, result.files))
        numbers: dict[str, float] = {}
        error, answer = result.error, result.prediction
        if error:
            texts |= {"error_code": error.code, "error": str(error)}
        if answer:
            texts |= {"label": answer.label or "", "label_set": " | ".join(answer.label_set)}
            texts |= {"warnings": " | ".join(answer.warnings), "notes": " | ".join(answer.notes)}
            texts["flagged"] = " | ".join(answer.flagged)
            texts["model_version"] = str(answer.model_version)
        if answer and not answer.unfamiliar:
            numbers = {_column(score.label): score.probability for score in answer.classes}
            numbers["probability"] = answer.classes[0].probability
        row = _naming(result.case) | {name: as_text(text) for name, text in texts.items()}
        return row | {name: f"{number:.4f}".replace(".", self._point) for name, number in numbers.items()}


def sheet_of(rows: Sequence[Mapping[str, Cell]], decimal_comma: bool) -> bytes:
    """A CSV that is safe in a spreadsheet. It has the columns of the first row."""

    def written(cell: Cell) -> str:
        if isinstance(cell, float):
            return f"{cell:.4f}".replace(".", "," if decimal_comma else ".")
        return "" if cell is None else as_text(str(cell))

    text = io.StringIO()
    writer = csv.writer(text, delimiter=";" if decimal_comma else ",")
    writer.writerow(map(as_text, rows[0]))
    writer.writerows([written(row[column]) for column in rows[0]] for row in rows)
    return (_BYTE_ORDER_MARK + text.getvalue()).encode()


def require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError("output_exists", f"{path} exists, and is not overwritten.", "Name another file.")


def save_sheet(path: Path, rows: Sequence[Mapping[str, Cell]], decimal_comma: bool) -> None:
    with writing(path):
        write_atomically(path, sheet_of(rows, decimal_comma))


def as_text(text: str) -> str:
    """One line, with an apostrophe wherever a spreadsheet would start a formula, or take it for another value."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return f"'{text}" if _MISREAD.fullmatch(text) and not _FORMULA.search(text) else _FORMULA.sub("'", text)


def _column(label: str) -> str:
    return as_text(f"p({label})")


def _naming(case: CaseFiles) -> Row:
    return {"path": as_text(case.name), "mask": as_text(str(case.mask or ""))}


def _key(row: Row) -> tuple[str, str]:
    return row["path"], row["mask"]
