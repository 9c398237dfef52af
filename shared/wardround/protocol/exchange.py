"""How a task of any length travels in short messages, each of which is safe to repeat.

`start` carries a task, and `poll` its id. The site waits a moment for the task to end, and answers with its reply, its
progress, or a `Status`. `cancel` carries a study's name, and ends all work for that study.
"""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from wardround.errors import MismatchError
from wardround.protocol.base import Frozen
from wardround.protocol.replies import Failure, Progress, Reply
from wardround.protocol.versions import PROTOCOL_VERSION, Versions

PART_BYTES = 4 << 20

Order = Literal["start", "poll", "cancel"]


class Status(Frozen):
    """`accepted`: the task has made no progress since the last answer. `unknown`: the site does not hold the task."""

    step: Literal["accepted", "unknown"]


Answer = Annotated[Reply | Progress | Status, Field(discriminator="step")]
ANSWER: TypeAdapter[Answer] = TypeAdapter(Answer)


def task_id(encoded_task: bytes) -> bytes:
    return hashlib.sha256(encoded_task).digest()


def refusal(error: MismatchError) -> Failure:
    return Failure(code="protocol_mismatch" if error.code == "protocol_mismatch" else "message_invalid")


def split(content: bytes) -> dict[str, dict[str, Any]]:
    """Numbered parts that fit one request each, and name the protocol so that any release can check it."""
    return {
        str(number): {"protocol": PROTOCOL_VERSION, "bytes": content[start : start + PART_BYTES]}
        for number, start in enumerate(range(0, len(content), PART_BYTES))
    }


def join(parts: Mapping[str, Mapping[str, Any]]) -> bytes:
    try:
        Versions(protocol=parts["0"]["protocol"]).require_same("The other side")
        return b"".join(parts[str(number)]["bytes"] for number in range(len(parts)))
    except (KeyError, TypeError, ValueError) as error:
        raise MismatchError(
            "message_invalid", "A message did not come from wardround.", "Check what runs on the other side."
        ) from error
