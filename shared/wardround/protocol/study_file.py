"""A study as the text of a `study.toml` that makes the same study again."""

from typing import Any

import tomli_w
from pydantic import BaseModel

from wardround.protocol.study import Study


def study_file(study: Study) -> str:
    """It names every setting, since the defaults may have changed. It has only printable letters, and line ends."""
    text = tomli_w.dumps(_as_table(study))
    return "".join(letter if letter.isprintable() or letter == "\n" else f"\\U{ord(letter):08x}" for letter in text)


def _as_table(value: Any) -> Any:
    """Unlike a model's own dump, which leaves out what an earlier release did not know. TOML has no null."""
    if isinstance(value, BaseModel):
        return {name: _as_table(field) for name, field in value if field not in (None, ())}
    return [_as_table(each) for each in value] if isinstance(value, tuple) else value
