"""The headers of a folder's DICOM files, to find an examination by its number, or to sort many series into cases."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from wardround.cases.folder import Folder
from wardround.cases.rows import as_whole_number
from wardround.errors import ImageError, InputError
from wardround.imaging.dicom.frames import frames_of
from wardround.imaging.dicom.instances import read_instance
from wardround.imaging.dicom.selection import grouped, is_localiser, loose_stacks, series_key, stack_key
from wardround.imaging.entries import Entry, file_entry, reading
from wardround.imaging.scans import Kind


@dataclass(frozen=True, slots=True)
class DicomFile:
    """Without its header, since a folder may have a hundred thousand. `places` are its frames' positions."""

    path: Path
    is_image: bool
    examination: Hashable = None
    series: Hashable = None
    is_localiser: bool = False
    frame_count: int = 0
    places: bytes = b""
    stack: Hashable = None


class HeaderCache(Protocol):
    def remembered(self, key: object, files: list[str], read: Callable[[], Any]) -> Any:
        """What `read` gives, or gave when `files` were as they are now."""


class Examinations:
    """Finds an examination in a raw export by one attribute: its accession number or study UID."""

    def __init__(self, folder: Folder, keyword: str, cache: HeaderCache | None) -> None:
        self._folder, self._keyword = folder, keyword
        self._files: dict[str, list[str]] = defaultdict(list)
        self._patients: dict[str, set[str]] = defaultdict(set)
        for directory, files in folder.walk():
            read = partial(self._read, files)
            headers = cache.remembered((keyword, directory), files, read) if cache else read()
            for file, (value, patient) in zip(files, headers, strict=True):
                self._files[value.casefold()].append(file)
                self._patients[value.casefold()].add(patient)

    def files(self, value: str) -> list[str]:
        value = value if value.casefold() in self._files else as_whole_number(value)
        patients = self._patients.get(value.casefold())
        if not patients:
            raise InputError(
                "missing",
                f"No DICOM file in the folder has the {self._keyword} {value}.",
                "Export it, or correct the row. A spreadsheet drops leading zeros unless the column is text.",
            )
        if len(patients) > 1:
            cause = f"Files of {len(patients)} patients have the {self._keyword} {value}."
            raise InputError("ambiguous_path", cause, "Name cases by study UID or by path instead.")
        return self._files[value.casefold()]

    def _read(self, files: list[str]) -> list[tuple[str, str]]:
        return [self._value_and_patient(self._folder.root / file) for file in files]

    def _value_and_patient(self, path: Path) -> tuple[str, str]:
        try:
            with reading(path.name):
                instance = read_instance(file_entry(path), [self._keyword])
                return instance.text(self._keyword), instance.text("PatientID")
        except ImageError:  # An export also holds viewers and logs.
            return "", ""


def read_dicom_file(path: Path, entry: Entry) -> DicomFile:
    instance = read_instance(entry, ["StudyInstanceUID"])
    with reading(entry.name):
        if not instance.is_image:
            return DicomFile(path, False)
        text = instance.text
        return DicomFile(
            path,
            True,
            # Where an anonymiser has removed the UIDs, only the folder tells two patients apart.
            examination=(
                text("PatientID"),
                text("StudyInstanceUID") or (not text("SeriesInstanceUID") and path.parent),
            ),
            series=(series_key(instance), None if text("SeriesInstanceUID") else path.parent),
            is_localiser=is_localiser(instance),
            frame_count=instance.frame_count,
            places=b"".join(frame.position_mm.tobytes() for frame in frames_of(instance) if instance.has_positions),
            stack=stack_key(instance),
        )


def dicom_cases(files: Iterable[DicomFile], kind: Kind, has_rule: bool) -> list[list[Path]]:
    """The files of each case, as the reader would tell them apart. A series rule picks within an examination."""
    examinations = grouped((file for file in files if file.is_image), lambda file: file.examination)
    cases = examinations if has_rule else [case for each in examinations for case in _examination_cases(each, kind)]
    return [[file.path for file in case] for case in cases]


def _examination_cases(files: list[DicomFile], kind: Kind) -> list[list[DicomFile]]:
    files = [file for file in files if not file.is_localiser] or files
    series = [copy for each in grouped(files, lambda file: file.series) for copy in _copies(each)]
    if kind == "volume":
        return [each for each in series if _is_stack(each)] or _rejoined(files) or series
    return [case for each in series for case in ([each] if _is_stack(each) else ([file] for file in each))]


def _rejoined(files: list[DicomFile]) -> list[list[DicomFile]]:
    """Stacks whose slices each have a series UID of their own."""
    return [copy for stack in loose_stacks(files, lambda file: file.stack) for copy in _copies(stack)]


def _copies(series: list[DicomFile]) -> list[list[DicomFile]]:
    """Folders with slices in the same places are no parts of one volume, unless one only repeats some of another."""
    folders = grouped(series, lambda file: file.path.parent)
    places = {index: frozenset(file.places for file in folder) for index, folder in enumerate(folders)}
    distinct = set(places.values())
    covered = {own for own in distinct if any(own < other for other in distinct)}
    whole = [own for own in places.values() if own not in covered]
    return folders if sum(map(len, whole)) > len(frozenset().union(*whole)) else [series]


def _is_stack(series: list[DicomFile]) -> bool:
    return sum(file.frame_count for file in series) > 1 and any(file.places for file in series)
