"""Tells formats apart by their content: exports often have no extension, or a wrong one."""

import re
import zlib
from pathlib import Path
from typing import Literal

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, damaged, open_entries, reading, source_name
from wardround.imaging.scans import Kind

Format = Literal["dicom", "nifti", "photograph", "nrrd", "metaimage", "webp"]
PICTURE_FORMATS = ("photograph", "webp")
# Tools leave these beside a scan as drawings and previews, so they are read only where there is nothing else.
SIDE_FORMATS = ("nrrd", "metaimage", "webp")

ACCEPTED: dict[Kind | None, str] = {
    "image": "a DICOM image, or a JPEG, PNG, TIFF, BMP or WebP picture",
    "volume": "a DICOM series as a folder or zip, or a NIfTI, NRRD or MHA file",
    None: "DICOM, NIfTI, NRRD, MHA, JPEG, PNG, TIFF, BMP or WebP, or a folder or zip of a series",
}

GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 4096
_DICOM_PREAMBLE_BYTES = 132
# DICOM comes first, because its preamble may be a TIFF header.
SIGNATURES: list[tuple[Format, re.Pattern[bytes]]] = [
    ("dicom", re.compile(rb".{128}DICM", re.DOTALL)),
    ("photograph", re.compile(rb"\xff\xd8\xff|\x89PNG|II[*+]\x00|MM\x00[*+]|BM.{13}\x00{3}", re.DOTALL)),
    ("nifti", re.compile(rb".{344}n\+1\x00|.{4}n\+2\x00", re.DOTALL)),
    ("nrrd", re.compile(rb"NRRD000\d")),
    ("metaimage", re.compile(rb"(?:\w+ ?=.*\n){0,20}(?:ObjectType ?= ?Image|NDims ?= ?\d)")),
    ("webp", re.compile(rb"RIFF.{4}WEBP", re.DOTALL)),
    # Old archives drop the preamble, and start with an early element of group 2 or 8.
    ("dicom", re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00(?:UL|OB|UI|CS|DA|.\x00\x00\x00)", re.DOTALL)),
]
UNREAD_FORMATS = {
    "AVIF": rb".{4}ftypavi[fs]",
    "HEIC": rb".{4}ftyp(he[iv].|m[is]f1)",
    "a video": rb".{4}ftyp|RIFF.{4}AVI ",
    "GIF": rb"GIF8[79]a",
    "JPEG 2000": rb".{4}jP  |\xff\x4f\xff\x51",
    "JPEG XL": rb".{4}JXL |\xff\x0a",
    "PDF": rb"%PDF",
    "the header of an Analyze or two-file NIfTI volume": rb"\x5c\x01\x00\x00|\x00\x00\x01\x5c",
    "a Philips PAR header": rb"# === DATA DESCRIPTION FILE",
    "a NumPy array": rb"\x93NUMPY",
    "HDF5 or MINC": rb"\x89HDF|CDF[\x01\x02]",
    "a 7z or RAR archive": rb"7z\xbc\xaf|Rar!",
    "packed with gzip, and no NIfTI": rb"\x1f\x8b",
}
# An archive, or the header of a volume that is not read. Office files and programs are zips too, and hold no scan.
MAY_HOLD_A_SCAN = re.compile(
    rb"PK\x03\x04(?!.*(?:Content_Types|_rels/|docProps/|mimetype|META-INF))|7z\xbc\xaf|Rar!"
    rb"|\x5c\x01\x00\x00|\x00\x00\x01\x5c|# === DATA DESCRIPTION FILE",
    re.DOTALL,
)


def _head(entry: Entry) -> bytes:
    with reading(entry.name), entry.open() as file:
        return file.read(_HEAD_BYTES)


def sniff(entry: Entry) -> Format | None:
    head = _head(entry)
    if not head.startswith(GZIP_MAGIC):
        return _match(head)
    try:
        inner = _match(zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES))
    except zlib.error:
        return None
    return "nifti" if inner == "nifti" else None


def _match(head: bytes) -> Format | None:
    return next((name for name, signature in SIGNATURES if signature.match(head)), None)


def may_hold_a_scan(entry: Entry) -> bool:
    return bool(MAY_HOLD_A_SCAN.match(_head(entry)))


def find_images(name: str, entries: list[Entry], kind: Kind | None = None) -> tuple[Format, list[Entry]]:
    """The DICOM files among `entries`, or else the one other image. Exports put previews beside their DICOM."""
    found = [(format_, entry) for format_, entry in zip(map(sniff, entries), entries, strict=True) if format_]
    dicom = [entry for format_, entry in found if format_ == "dicom"]
    if dicom:
        _require_no_failed_copy(entries, dicom)
        return "dicom", dicom
    if not found:
        raise ImageError("not_an_image", _why_no_image(name, entries), f"Give {ACCEPTED[kind]}.")
    found = [(format_, entry) for format_, entry in found if format_ not in SIDE_FORMATS] or found
    if len(found) > 1:
        raise ImageError(
            "several_images",
            f"{name} holds {len(found)} separate images, such as {found[0][1].name} and {found[1][1].name}.",
            "Name one of them. Only DICOM files are put together into a volume.",
        )
    return found[0][0], [found[0][1]]


def _why_no_image(name: str, entries: list[Entry]) -> str:
    for entry in entries:
        head = _head(entry)
        for format_, signature in UNREAD_FORMATS.items():
            if re.match(signature, head, re.DOTALL):
                return f"{entry.name} is {format_}, which wardround does not read."
        if MAY_HOLD_A_SCAN.match(head):
            return f"{entry.name} is a zip within a folder or zip, which wardround does not open."
    return f"{name} holds no image." if any(entry.size for entry in entries) else f"{name} is empty."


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
    format_ = sniff(entry)
    if format_ != "dicom":
        return format_ is not None
    from wardround.imaging.dicom.instances import read_instance

    return read_instance(entry).is_image


def guess_kind(path: Path) -> Kind:
    """Which kind of study the source suits, from its headers alone."""
    with open_entries(path) as entries:
        format_, images = find_images(source_name(path), entries)
        if format_ != "dicom":
            return "image" if format_ in PICTURE_FORMATS else "volume"
        from wardround.imaging.dicom.instances import read_instance
        from wardround.imaging.dicom.selection import group_series, loose_stacks, stack_key

        found = [instance for instance in map(read_instance, images) if instance.is_image]
        has_stack = any(series.is_stack for series in group_series(found)) or loose_stacks(found, stack_key)
        return "volume" if has_stack else "image"
