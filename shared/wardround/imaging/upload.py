"""A case rewritten for sending: its pixels and geometry, and no header of the original."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nibabel.nifti2 import Nifti2Image
from PIL import Image

from wardround.imaging.in_flight import ROOM
from wardround.imaging.nifti import nifti_bytes
from wardround.imaging.prepare import read_case
from wardround.imaging.scans import Picture, Volume
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.study import Study


@dataclass(frozen=True)
class Upload:
    """`files` has a neutral name and the content for each input, and for `mask`. The reader's `notes` stay behind."""

    files: dict[str, tuple[str, bytes]]
    notes: tuple[str, ...]


@ROOM.for_case()
def for_upload(
    study: Study, sources: Mapping[str, Path], mask: Path | None = None, series: Mapping[str, SeriesRule] | None = None
) -> Upload:
    """Files from which `prepare_case` makes the same pixels as from these."""
    case = read_case(study, sources, mask, series)
    scans = dict(zip(study.inputs, case.inputs, strict=True)) | ({"mask": case.mask} if case.mask else {})
    return Upload({field: _bare_file(scan) for field, scan in scans.items()}, case.notes)


def _bare_file(scan: Picture | Volume) -> tuple[str, bytes]:
    if isinstance(scan, Picture):
        return "image.png", png_bytes(scan)
    return "volume.nii.gz", nifti_bytes(scan, Nifti2Image)


def png_bytes(picture: Picture) -> bytes:
    # A new image, because Pillow would save the old one's profile and EXIF with it.
    bare = Image.frombytes(picture.image.mode, picture.image.size, picture.image.tobytes())
    content = io.BytesIO()
    bare.save(content, "PNG")
    return content.getvalue()
