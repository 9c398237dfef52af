"""What a file is once it has been read: a picture, or a volume in world coordinates."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

Kind = Literal["image", "volume"]

# DICOM and ITK point left, back and up.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SENSOR_BITS = (8, 10, 12, 14, 16)


@dataclass(frozen=True, kw_only=True)
class Scan:
    name: str
    format: str
    notes: tuple[str, ...] = ()
    modality: str | None = None
    patient_id: str | None = None
    frame_of_reference: str | None = None


@dataclass(frozen=True, kw_only=True)
class Picture(Scan):
    """`image` is upright and as a viewer shows it: 8 bits, in Pillow's mode L or RGB."""

    image: Image.Image


@dataclass(frozen=True, kw_only=True)
class Volume(Scan):
    """`voxels` is finite float32 [i, j, k]; `affine` takes an index to millimetres right, front and up (RAS)."""

    voxels: np.ndarray
    affine: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        """Voxel indices [..., 3] to millimetres [..., 3]."""
        return indices @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_indices(self, points_mm: np.ndarray) -> np.ndarray:
        """Millimetres [..., 3] to voxel indices [..., 3]."""
        return (points_mm - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Spread `black` to `white` over the 8 bits of a picture."""
    scaled = np.subtract(values, black, dtype=np.float32)
    scaled *= 255 / (white - black) if white != black else 0
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)


def sensor_white(brightest: float) -> int:
    """White at the least usual depth that holds `brightest`. 12 bits on the scale of 16 are nearly black."""
    return next(2**bits - 1 for bits in _SENSOR_BITS if brightest < 2**bits)


def fill_missing(values: np.ndarray) -> tuple[str, ...]:
    """Turn NaN and infinity into background, in place, and return a note if there were any."""
    if np.isfinite([values.min(), values.max()]).all():
        return ()
    finite = np.isfinite(values)
    # Zero at most, so that a mask of ones among NaN keeps its shape.
    background = values.min(where=finite, initial=0)
    values[~finite] = background
    return (f"Set {finite.size - np.count_nonzero(finite):,} values that are not numbers to {background:g}.",)
