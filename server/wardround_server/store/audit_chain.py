"""The audit log's hash chain. `wardround audit verify` checks it on the reader's machine, so this imports little."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from wardround.errors import WardroundError

BEFORE_FIRST = "0" * 64
FIELDS = ("id", "at", "actor", "action", "subject", "detail")


def chain_hash(previous: str, entry: Mapping[str, Any]) -> str:
    """`entry` is as the API gives it. docs/reference/formats.md states this format, for other verifiers."""
    text = json.dumps([previous, *(entry[field] for field in FIELDS)], sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def verify(entries: Iterable[Mapping[str, Any]], noted_head: str | None = None) -> tuple[int, str]:
    """The number of entries and the last hash. Only `noted_head` shows a cut tail, or a chain that was made anew."""
    count, head = 0, BEFORE_FIRST
    for count, entry in enumerate(entries, start=1):
        if entry["id"] != count:
            raise _broken(f"Entry {count} of the audit log is missing")
        head = chain_hash(head, entry)
        if entry["hash"] != head:
            raise _broken(f"Entry {count} of the audit log was changed or moved")
        if head == noted_head:
            noted_head = None
    if not count:
        raise _broken("The audit log is empty, though a coordinator's first start writes to it")
    if noted_head:
        raise _broken(
            f"None of the audit log's {count} entries has the noted head. It was cut short or written anew, "
            "restored from an earlier backup, or is another coordinator's"
        )
    return count, head


def _broken(cause: str) -> WardroundError:
    remedy = "Keep the database as it is, compare it with a backup, and find out who can write to it."
    return WardroundError("audit_broken", f"{cause}.", remedy)
