"""The TOML files in which an operator sets up single sign-on or DICOM push."""

import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from wardround.errors import InputError
from wardround.protocol.base import Frozen, describe

MAX_BYTES = 1 << 20

Settings = TypeVar("Settings", bound=Frozen)


def read_settings(path: Path, kind: type[Settings], page: str) -> Settings:
    """`page` is the one of the manual that lists the settings."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) <= MAX_BYTES:
            return kind.model_validate(tomllib.loads(content.decode("utf-8-sig")))
        cause = f"{path} is over 1 MiB, too large for a file of settings."
    except OSError as error:
        cause = f"Cannot open {path}: {error.strerror}."
    except ValidationError as error:
        cause = f"{path} is not valid: {describe(error.errors())}."
    except (ValueError, RecursionError) as error:
        cause = f"{path} is not TOML saved as UTF-8: {error}."
    raise InputError("settings_invalid", cause, f"Correct the file; {page} lists every setting.")
