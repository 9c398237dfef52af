"""Files that people type or save: bounded in size, and in any encoding that Excel or Notepad writes."""

from pathlib import Path

from bs4 import UnicodeDammit

from wardround.errors import InputError


def read_bytes(path: Path, limit_mib: int) -> bytes:
    try:
        if not path.is_file():
            raise InputError("file_missing", f"There is no file {path}.", "Check its name.")
        if path.stat().st_size > limit_mib << 20:
            raise InputError(
                "file_too_large",
                f"{path} is over the limit of {limit_mib} MiB.",
                "Remove what wardround does not need from it, or cut the folder into several domains.",
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            "file_unreadable", f"Cannot open {path}: {error.strerror}.", "Let this user read it."
        ) from None


def decode(content: bytes) -> str:
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
