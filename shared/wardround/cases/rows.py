"""What a folder claims to hold (rows), and what keeps a row from being a case (problems)."""

import re
from dataclasses import dataclass
from typing import Literal

from wardround.protocol.labels import label_key

Split = Literal["train", "val", "test"]
_SPELLINGS: dict[Split, str] = {
    "train": "train training tr trainset trainingset",
    "val": "val valid validation validate dev tune tuning valset validationset",
    "test": "test testing ts holdout heldout testset",
}
SPLIT_NAMES = {name: split for split, names in _SPELLINGS.items() for name in names.split()}
# How R, pandas, BIDS, SQL, Stata and people write that a cell has no value, as `label_key` gives them.
NO_VALUE = {"na", "n/a", "n.a.", "nan", "<na>", "null", "\\n", ".", "-", "?"}


def as_whole_number(text: str) -> str:
    """pandas and spreadsheets write 7 as 7.0 or 7,0 in a column with gaps. Any other text stays as it is."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def name_key(name: str) -> str:
    """`Patient ID`, `patient_id` and `PatientID` are one name."""
    return re.sub(r"[\W_]", "", label_key(name))


@dataclass(frozen=True, slots=True)
class Row:
    """One line of the sheet, or one item in a class folder (which has no `number`)."""

    number: int | None
    label: str
    patient: str
    split: Split | None
    paths: tuple[str, ...]  # as typed: one per input, then the mask; none for an input found by `record`
    record: tuple[str, str] | None = None  # a DICOM keyword and its value
    picks: tuple[tuple[str, str], ...] = ()  # its own settings of series rules
    traits: tuple[str, ...] = ()  # its cell in each of the other columns that were asked for, such as sex

    @property
    def shown(self) -> str:
        return self.record[1] if self.record else self.paths[0]


@dataclass(frozen=True, slots=True)
class Problem:
    """`left_out` counts the cases that it costs. Its text names files, so it stays at the site."""

    kind: str
    row: int | None
    path: str | None
    cause: str
    remedy: str
    left_out: int = 0

    @property
    def located(self) -> str:
        """The cause, after the row or the file that it is about."""
        place = f"Row {self.row}" if self.row else self.path
        return f"{place}: {self.cause}" if place else self.cause
