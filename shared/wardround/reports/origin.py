"""Whose images a case was read from: the patient, the examination and the DICOM instances, or else its files."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from pydicom import Dataset, config
from pydicom.valuerep import DA, TM, validate_value

from wardround.imaging.dicom.instances import Instance, read_instance, values
from wardround.imaging.dicom.selection import choose_frames
from wardround.imaging.entries import open_entries, reading, source_name
from wardround.imaging.formats import find_images
from wardround.imaging.scans import Kind
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.study import Study

UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
# A report must have these, though they may be empty.
_REQUIRED = ("PatientID", "PatientName", "AccessionNumber", "StudyID", "ReferringPhysicianName")
OPTIONAL = ("IssuerOfPatientID", "StudyDescription")
_MOMENTS: dict[str, type[DA] | type[TM]] = {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}
PATIENT_AND_EXAMINATION = (*_REQUIRED, *OPTIONAL, *_MOMENTS, "PatientSex")
_KEYWORDS = (*UIDS, *PATIENT_AND_EXAMINATION)


@dataclass(frozen=True)
class ScanFile:
    """A scan that has no UID, and so is known by its content. FHIR prescribes SHA-1."""

    name: str
    size: int
    sha1: bytes


def read_files(study: Study, sources: Mapping[str, Path]) -> list[ScanFile]:
    """One for each input that is not DICOM."""
    files = []
    for path in (sources[name] for name in study.inputs):
        with open_entries(path) as entries:
            format_, images = find_images(source_name(path), entries)
            if format_ == "dicom":
                continue
            with images[0].open() as file:
                sha1 = hashlib.file_digest(cast(BufferedIOBase, file), "sha1").digest()
            files.append(ScanFile(images[0].name, images[0].size, sha1))
    return files


def read_origin(
    study: Study, sources: Mapping[str, Path], rules: Mapping[str, SeriesRule] | None = None
) -> list[Dataset]:
    """A header for each DICOM file that the reader takes from `sources`, in the order of the study's inputs.

    It is empty when no input is DICOM. An attribute that the file lacks is empty.
    """
    return [
        header for name in study.inputs for header in _read_input(sources[name], study.kind, (rules or {}).get(name))
    ]


def _read_input(path: Path, kind: Kind, rule: SeriesRule | None) -> list[Dataset]:
    name = source_name(path)
    with open_entries(path) as entries:
        format_, images = find_images(name, entries)
        if format_ != "dicom":
            return []
        frames, _ = choose_frames(name, [read_instance(entry, _KEYWORDS) for entry in images], kind, rule)
        return [_identity(instance) for instance in dict.fromkeys(frame.instance for frame in frames)]


def _identity(instance: Instance) -> Dataset:
    """Decoded, so that the source's character set no longer counts."""
    header, source = Dataset(), instance.header
    with reading(instance.entry.name):
        for keyword in (*UIDS, *_REQUIRED, *(keyword for keyword in OPTIONAL if source.get(keyword))):
            setattr(header, keyword, "\\".join(map(str, values(source, keyword))))
        for keyword, kind in _MOMENTS.items():
            setattr(header, keyword, _moment(instance.text(keyword), kind))
        sex = instance.text("PatientSex").upper()
        header.PatientSex = sex if sex in ("M", "F", "O") else ""
    return header


def _moment(text: str, kind: type[DA] | type[TM]) -> str:
    """Old files write 1994.11.05 and 11:20:00. What an anonymiser has left that is no date or time is dropped."""
    text = text.replace("." if kind is DA else ":", "")
    with suppress(ValueError):
        validate_value(kind.__name__, text, config.RAISE)
        kind(text)
        return text
    return ""
