"""A scan rewritten for sending: its pixels and geometry, and no header of the original."""

import io
from pathlib import Path

from nibabel.nifti2 import Nifti2Image
from PIL import Image

from wardround.imaging.nifti import nifti_bytes
from wardround.imaging.reader import read_picture, read_volume, require_modality
from wardround.imaging.scans import Picture
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.study import Study


def for_upload(study: Study, path: Path, rule: SeriesRule | None = None) -> tuple[str, bytes]:
    """A neutral file name, and content from which `prepare_case` makes the same pixels as from `path`."""
    if study.kind == "image":
        return "image.png", png_bytes(read_picture(study, path, rule))
    volume = read_volume(path, rule)
    require_modality(study, volume)
    return "volume.nii.gz", nifti_bytes(volume, Nifti2Image)


def png_bytes(picture: Picture) -> bytes:
    # A new image, because Pillow would save the old one's profile and EXIF with it.
    bare = Image.frombytes(picture.image.mode, picture.image.size, picture.image.tobytes())
    content = io.BytesIO()
    bare.save(content, "PNG")
    return content.getvalue()
