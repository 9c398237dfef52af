"""What is kept of an answer beside its row: its heat map and its reports, in files or in the PACS."""

import base64
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image, ImageDraw

from wardround.cases.pacs import Pacs
from wardround.cases.search import HEAT_MAP_SUFFIX
from wardround.errors import WardroundError
from wardround.prediction.classifiers import Classifier
from wardround.prediction.result import Result
from wardround.protocol.results import HeatView, Prediction
from wardround.reports.fhir import diagnostic_report, fhir_bytes
from wardround.reports.origin import read_files, read_origin
from wardround.reports.wording import UNFAMILIAR

_MAX_NAME_BYTES = 160
_MAX_VIEWS = 4
_SIDE_PX = 336
_LINE_PX = 22


@dataclass(frozen=True)
class Outputs:
    """The folders to save in, and the PACS to store in."""

    heat_maps: Path | None = None
    fhir: Path | None = None
    dicom_sr: Path | None = None
    store_in: Pacs | None = None

    def make_folders(self) -> None:
        for folder in filter(None, (self.heat_maps, self.fhir, self.dicom_sr)):
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)

    def save(self, result: Result, prediction: Prediction, classifier: Classifier, sources: Mapping[str, Path]) -> None:
        """Notes each in `result` as it succeeds. Reports are made here, from headers that were never uploaded."""
        name, wants_sr = result.case.name, self.dicom_sr or self.store_in
        if self.heat_maps:
            result.files.append(_write_new(self.heat_maps, name, HEAT_MAP_SUFFIX, _heat_map_png(prediction)))
        origin = read_origin(classifier.study, sources, result.case.rules) if self.fhir or wants_sr else []
        if self.fhir:
            files = read_files(classifier.study, sources)
            content = fhir_bytes(diagnostic_report(prediction, classifier.labels, origin, files))
            result.files.append(_write_new(self.fhir, name, ".fhir.json", content))
        if not wants_sr:
            return
        # highdicom takes a second to import.
        from wardround.reports.structured import dicom_bytes, structured_report

        report = structured_report(prediction, classifier.labels, origin)
        if self.dicom_sr:
            result.files.append(_write_new(self.dicom_sr, name, ".sr.dcm", dicom_bytes(report)))
        if self.store_in:
            self.store_in.store(dicom_bytes(report), report.SOPInstanceUID)
            result.stored_uid = str(report.SOPInstanceUID)


def private(path: str, flags: int) -> int:
    """An opener for files that name patients."""
    return os.open(path, flags, 0o600)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot write {path}: {error.strerror}."
        raise WardroundError("output_unwritable", cause, "Check the path, its permissions and the disk.") from None


def _write_new(folder: Path, case_name: str, suffix: str, content: bytes) -> Path:
    """Named after the end of the case's path, with a number if that name is taken."""
    safe = re.sub(r"[^\w.-]+", "_", case_name).encode()[-_MAX_NAME_BYTES:].decode(errors="ignore")
    name, numbers = safe.strip("_.-") or "case", count(2)
    path = folder / f"{name}{suffix}"
    with writing(folder):
        while True:
            with suppress(FileExistsError), open(path, "xb", opener=private) as file:
                file.write(content)
                return path
            path = folder / f"{name}-{next(numbers)}{suffix}"


def _heat_map_png(prediction: Prediction) -> bytes:
    """The hottest views as the model saw them, and under each the same with its heat."""
    views = (prediction.heat_map or ())[:_MAX_VIEWS]
    sheet = Image.new("RGB", (len(views) * _SIDE_PX, 2 * _SIDE_PX + 3 * _LINE_PX))
    for column, view in enumerate(views):
        picture, left = _decoded(view.picture_png), column * _SIDE_PX
        sheet.paste(picture, (left, _LINE_PX))
        sheet.paste(Image.alpha_composite(picture, _decoded(view.overlay_png)), (left, _LINE_PX + _SIDE_PX))
        _write(sheet, left, 0, _caption(view))
    bottom = _LINE_PX + 2 * _SIDE_PX
    _write(sheet, 0, bottom, "Research use only" + f": {UNFAMILIAR}" * prediction.unfamiliar)
    _write(sheet, 0, bottom + _LINE_PX, f"Version {prediction.model_version} of {prediction.study}")
    content = io.BytesIO()
    sheet.save(content, "PNG")
    return content.getvalue()


def _caption(view: HeatView) -> str:
    parts = "" if view.input == "path" else view.input, f"{view.plane} slice {view.slice}" if view.plane else ""
    return ", ".join(filter(None, parts)) or "As the model saw it"


def _decoded(png: str) -> Image.Image:
    image = Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]).convert("RGBA")
    return image.resize((_SIDE_PX, _SIDE_PX), Image.Resampling.BICUBIC)


def _write(sheet: Image.Image, left: int, top: int, text: str) -> None:
    ImageDraw.Draw(sheet).text((left + 6, top + 3), text, "white", font_size=14)
