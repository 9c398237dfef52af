"""Deletes the copies of cases that a site has not used for a while. Each is made again when a round needs it."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wardround.errors import InputError
from wardround_client.running import is_running
from wardround_client.state import SiteState


@dataclass(frozen=True)
class Copy:
    """A folder of pixels, embeddings or evaluated cases, or a contact sheet. `used_at` is in seconds since 1970."""

    path: Path
    size_bytes: int
    used_at: float


def stale_copies(site: SiteState, days: int) -> list[Copy]:
    """Every round touches a domain's pixels and embeddings, so those of a running round are never stale."""
    if not days and is_running(site):
        cause = "The site is running, and a round may be using its copies."
        raise InputError("site_running", cause, "Stop `wardround site run` first, or give --days 1 or more.")
    paths = [*site.cache.glob("cases-*"), *site.root.glob("embeddings/*/*"), *site.contact_sheets.glob("*.png")]
    paths += site.evaluations.glob("*")
    copies = map(_measured, sorted(paths))
    return [copy for copy in copies if copy.used_at <= time.time() - days * 24 * 3600]


def delete(copy: Copy) -> None:
    try:
        if copy.path.is_dir():
            shutil.rmtree(copy.path)
        else:
            copy.path.unlink(missing_ok=True)
    except OSError as error:
        cause = f"Cannot delete {copy.path}: {error.strerror}."
        raise InputError("state_unwritable", cause, "Run this as the user who runs the site.") from None


def _measured(path: Path) -> Copy:
    size_bytes, used_at = 0, 0.0
    for each in path, *path.rglob("*"):
        # A running site replaces its files.
        with suppress(FileNotFoundError):
            found = each.stat()
            size_bytes += found.st_size
            used_at = max(used_at, found.st_mtime)
    return Copy(path, size_bytes, used_at)
