"""Classifies one uploaded case, and counts the unfamiliar ones. Nothing of the upload is kept or logged."""

import datetime
import logging
import os
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import anyio
from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from wardround.errors import InputError, WardroundError
from wardround.imaging.series_rules import SeriesRule, with_picks
from wardround.protocol.labels import Label
from wardround.protocol.results import Prediction
from wardround.protocol.study import Study
from wardround.protocol.views import DailyCounts, StudyView
from wardround_server.api.access import Caller, NameInPath, TheService, allow, guarded_router
from wardround_server.api.load import busy
from wardround_server.api.uploads import MASK, MAX_UPLOAD_BYTES, receive_case
from wardround_server.prediction.upload_space import UploadSpace
from wardround_server.refusals import Unavailable
from wardround_server.service import Service, no_published_model
from wardround_server.store import answers
from wardround_server.store.tables import now

MAX_COMPUTING = 16
MAX_PICKS = 32
# The database and the models may be on the same disk.
MAX_HELD_BYTES = 4 << 30
# What one token leaves is room for the largest case.
MAX_HELD_BYTES_PER_TOKEN = MAX_HELD_BYTES - MAX_UPLOAD_BYTES
VERSION_HEADER = "Wardround-Model-Version"
MEDIA_TYPES = {"json": "application/json", "fhir": "application/fhir+json", "dicom": "application/dicom"}
Format = Literal["json", "fhir", "dicom"]
Picks = Annotated[
    tuple[str, ...],
    Query(max_length=MAX_PICKS, description="A series or volume, as number=3, phase=2 or t2.echo=1; or segment=GTV"),
]
Days = Annotated[int, Query(ge=1, le=3660, description="How far back, today included")]

router = guarded_router("predictions")
log = logging.getLogger(__name__)

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"type": "object", "properties": {"file": _FILES, MASK: _FILES}, "additionalProperties": _FILES}


@dataclass(eq=False)
class Upload:
    folder: Path
    token_id: int | str
    held_bytes: int = 0


class Workload:
    """Bounds the threads of predictions, and the disk of those that wait. Only the event loop changes it."""

    def __init__(self, space: UploadSpace) -> None:
        self.computing = anyio.CapacityLimiter(MAX_COMPUTING)
        self.uploads: set[Upload] = set()
        self._space = space

    @asynccontextmanager
    async def upload(self, token_id: int | str) -> AsyncIterator[Upload]:
        upload = Upload(self._space.new_folder(), token_id)
        self.uploads.add(upload)
        try:
            yield upload
        finally:
            self.uploads.remove(upload)
            with anyio.CancelScope(shield=True):
                await run_in_threadpool(shutil.rmtree, upload.folder)

    def hold(self, upload: Upload, more_bytes: int) -> None:
        upload.held_bytes += more_bytes
        if sum(each.held_bytes for each in self.uploads) > MAX_HELD_BYTES:
            raise busy(f"{MAX_HELD_BYTES >> 30} GiB of uploads")
        if sum(each.held_bytes for each in self.uploads if each.token_id == upload.token_id) > MAX_HELD_BYTES_PER_TOKEN:
            raise busy(f"{MAX_HELD_BYTES_PER_TOKEN >> 30} GiB of this token's uploads")


@router.post(
    "/v1/studies/{study}/predictions",
    response_model=Prediction,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}},
)
@allow("admin", "clinician", max_bytes=MAX_UPLOAD_BYTES, work="predictions")
async def predict(
    study: NameInPath,
    request: Request,
    service: TheService,
    token: Caller,
    heat_map: Annotated[bool, Query(description="Also draw what drove the answer. Only for JSON.")] = False,
    format: Annotated[Format, Query(description="A FHIR DiagnosticReport, or a DICOM structured report")] = "json",
    pick: Picks = (),
) -> Response:
    """Send `file`, or one field for each named input, and `mask` if the study uses one.
    A field that comes in several parts is one DICOM series."""
    view, version = await run_in_threadpool(service.study, study)
    if version is None:
        raise no_published_model(study)
    rules = _rules(view.settings, pick)
    workload: Workload = request.app.state.workload
    with _disk_errors_explained():
        async with workload.upload(token.id) as upload:
            sources = await receive_case(request, view.settings, upload.folder, partial(workload.hold, upload))
            is_drawn = heat_map and format == "json"
            work = partial(_predict, service, view, sources, rules, upload.folder, is_drawn, format)
            return await anyio.to_thread.run_sync(work, limiter=workload.computing)


@router.get("/v1/studies/{study}/unfamiliar")
@allow("admin", "coordinator", "clinician")
def count_unfamiliar(study: NameInPath, service: TheService, days: Days = 90) -> list[DailyCounts]:
    """One entry for each day and version with a prediction, oldest first. Other processes' counts lag by 10 s."""
    service.study(study)
    service.tally.flush()
    with service.database.reading() as session:
        rows = answers.since(session, study, now().date() - datetime.timedelta(days=days - 1))
        return [DailyCounts.model_validate(row, from_attributes=True) for row in rows]


def _rules(study: Study, picks: Sequence[str]) -> dict[str, SeriesRule]:
    parts = [pick.partition("=") for pick in picks]
    return with_picks({}, study.inputs, {name: value for name, _, value in parts})


def _predict(
    service: Service,
    study: StudyView,
    sources: dict[str, Path],
    rules: dict[str, SeriesRule],
    folder: Path,
    heat_map: bool,
    format_: Format,
) -> Response:
    def without_folder(text: str) -> str:
        return text.replace(f"{folder.resolve()}{os.sep}", "").replace(f"{folder}{os.sep}", "")

    mask = sources.pop(MASK, None)
    predictor = service.predictor(study.name)
    try:
        prediction = predictor.predict(sources, mask, heat_map, rules)
        if format_ == "json":
            notes = tuple(map(without_folder, prediction.notes))
            content = prediction.model_copy(update={"notes": notes}).model_dump_json().encode()
        else:
            # A label may have got its code since the version was made, or the version its label since the lookup.
            labels = (*predictor.manifest.study.labels, *study.labels)
            content = _report(format_, prediction, study.settings, labels, sources, rules)
    except InputError as error:
        error.cause = without_folder(error.cause)
        error.remedy = without_folder(error.remedy)
        raise
    except WardroundError:
        raise
    except Exception as error:
        # The log gets the place of the error and not its text, which may quote the upload.
        raise RuntimeError(type(error).__name__).with_traceback(error.__traceback__) from None
    service.tally.count(prediction)
    return Response(content, headers={VERSION_HEADER: str(prediction.model_version)}, media_type=MEDIA_TYPES[format_])


def _report(
    format_: Format,
    prediction: Prediction,
    study: Study,
    labels: Sequence[Label],
    sources: dict[str, Path],
    rules: dict[str, SeriesRule],
) -> bytes:
    # highdicom takes a second to import, and a JSON answer needs none of these.
    from wardround.reports.fhir import diagnostic_report, fhir_bytes
    from wardround.reports.origin import read_files, read_origin

    origin = read_origin(study, sources, rules)
    if format_ == "fhir":
        return fhir_bytes(diagnostic_report(prediction, labels, origin, read_files(study, sources)))
    from wardround.reports.structured import dicom_bytes, structured_report

    return dicom_bytes(structured_report(prediction, labels, origin))


@contextmanager
def _disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.error("Cannot hold an upload in the state folder: %s.", error.strerror)
        cause = f"The coordinator cannot hold the upload: {error.strerror}."
        raise Unavailable("storage_unavailable", cause, "Ask its operator to check its disk.") from None
