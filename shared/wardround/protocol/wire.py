"""A message as bytes: one safetensors file that holds its arrays and, as one more array, its JSON."""

import re
from typing import Annotated, Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import (
    BaseModel,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    TypeAdapter,
    ValidationInfo,
)

from wardround.errors import MismatchError

T = TypeVar("T")
_JSON = "json"
# Where an array was set aside, as JSON spells it. No text in a message holds a control character.
_PLACE = re.compile(r'"\\u0000(\d+)"')


def _set_aside(array: np.ndarray, info: SerializationInfo) -> Any:
    if info.context is None:
        return array
    info.context.append(array)
    return f"\0{len(info.context) - 1}"


def _take_back(value: Any, info: ValidationInfo) -> np.ndarray:
    array = info.context.pop(value, None) if isinstance(value, str) and info.context else value
    if not isinstance(array, np.ndarray) or not np.isfinite(array).all():
        raise ValueError("expected an array of finite numbers")
    return array


Array = Annotated[np.ndarray, PlainValidator(_take_back), PlainSerializer(_set_aside)]


def encode(message: BaseModel) -> bytes:
    """Pydantic may write a member of a union twice and keep the second, so only the arrays that the JSON names go."""
    set_aside: list[np.ndarray] = []
    arrays: dict[str, np.ndarray] = {}

    def keep(place: re.Match[str]) -> str:
        key = str(len(arrays))
        arrays[key] = np.asarray(set_aside[int(place[1])], order="C")
        return f'"{key}"'

    text = _PLACE.sub(keep, message.model_dump_json(context=set_aside))
    return safetensors.numpy.save({**arrays, _JSON: np.frombuffer(text.encode(), np.uint8)})


def decode(content: bytes, expected: TypeAdapter[T]) -> T:
    try:
        arrays = safetensors.numpy.load(content)
        message = expected.validate_json(arrays.pop(_JSON).tobytes(), context=arrays)
        if arrays:
            raise ValueError("arrays that belong to no field")
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise MismatchError(
            "message_invalid",
            "A message or stored file is damaged, or comes from another protocol version.",
            "Install the same wardround release on both sides, or restore the file from a backup.",
        ) from error
    return message
