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
_IN_WORDS = {
    f"String should match pattern '{_NAME}'": "Use 1 to 64 unaccented letters, digits, dots, dashes and underscores",
    f"String should match pattern '{_TEXT}'": "Use one line of plain text",
}

Name = Annotated[str, StringConstraints(pattern=_NAME)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200, pattern=_TEXT)]
Paragraph = Annotated[str, StringConstraints(min_length=1, max_length=2000, pattern=_TEXT)]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


def describe(errors: Sequence[Mapping[str, Any]]) -> str:
    """The first few of pydantic's `errors`, each as its field and the reason, on one line."""
    reasons = [
        (".".join(map(str, item["loc"]))[:100], _IN_WORDS.get(item["msg"], item["msg"].removeprefix("Value error, ")))
        for item in errors
        if item["type"] != "default_factory_not_called"
    ]
    return "; ".join(f"{field}: {reason}" if field else reason for field, reason in reasons[:_MAX_REASONS])


def as_name(path: Path, default: str) -> str:
    """The folder's name, made into a valid `Name`."""
    name = path.resolve().name if path.name in ("", "..") else path.name
    letters = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    return re.sub(r"[^A-Za-z0-9._-]+", "-", letters)[:56].strip("._-") or default
