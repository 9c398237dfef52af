"""NIfTI 1 and 2. nibabel parses the header; the voxels are streamed, so that a false header costs nothing."""

import io
import logging
import math
from typing import IO, cast

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, damaged, reading
from wardround.imaging.formats import GZIP_MAGIC
from wardround.imaging.in_flight import ROOM
from wardround.imaging.limits import MAX_HEADER_BYTES, MAX_VOXELS, require_size
from wardround.imaging.scans import Volume, fill_missing

_CHUNK_VOXELS = 1 << 20
_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}
_MIN_SPACING_MM, _MAX_SPACING_MM = 1e-4, 1e3

# nibabel would print each harmless repair of a header.
_repairs = logging.Logger("nifti header repairs", level=logging.CRITICAL)


def read_nifti(entry: Entry) -> Volume:
    with reading(entry.name), entry.open() as stored:
        is_packed = stored.read(2) == GZIP_MAGIC
        stored.seek(0)
        file = cast(IO[bytes], igzip.GzipFile(fileobj=stored)) if is_packed else stored
        header = _read_header(file, entry.name)
        shape = _shape(header, entry.name)
        affine = _affine(header, entry.name)
        ROOM.reserve(entry.name, math.prod(shape))
        voxels = _read_voxels(file, header, entry.name).reshape(shape, order="F")
    format_ = "NIfTI-2" if isinstance(header, Nifti2Header) else "NIfTI-1"
    return Volume(name=entry.name, format=format_, voxels=voxels, affine=affine, notes=fill_missing(voxels))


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


def _shape(header: Nifti1Header, name: str) -> tuple[int, ...]:
    shape = tuple(int(side) for side in header.get_data_shape())
    if min(shape) < 1:
        raise damaged(name, f"it claims the shape {shape}")
    if (count := math.prod(shape[3:])) > 1:
        raise ImageError(
            "four_dimensions",
            f"{name} is 4D: it holds {count} volumes (time points, echoes or directions).",
            "Save the one to classify as a 3D file.",
        )
    if header.get_data_dtype().kind not in "iuf":
        raise ImageError(
            "colour_volume", f"{name} holds colour or complex voxels.", "Save it with one number per voxel."
        )
    require_size(name, shape, MAX_VOXELS)
    return (*shape, 1, 1)[:3]


def _affine(header: Nifti1Header, name: str) -> np.ndarray:
    """The sform, or else the qform, in millimetres."""
    forms = [header.get_sform()] if header["sform_code"] else []
    forms += [header.get_qform()] if header["qform_code"] else []
    scale = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
    forms = [form for form in (np.diag([scale, scale, scale, 1]) @ form for form in forms) if _is_grid(form)]
    if not forms:
        raise ImageError(
            "orientation_unknown",
            f"{name} has no usable qform or sform, so left and right are unknown.",
            "Convert it again from the DICOM series, or give the series itself.",
        )
    if _is_mirrored(forms[0][:3, :3], forms[-1][:3, :3]):
        raise ImageError(
            "orientation_conflict",
            f"The qform and the sform of {name} disagree on left and right.",
            "Convert it again from the DICOM series, or clear the wrong one of the two.",
        )
    return forms[0]


def _is_grid(affine: np.ndarray) -> bool:
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    return bool(
        np.isfinite(affine).all()
        and ((spacing_mm > _MIN_SPACING_MM) & (spacing_mm < _MAX_SPACING_MM)).all()
        and abs(np.linalg.det(affine[:3, :3] / spacing_mm)) > 0.01
    )


def _is_mirrored(one: np.ndarray, other: np.ndarray) -> bool:
    """Opposite in handedness, or half a turn apart so that left is right (LPS written as RAS)."""
    one, other = (axes / np.linalg.norm(axes, axis=0) for axes in (one, other))
    return bool(np.linalg.det(one) * np.linalg.det(other) < 0 or one[0] @ other[0] < -0.5)


def _read_voxels(file: IO[bytes], header: Nifti1Header, name: str) -> np.ndarray:
    dtype = header.get_data_dtype()
    slope, intercept = header.get_slope_inter()
    is_scaled = slope is not None and (slope, intercept) != (1, 0)
    voxels = np.zeros(math.prod(header.get_data_shape()), np.float32)
    for start in range(0, voxels.size, _CHUNK_VOXELS):
        target = voxels[start : start + _CHUNK_VOXELS]
        content = file.read(target.size * dtype.itemsize)
        if len(content) < target.size * dtype.itemsize:
            raise damaged(name, "it holds fewer voxels than its header claims")
        stored = np.frombuffer(content, dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            if is_scaled:
                target[:] = stored * np.float64(slope) + intercept
            elif stored.any():  # Pages that are never written take no memory, and a mask is mostly zeros.
                target[:] = stored
    file.read(1)  # gzip compares its checksum on reaching the end.
    return voxels
