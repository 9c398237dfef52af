"""Errors that a user can act on, grouped by what a caller would catch."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType


class WardroundError(Exception):
    """Says what happened (`cause`) and what to do next (`remedy`), under a stable `code`."""

    def __init__(self, code: str, cause: str, remedy: str) -> None:
        super().__init__(code, cause, remedy)
        self.code = code
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class InputError(WardroundError):
    """A file, folder or setting cannot be used. Its text may name files, so it stays at the site."""


class ImageError(InputError):
    """An image or volume was refused."""


class ChoiceNeeded(ImageError):
    """A file holds several volumes or segments. `choices` has what each setting of a rule could pick."""

    choices: Mapping[str, Sequence[str]] = MappingProxyType({})


class MismatchError(WardroundError):
    """Two parties, or a program and a stored file, disagree on a version or a backbone."""


class Unreachable(WardroundError):
    """No answer came from the coordinator, so the request may or may not have had its effect."""


class RoundError(WardroundError):
    """A round cannot finish."""


class Cancelled(Exception):
    """Raised by a progress callback to stop the work that called it."""
