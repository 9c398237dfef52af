"""Classifies one uploaded case. Nothing of the upload is kept or logged."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from wardround.errors import InputError
from wardround.protocol.results import Prediction
from wardround_server.api.access import NameInPath, TheService, allow, guarded_router
from wardround_server.api.uploads import MASK, MAX_UPLOAD_BYTES, receive_case
from wardround_server.predictors import Predictors
from wardround_server.refusals import Conflict, Unavailable

MAX_COMPUTING = 2
MAX_IN_PROGRESS = 32

router = guarded_router("predictions")

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"type": "object", "properties": {"file": _FILES, MASK: _FILES}, "additionalProperties": _FILES}


class Workload:
    """Bounds the memory of decoded volumes, and the disk of those that wait. Only the event loop uses it."""

    def __init__(self) -> None:
        self.computing = anyio.CapacityLimiter(MAX_COMPUTING)
        self._in_progress = 0

    @asynccontextmanager
    async def private_folder(self, parent: Path) -> AsyncIterator[Path]:
        if self._in_progress == MAX_IN_PROGRESS:
            cause = f"The coordinator is already working on {MAX_IN_PROGRESS} predictions."
            raise Unavailable("busy", cause, "Try again in a few seconds.")
        folder = Path(tempfile.mkdtemp(dir=parent))
        self._in_progress += 1
        try:
            yield folder
        finally:
            self._in_progress -= 1
            await run_in_threadpool(shutil.rmtree, folder)


@router.post(
    "/v1/studies/{study}/predictions",
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
@allow("admin", "clinician", max_bytes=MAX_UPLOAD_BYTES)
async def predict(study: NameInPath, request: Request, service: TheService) -> Prediction:
    """Send `file`, or one field for each named input, and `mask` if the study uses one.
    A field that comes in several parts is one DICOM series."""
    view, version = await run_in_threadpool(service.study, study)
    if version is None:
        cause = f"The study {study} has no published model yet."
        raise Conflict("no_published_model", cause, "Ask its coordinator to run a round, or to publish a version.")
    workload: Workload = request.app.state.workload
    async with workload.private_folder(service.state.uploads) as folder:
        sources = await receive_case(request, view.settings, folder)
        return await anyio.to_thread.run_sync(
            _predict, service.predictors, version, sources, folder, limiter=workload.computing
        )


def _predict(predictors: Predictors, version: Path, sources: dict[str, Path], folder: Path) -> Prediction:
    def without_folder(text: str) -> str:
        return text.replace(f"{folder.resolve()}{os.sep}", "").replace(f"{folder}{os.sep}", "")

    mask = sources.pop(MASK, None)
    try:
        prediction = predictors.get(version).predict(sources, mask)
    except InputError as error:
        raise InputError(error.code, without_folder(error.cause), without_folder(error.remedy)) from None
    return prediction.model_copy(update={"notes": tuple(map(without_folder, prediction.notes))})
