"""What a folder claims (rows), what a round can use (cases), and what lies between (problems)."""

from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "val", "test"]


@dataclass(frozen=True, slots=True)
class Row:
    """One line of the sheet, or one item in a class folder (which has no `number`)."""

    number: int | None
    label: str
    patient: str
    split: Split | None
    paths: tuple[str, ...]  # as typed: one per input, then the mask; none for an input found by `record`
    record: tuple[str, str] | None = None  # a DICOM keyword and its value

    @property
    def shown(self) -> str:
        return self.record[1] if self.record else self.paths[0]


@dataclass(slots=True)
class Case:
    label: int
    patient: str
    split: Split
    row: int | None
    path: str
    entry: bytes  # names its pixels in the cache
    content: bytes  # a SHA-256 of each input's pixels, end to end

    @property
    def images(self) -> list[bytes]:
        return [self.content[start : start + 32] for start in range(0, len(self.content), 32)]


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
