"""Finds an examination in a raw export by its accession number or study UID."""

import warnings
from dataclasses import dataclass, field

import pydicom

from wardround.errors import InputError
from wardround_client.dataset.cache import Cache, entry_name
from wardround_client.dataset.folder import Folder


@dataclass(slots=True)
class _Examination:
    files: list[str] = field(default_factory=list)
    patients: set[str] = field(default_factory=set)


class Export:
    """Reads each file's header once; afterwards only a directory that changed is read again."""

    def __init__(self, folder: Folder, cache: Cache, keyword: str) -> None:
        self._keyword = keyword
        self._examinations: dict[str, _Examination] = {}
        for directory, files in folder.walk():
            entry, stamp = entry_name(keyword, directory), cache.stamp(files)
            if (headers := cache.facts(entry, stamp)) is None:
                headers = [self._header(folder.full(file)) for file in files]
                cache.store(entry, stamp, headers)
            for file, (value, patient) in zip(files, headers, strict=True):
                if value:
                    examination = self._examinations.setdefault(value.casefold(), _Examination())
                    examination.files.append(file)
                    examination.patients.add(patient)

    def files(self, value: str) -> list[str]:
        examination = self._examinations.get(value.casefold())
        if examination is None:
            raise InputError(
                "missing",
                f"No DICOM file in the folder has the {self._keyword} {value}.",
                "Export it, or correct the row. A spreadsheet drops leading zeros unless the column is text.",
            )
        if len(examination.patients) > 1:
            cause = f"Files of {len(examination.patients)} patients have the {self._keyword} {value}."
            raise InputError("ambiguous_path", cause, "Name cases by study UID or by path instead.")
        return examination.files

    def _header(self, path: str) -> tuple[str, str]:
        try:
            with warnings.catch_warnings(action="ignore"):
                tags = [self._keyword, "PatientID"]
                header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=tags, force=True)
                return str(header.get(self._keyword) or "").strip(), str(header.get("PatientID") or "")
        except Exception:  # An export also holds viewers, logs and reports.
            return "", ""
