"""The outcome of one check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    found: str
    remedy: str | None = None


def passed(check: str, found: str) -> Finding:
    return Finding(check, True, found)


def failed(check: str, found: str, remedy: str) -> Finding:
    return Finding(check, False, found, remedy)
