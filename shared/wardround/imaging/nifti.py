"""NIfTI 1 and 2. nibabel parses the header."""

import io
import logging
import math
from typing import IO, cast

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header

from wardround.errors import ImageError
from wardround.imaging.entries import damaged
from wardround.imaging.formats import GZIP_MAGIC
from wardround.imaging.limits import MAX_HEADER_BYTES
from wardround.imaging.scans import Volume
from wardround.imaging.volume_files import VolumeFile, is_grid, orientation_unknown

_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}

# nibabel would print each harmless repair of a header.
_repairs = logging.Logger("nifti header repairs", level=logging.CRITICAL)


def open_nifti(name: str, stored: IO[bytes]) -> VolumeFile:
    is_packed = stored.read(2) == GZIP_MAGIC
    stored.seek(0)
    file = cast(IO[bytes], igzip.GzipFile(fileobj=stored)) if is_packed else stored
    header = _read_header(file, name)
    shape = tuple(int(side) for side in header.get_data_shape())
    slope, intercept = header.get_slope_inter()
    return VolumeFile(
        name=name,
        format="NIfTI-2" if isinstance(header, Nifti2Header) else "NIfTI-1",
        stream=file,
        shape=shape[:3],
        dtype=header.get_data_dtype(),
        affine=_affine(header, name),
        count=math.prod(shape[3:]),
        scaling=None if slope is None or (slope, intercept) == (1, 0) else (slope, intercept),
    )


def nifti_bytes(volume: Volume, image_class: type[Nifti1Image]) -> bytes:
    """A .nii.gz of voxels and geometry alone. Only NIfTI-2 keeps every bit of the affine."""
    with np.errstate(invalid="ignore"):
        whole = volume.voxels.astype(np.int16)
    image = image_class(whole if np.array_equal(whole, volume.voxels) else volume.voxels, None)
    # Set on the header: given to the image, an affine close to the header's own would be ignored.
    image.header.set_qform(volume.affine, code="unknown")
    image.header.set_sform(volume.affine, code="scanner")
    image.header.set_xyzt_units("mm")
    return igzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def _read_header(file: IO[bytes], name: str) -> Nifti1Header:
    block = file.read(Nifti1Header.sizeof_hdr)
    if block[4:7] == b"n+2":
        block += file.read(Nifti2Header.sizeof_hdr - len(block))
    header = (Nifti2Header if block[4:7] == b"n+2" else Nifti1Header)(block, check=False)
    header.check_fix(logger=_repairs)
    if header.get_data_offset() > MAX_HEADER_BYTES:
        raise damaged(name, f"it claims a header of over {MAX_HEADER_BYTES >> 20} MiB")
    # Some writers leave the offset at zero, and mean right after the header.
    file.seek(max(header.get_data_offset(), header.single_vox_offset), io.SEEK_SET)
    return header


def _affine(header: Nifti1Header, name: str) -> np.ndarray:
    """The sform, or else the qform, in millimetres."""
    forms = [header.get_sform()] if header["sform_code"] else []
    forms += [header.get_qform()] if header["qform_code"] else []
    scale = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    forms = [form for form in (np.diag([scale, scale, scale, 1]) @ form for form in forms) if is_grid(form)]
    if not forms:
        raise orientation_unknown(name, "qform or sform")
    if _is_mirrored(forms[0][:3, :3], forms[-1][:3, :3]):
        raise ImageError(
            "orientation_conflict",
            f"The qform and the sform of {name} disagree on left and right.",
            "Convert it again from the DICOM series, or clear the wrong one of the two.",
        )
    return forms[0]


def _is_mirrored(one: np.ndarray, other: np.ndarray) -> bool:
    """Opposite in handedness, or half a turn apart so that left is right (LPS written as RAS)."""
    one, other = (axes / np.linalg.norm(axes, axis=0) for axes in (one, other))
    return bool(np.linalg.det(one) * np.linalg.det(other) < 0 or one[0] @ other[0] < -0.5)
