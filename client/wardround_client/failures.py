"""An error's text can name a file or a patient, so it leaves the site as a code."""

import errno
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast, get_args

from wardround.errors import InputError, WardroundError
from wardround.protocol.replies import Failure, FailureCode

ROOM_REMEDY = "Nothing is damaged. Free some space, and try again."

log = logging.getLogger(__name__)


def failure(about: str, error: Exception) -> Failure:
    """Keeps the detail in the site's own log."""
    code = _code(error)
    log.error("%s: %s", about, error, exc_info=code == "site_error" and not isinstance(error, WardroundError))
    return Failure(code=code)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def needing_room(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise WardroundError("disk_full", f"The disk has no room to write {path}.", ROOM_REMEDY) from None
        raise


def _code(error: Exception) -> FailureCode:
    if is_disk_full(error):
        return "disk_full"
    if isinstance(error, WardroundError) and error.code in get_args(FailureCode):
        return cast(FailureCode, error.code)
    return "data_unusable" if isinstance(error, InputError) else "site_error"
