"""The groups of patients for which a study reports its results apart."""

import bisect
import math
import re
from itertools import pairwise
from typing import Annotated, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from wardround.errors import InputError
from wardround.protocol.base import Frozen
from wardround.protocol.labels import label_key

OTHER = "other or unknown"
MAX_COLUMNS = 8
_MAX_GROUPS = 12
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64, pattern=r"^[^\x00-\x1f]*$")]


class Grouping(Frozen):
    """A column of the sites' sheets, and its subgroups. The study names them, so no text of a sheet leaves a site."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    column: Word
    values: tuple[Word, ...] = Field(default=(), max_length=_MAX_GROUPS, description="A subgroup for each")
    cuts: tuple[float, ...] = Field(default=(), max_length=_MAX_GROUPS, description="The numbers that start a band")

    @model_validator(mode="before")
    @classmethod
    def _is_more_than_a_name(cls, fields: object) -> object:
        if isinstance(fields, str):
            raise ValueError('write a table for each, such as {column = "sex", values = ["F", "M"]}')
        return fields

    @model_validator(mode="after")
    def _has_distinct_subgroups(self) -> Self:
        if bool(self.values) == bool(self.cuts):
            raise ValueError('give either values, such as ["F", "M"], or cuts, such as [50, 70]')
        if list(self.cuts) != sorted(set(self.cuts)):
            raise ValueError("cuts must rise")
        if len({label_key(name) for name in self.names}) < len(self.names):
            raise ValueError("two subgroups have one name")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """The last takes every case that fits no other."""
        if self.values:
            return (*self.values, OTHER)
        bands = [f"{low:g} to under {high:g}" for low, high in pairwise(self.cuts)]
        return (f"under {self.cuts[0]:g}", *bands, f"{self.cuts[-1]:g} and over", OTHER)

    def place(self, cell: str) -> int:
        """The index in `names` of a case that has this in its column."""
        if self.values:
            keys = [label_key(value) for value in self.values]
            return keys.index(label_key(cell)) if label_key(cell) in keys else len(keys)
        number = number_in(cell)
        if not math.isfinite(number):
            return len(self.cuts) + 1
        place = bisect.bisect_right(self.cuts, number)
        if _LIKE_THOUSANDS.fullmatch(cell) and place != bisect.bisect_right(self.cuts, round(1000 * number)):
            cause = f'In the column "{self.column}", {cell} could mean {number:g} or {1000 * number:g}.'
            remedy = "Save the column with no separator for thousands, and with a point for decimals."
            raise InputError("number_ambiguous", cause, remedy)
        return place


def number_in(cell: str) -> float:
    """With a point or a comma for decimals. It is NaN for any other text."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
