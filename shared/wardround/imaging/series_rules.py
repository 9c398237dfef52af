"""How a site says which of the series in a folder is meant."""

from fnmatch import fnmatchcase
from typing import Self

from pydantic import model_validator

from wardround.protocol.base import Frozen, Text


class SeriesRule(Frozen):
    """A series must meet every condition that is set.

    A text matches anywhere in the header's value, in any letter case; `*` stands for any run of characters.
    """

    description: Text | None = None
    exclude: tuple[Text, ...] = ()
    protocol: Text | None = None
    modality: Text | None = None
    number: int | None = None

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not str(self):
            raise ValueError(f"a series rule needs one of {', '.join(type(self).model_fields)}")
        return self

    def matches(self, description: str, protocol: str, modality: str, number: int | None) -> bool:
        texts = ((self.description, description), (self.protocol, protocol), (self.modality, modality))
        return (
            all(_contains(value, pattern) for pattern, value in texts if pattern)
            and not any(_contains(description, pattern) for pattern in self.exclude)
            and self.number in (None, number)
        )

    def __str__(self) -> str:
        given = self.model_dump(mode="json", exclude_defaults=True)
        return ", ".join(f"{name} = {value!r}" for name, value in given.items())


def _contains(value: str, pattern: str) -> bool:
    # Scanners write brackets in descriptions, so they stand for themselves.
    return fnmatchcase(value.casefold(), f"*{pattern.casefold().replace('[', '[[]')}*")
