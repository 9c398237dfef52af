"""A study's classes, and how a typed name finds one."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from pydantic import NonNegativeInt, model_validator

from wardround.protocol.base import Frozen, Text

MAX_LABELS = 256


def label_key(name: str) -> str:
    """Names that differ only in letter case, spacing or Unicode form are one label."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class NewLabel(Frozen):
    """A label before the coordinator has given it an id. A bare name stands for one."""

    name: Text
    aliases: tuple[Text, ...] = ()
    code: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def keys(self) -> set[str]:
        return {label_key(name) for name in (self.name, *self.aliases)}


class Label(NewLabel):
    """`id` is the label's place in the study's list, which only grows."""

    id: NonNegativeInt


def numbered(labels: Iterable[NewLabel]) -> list[Label]:
    """With ids in the order given, as a new study would number them."""
    return [Label(id=index, **label.model_dump()) for index, label in enumerate(labels)]
