"""A study's classes, and how a typed name finds one."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from pydantic import NonNegativeInt, model_validator

from wardround.errors import InputError
from wardround.protocol.base import Frozen, Text

MAX_LABELS = 256
# The two digits before the check digit say that the id is a concept's.
SNOMED_CONCEPT = re.compile(r"[1-9][0-9]{2,14}[01]0[0-9]")
_SNOMED_PREFIX = re.compile(r"^(SCT|SNOMED) ?: ?", re.IGNORECASE)
_OTHER_CODE = re.compile(r"[A-Za-z][\w-]* ?: ?\S+")


def label_key(name: str) -> str:
    """Names that differ only in letter case, spacing or Unicode form are one label."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def code_key(code: str) -> str:
    """Codes that differ only in how they are written are one code."""
    return _SNOMED_PREFIX.sub("", code).replace(" ", "").upper().replace("ICD-10:", "ICD10:")


def require_one_name(name: str) -> None:
    """For a name that is being given. One that is already stored stays valid, and so does any alias."""
    if re.search("[,;]", unicodedata.normalize("NFKC", name)):
        raise InputError(
            "label_invalid",
            f'"{name}" reads as several labels.',
            "Give each label by itself. For one label, leave the comma or semicolon out; an alias may have it.",
        )


def require_code(code: str) -> None:
    """For a code that is being given."""
    bare = _SNOMED_PREFIX.sub("", code)
    if not SNOMED_CONCEPT.fullmatch(bare) and not (bare == code and _OTHER_CODE.fullmatch(code)):
        raise InputError(
            "label_invalid",
            f'"{code}" is no SNOMED CT concept.',
            "Give its number, such as 372244006, or name another scheme first, such as ICD10:C43.",
        )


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
