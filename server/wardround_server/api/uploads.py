"""Streams a multipart body into a private folder, under names that say nothing of the patient.

Starlette's own form parser would keep up to 1 MiB of every part in memory, and the rest in the shared /tmp.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from wardround.errors import InputError
from wardround.protocol.study import Study
from wardround_server.refusals import TooLarge

MAX_UPLOAD_BYTES = 1 << 30
MAX_PICTURE_BYTES = 256 << 20
MAX_PARTS = 5000
MASK = "mask"
_FILE = "file"


async def receive_case(request: Request, study: Study, folder: Path, hold: Callable[[int], None]) -> dict[str, Path]:
    """A path for each input and the mask: a file, or a folder when the field came in several parts.

    `hold` is told of each number of bytes before they are written, and may refuse them.
    """
    fields = _fields(study)
    remedy = f"Send multipart/form-data, as curl does with {' '.join(f'-F {name}=@FILE' for name in fields)}"
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise InputError("upload_invalid", "The body is not a form with files.", remedy)
    _require_size(int(request.headers.get("content-length", 0)), study)
    writer = _PartWriter(folder, fields, remedy)
    received = 0
    try:
        parser = writer.parser(options[b"boundary"])
        async for chunk in request.stream():
            received += len(chunk)
            _require_size(received, study)
            hold(len(chunk))
            if chunk:
                await run_in_threadpool(parser.write, chunk)
    except FormParserError:
        raise InputError("upload_invalid", "The form is malformed.", remedy) from None
    finally:
        writer.close()
    if not writer.is_complete:
        raise InputError("upload_invalid", "The form is cut off.", remedy)
    missing = [field for field in fields if field not in writer.parts]
    if missing:
        raise InputError("input_missing", f"The study {study.name} also needs {', '.join(missing)}.", remedy)
    return {fields[field]: paths[0] if len(paths) == 1 else paths[0].parent for field, paths in writer.parts.items()}


def _require_size(size: int, study: Study) -> None:
    """The route's own limit is that of volumes."""
    limit = MAX_PICTURE_BYTES * len(study.inputs)
    if study.kind == "image" and size > limit:
        cause = f"The upload is over the limit of {limit >> 20} MiB for a case of the study {study.name}."
        raise TooLarge("body_too_large", cause, "Send one case in each request, cropped if need be.")


def _fields(study: Study) -> dict[str, str]:
    """The form's fields, and the input that each one fills. A single input also answers to its own name."""
    fields = {_FILE: study.inputs[0]} if len(study.inputs) == 1 else {name: name for name in study.inputs}
    return fields | ({MASK: MASK} if study.mask else {})


class _PartWriter:
    def __init__(self, folder: Path, fields: Mapping[str, str], remedy: str) -> None:
        self.parts: dict[str, list[Path]] = {}
        self.is_complete = False
        self._folder = folder
        self._fields = fields
        self._remedy = remedy
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._disposition = b""
        self._file: BinaryIO | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._open,
                "on_part_data": self._write,
                "on_part_end": self.close,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _open(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        field = options.get(b"name", b"").decode(errors="replace").lower()
        field = _FILE if field == self._fields.get(_FILE) else field
        if field not in self._fields:
            raise InputError("input_unknown", f'The study has no input "{field[:40]}".', self._remedy)
        if sum(map(len, self.parts.values())) == MAX_PARTS:
            cause = f"The form has more than {MAX_PARTS} parts."
            raise TooLarge("too_many_parts", cause, "Send one series, or send it as a zip.")
        paths = self.parts.setdefault(field, [])
        # The reader's errors quote these names.
        paths.append(self._folder / f"{field} (all parts)" / f"{field} (part {len(paths) + 1})")
        paths[-1].parent.mkdir(exist_ok=True)
        self._file = paths[-1].open("xb")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._file.write(memoryview(data)[start:end])

    def _end(self) -> None:
        self.is_complete = True

    def close(self) -> None:
        if self._file:
            self._file.close()
