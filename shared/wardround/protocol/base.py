"""What every setting and message is built from."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, StringConstraints


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"  # Safe as one part of a URL or a path.
_TEXT = r"^[^\x00-\x1f\x7f]*$"
_MAX_REASONS = 8
INPUT_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,31}$"
MODALITY = r"^(photo|[A-Z]{2,8})$"
# In place of pydantic's words, by a pattern or else by the type of the error.
_IN_WORDS = {
    _NAME: "Use 1 to 64 unaccented letters, digits, dots, dashes and underscores",
    _TEXT: "Use one line of plain text",
    INPUT_NAME: "Start with a letter, and use up to 32 unaccented letters, digits, dashes and underscores",
    MODALITY: "Give photo, or a DICOM code such as CT, MR, or DX for an X-ray",
    "string_pattern_mismatch": "This is not in the right form",
    "missing": "A value is missing",
    "string_too_short": "A value is missing",
    "string_too_long": "Use at most {max_length} characters",
    "too_long": "Give at most {max_length} values",
    "int_parsing": "Give a whole number",
    "int_from_float": "Give a whole number",
    "float_parsing": "Give a number, with a point for decimals",
    "finite_number": "Give a number",
    "bool_parsing": "Give true or false",
    "greater_than": "Give more than {gt}",
    "greater_than_equal": "Give {ge} or more",
    "less_than": "Give less than {lt}",
    "less_than_equal": "Give {le} or less",
}

Name = Annotated[str, StringConstraints(pattern=_NAME)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=_TEXT)]
Paragraph = Annotated[str, StringConstraints(min_length=1, max_length=2000, pattern=_TEXT)]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


def describe(errors: Sequence[Mapping[str, Any]]) -> str:
    """The first few of pydantic's `errors`, each as its field and the reason, on one line."""
    reasons = [
        (".".join(map(str, item["loc"]))[:100], _reason(item))
        for item in errors
        if item["type"] != "default_factory_not_called"
    ]
    return "; ".join(f"{field}: {reason}" if field else reason for field, reason in reasons[:_MAX_REASONS])


def _reason(error: Mapping[str, Any]) -> str:
    context = error.get("ctx", {})
    words = _IN_WORDS.get(context.get("pattern")) or _IN_WORDS.get(error["type"])
    return words.format(**context) if words else error["msg"].removeprefix("Value error, ")


def as_name(path: Path, default: str) -> str:
    """The folder's name, made into a valid `Name`."""
    name = path.resolve().name if path.name in ("", "..") else path.name
    letters = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    return re.sub(r"[^A-Za-z0-9._-]+", "-", letters)[:56].strip("._-") or default
