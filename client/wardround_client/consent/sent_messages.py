"""Describes a message that is about to leave the site, for the site's log."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np
from pydantic import Field

from wardround.protocol.base import Frozen

_UNSHOWN = {"secret"}


class SentField(Frozen):
    """An array has a `dtype` and a `shape`. Anything else is small enough to show its `value`."""

    name: str
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    value: Any = None
    bytes: int
    sha256: str


class SentMessage(Frozen):
    """A message that went `times` times. For progress, the rest describes the last of them."""

    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    last_at: datetime = Field(default_factory=lambda sent: sent["at"])
    times: int = 1
    study: str | None = None
    round: int | None = None
    domain: str | None = None
    step: str
    fields: tuple[SentField, ...]
    bytes: int
    sha256: str


def departure(step: str, fields: Mapping[str, Any], content: bytes, **address: Any) -> SentMessage:
    """`content` is the message as it is sent, and `address` its study, round and domain."""
    return SentMessage(step=step, fields=tuple(_described(fields)), **_measured(content), **address)


def _described(fields: Mapping[str, Any], prefix: str = "") -> Iterator[SentField]:
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            yield SentField(name=prefix + name, dtype=str(value.dtype), shape=value.shape, **_measured(value.tobytes()))
        elif _holds_arrays(value):
            yield from _described(value, f"{prefix}{name}.")
        elif value is not None and name != "step":
            shown = None if name in _UNSHOWN else value
            yield SentField(name=prefix + name, value=shown, **_measured(json.dumps(value).encode()))


def _holds_arrays(value: object) -> bool:
    parts = value.values() if isinstance(value, dict) else ()
    return any(isinstance(each, np.ndarray) or _holds_arrays(each) for each in parts)


def _measured(content: bytes) -> dict[str, Any]:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
