"""Sorts the DICOM files of many examinations into cases, by the rules that the reader has for one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from wardround.imaging.dicom.geometry import has_positions, positions
from wardround.imaging.dicom.instances import read_instance
from wardround.imaging.dicom.selection import group_series, is_localiser
from wardround.imaging.entries import Entry, reading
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


def read_dicom_file(path: Path, entry: Entry) -> DicomFile:
    instance = read_instance(entry, ["StudyInstanceUID"])
    with reading(entry.name):
        if not instance.is_image:
            return DicomFile(path, False)
        group_series([instance])  # It refuses a file that is cut off before it has named its series.
        text = instance.text
        return DicomFile(
            path,
            True,
            # Where an anonymiser has removed the UIDs, only the folder tells two patients apart.
            examination=(
                text("PatientID"),
                text("StudyInstanceUID") or (not text("SeriesInstanceUID") and path.parent),
            ),
            series=text("SeriesInstanceUID") or (path.parent, text("SeriesNumber"), text("SeriesDescription")),
            is_localiser=is_localiser(instance),
            frame_count=instance.frame_count,
            places=positions(instance).tobytes() if has_positions(instance) else b"",
        )


def dicom_cases(files: Iterable[DicomFile], kind: Kind) -> list[list[Path]]:
    """The files of each case."""
    examinations = _grouped((file for file in files if file.is_image), lambda file: file.examination)
    return [[file.path for file in case] for each in examinations for case in _examination_cases(each, kind)]


def _examination_cases(files: list[DicomFile], kind: Kind) -> list[list[DicomFile]]:
    files = [file for file in files if not file.is_localiser] or files
    series = [copy for each in _grouped(files, lambda file: file.series) for copy in _copies(each)]
    if kind == "volume":
        return [each for each in series if _is_stack(each)] or series
    return [case for each in series for case in ([each] if _is_stack(each) else ([file] for file in each))]


def _copies(series: list[DicomFile]) -> list[list[DicomFile]]:
    """Folders with slices in the same places are no parts of one volume, unless one only repeats some of another."""
    folders = _grouped(series, lambda file: file.path.parent)
    places = {index: frozenset(file.places for file in folder) for index, folder in enumerate(folders)}
    distinct = set(places.values())
    covered = {own for own in distinct if any(own < other for other in distinct)}
    whole = [own for own in places.values() if own not in covered]
    return folders if sum(map(len, whole)) > len(frozenset().union(*whole)) else [series]


def _is_stack(series: list[DicomFile]) -> bool:
    return sum(file.frame_count for file in series) > 1 and bool(series[0].places)


def _grouped(files: Iterable[DicomFile], key: Callable[[DicomFile], Hashable]) -> list[list[DicomFile]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return list(groups.values())
