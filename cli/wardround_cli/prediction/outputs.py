"""What is kept of an answer beside its row: its heat map and its reports, in files or in the PACS."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from wardround.errors import WardroundError
from wardround.protocol.results import Prediction
from wardround.reports.fhir import diagnostic_report, fhir_bytes
from wardround.reports.origin import read_origin
from wardround_cli.prediction.classifiers import Classifier
from wardround_cli.prediction.pacs import Pacs
from wardround_cli.prediction.pictures import heat_map_png
from wardround_cli.prediction.results import Result

HEAT_MAP_SUFFIX = ".heat-map.png"
_MAX_NAME_BYTES = 160


@dataclass(frozen=True)
class Outputs:
    heat_maps: Path | None
    fhir: Path | None
    dicom_sr: Path | None
    store_in: Pacs | None

    def make_folders(self) -> None:
        for folder in filter(None, (self.heat_maps, self.fhir, self.dicom_sr)):
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)

    def save(self, result: Result, prediction: Prediction, classifier: Classifier, sources: Mapping[str, Path]) -> None:
        """Notes each in `result` as it succeeds. Reports are made here, from headers that were never uploaded."""
        name, wants_sr = result.case.name, self.dicom_sr or self.store_in
        if self.heat_maps:
            result.files.append(_write_new(self.heat_maps, name, HEAT_MAP_SUFFIX, heat_map_png(prediction)))
        origin = read_origin(classifier.study, sources) if self.fhir or wants_sr else []
        if self.fhir:
            content = fhir_bytes(diagnostic_report(prediction, classifier.labels, origin))
            result.files.append(_write_new(self.fhir, name, ".fhir.json", content))
        if not wants_sr:
            return
        # highdicom takes a second to import.
        from wardround.reports.structured import dicom_bytes, structured_report

        report = structured_report(prediction, classifier.labels, origin)
        if self.dicom_sr:
            result.files.append(_write_new(self.dicom_sr, name, ".sr.dcm", dicom_bytes(report)))
        if self.store_in:
            self.store_in.store(report)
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
