"""Tells formats apart by their content: exports often have no extension, or a wrong one."""

import re
import zlib
from pathlib import Path
from typing import Literal

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, damaged, open_entries, reading, source_name
from wardround.imaging.scans import Kind

Format = Literal["dicom", "nifti", "photograph"]

GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 4096
_DICOM_PREAMBLE_BYTES = 132
# DICOM comes first, because its preamble may be a TIFF header.
_SIGNATURES: list[tuple[Format, re.Pattern[bytes]]] = [
    ("dicom", re.compile(rb".{128}DICM", re.DOTALL)),
    ("photograph", re.compile(rb"\xff\xd8\xff|\x89PNG|II[*+]\x00|MM\x00[*+]|BM.{13}\x00{3}", re.DOTALL)),
    ("nifti", re.compile(rb".{344}n\+1\x00|.{4}n\+2\x00", re.DOTALL)),
    # Old archives drop the preamble, and start with an early element of group 2 or 8.
    ("dicom", re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00(?:UL|OB|UI|CS|DA|.\x00\x00\x00)", re.DOTALL)),
]


def sniff(entry: Entry) -> Format | None:
    with reading(entry.name), entry.open() as file:
        head = file.read(_HEAD_BYTES)
    if not head.startswith(GZIP_MAGIC):
        return _match(head)
    try:
        inner = _match(zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES))
    except zlib.error:
        return None
    return "nifti" if inner == "nifti" else None


def _match(head: bytes) -> Format | None:
    return next((name for name, signature in _SIGNATURES if signature.match(head)), None)


def find_images(name: str, entries: list[Entry]) -> tuple[Format, list[Entry]]:
    """The DICOM files among `entries`, or else the one other image. Exports put previews beside their DICOM."""
    found = [(format_, entry) for entry in entries if (format_ := sniff(entry))]
    if dicom := [entry for format_, entry in found if format_ == "dicom"]:
        _require_no_failed_copy(entries, dicom)
        return "dicom", dicom
    if not found:
        raise ImageError(
            "not_an_image",
            f"{name} is empty." if not any(entry.size for entry in entries) else f"{name} holds no image.",
            "Give DICOM, NIfTI (.nii or .nii.gz), JPEG, PNG, TIFF or BMP, or a folder or zip of a series.",
        )
    if len(found) > 1:
        raise ImageError(
            "several_images",
            f"{name} holds {len(found)} separate images, such as {found[0][1].name} and {found[1][1].name}.",
            "Name one of them. Only DICOM files are put together into a volume.",
        )
    return found[0][0], [found[0][1]]


def _require_no_failed_copy(entries: list[Entry], dicom: list[Entry]) -> None:
    """An empty file that is named like the slices beside it is one of them. At either end it leaves no gap."""
    slice_names = {re.sub(r"\d+", "0", entry.name) for entry in dicom}
    for entry in entries:
        if entry.size < _DICOM_PREAMBLE_BYTES and re.sub(r"\d+", "0", entry.name) in slice_names:
            raise damaged(entry.name, f"it has only {entry.size} bytes")


def looks_like_image(path: Path) -> bool:
    """Whether a file, folder or zip is meant as an image. One that is damaged or refused counts."""
    try:
        with open_entries(path) as entries:
            return any(_is_image(entry) for entry in entries)
    except ImageError:
        return path.is_file() or path.is_dir()


def _is_image(entry: Entry) -> bool:
    if (format_ := sniff(entry)) != "dicom":
        return format_ is not None
    from wardround.imaging.dicom.instances import read_instance

    return read_instance(entry).is_image


def guess_kind(path: Path) -> Kind:
    """Which kind of study the source suits, from its headers alone."""
    with open_entries(path) as entries:
        format_, images = find_images(source_name(path), entries)
        if format_ != "dicom":
            return "image" if format_ == "photograph" else "volume"
        from wardround.imaging.dicom.instances import read_instance
        from wardround.imaging.dicom.selection import group_series

        found = group_series([instance for instance in map(read_instance, images) if instance.is_image])
        return "volume" if any(series.is_stack for series in found) else "image"
