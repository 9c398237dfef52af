"""A volume that is stored as a header and then its voxels: NIfTI, NRRD or MetaImage.

The voxels are streamed, so a false header costs nothing, and of a 4D file only one volume is ever in memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.entries import damaged
from wardround.imaging.in_flight import ROOM
from wardround.imaging.limits import MAX_VOXELS, MAX_VOXELS_4D, require_size
from wardround.imaging.scans import Volume, fill_missing
from wardround.imaging.series_rules import Segment, SeriesRule, four_dimensions, nearest_b_value, not_offered

_CHUNK_VOXELS = 1 << 20
_MIN_SPACING_MM, _MAX_SPACING_MM = 1e-4, 1e3


class Stream(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class VolumeFile:
    """What a header says, and the `stream` of the voxels that follow it, which can be read once.

    It holds `count` volumes of `shape`: one after the other, or if `is_interleaved`, voxel by voxel.
    """

    name: str
    format: str
    stream: Stream
    shape: tuple[int, ...]
    dtype: np.dtype
    affine: np.ndarray
    count: int = 1
    is_interleaved: bool = False
    scaling: tuple[float, float] | None = None  # slope and intercept
    segments: Sequence[Segment] = ()

    def __post_init__(self) -> None:
        if min(*self.shape, self.count) < 1:
            raise damaged(self.name, f"it claims the shape {self.shape}")
        if self.dtype.kind not in "iuf":
            raise in_colour(self.name)
        require_size(self.name, self.shape, MAX_VOXELS)
        require_size(self.name, (*self.shape, self.count), MAX_VOXELS_4D)
        if not is_grid(self.affine):
            raise orientation_unknown(self.name, "directions and spacing")

    def pick(self, rule: SeriesRule | None, b_values: Sequence[float]) -> Volume:
        """The one volume that `rule` means. These formats do not say what their fourth axis is, so its user does."""
        indices = list(range(self.count))
        choices = {"phase": [str(index + 1) for index in indices]} if self.count > 1 else {}
        if len(b_values) == self.count:
            choices["b_value"] = [f"{value:g}" for value in sorted(set(b_values))]
        if rule and rule.b_value is not None:
            nearest = nearest_b_value(rule.b_value, b_values if "b_value" in choices else ())
            indices = [index for index in indices if nearest is not None and b_values[index] == nearest]
        number = rule and (rule.phase or rule.echo)
        if number:
            indices = indices[number - 1 : number]
        if rule and (not indices or (self.count > 1 and rule.phase and rule.echo)):
            raise not_offered(self.name, rule, choices)
        if len(indices) > 1:
            choices["phase"] = choices["phase"][: len(indices)]
            raise four_dimensions(self.name, f"it holds {len(indices)} volumes (phases, echoes or b-values)", choices)
        return self.volume(indices[0])

    def volume(self, index: int) -> Volume:
        size = math.prod(self.shape)
        ROOM.reserve(self.name, size)
        voxels = np.zeros(size, np.float32)
        if self.is_interleaved:
            self._fill(voxels, index, self.count)
        else:
            self._skip(index * size)
            self._fill(voxels, 0, 1)
            self._skip((self.count - 1 - index) * size)
        self.stream.read(1)  # A compressed stream compares its checksum on reaching the end.
        voxels = voxels.reshape((*self.shape, 1, 1)[:3], order="F")
        picked = (f"Took volume {index + 1} of {self.count}.",) if self.count > 1 else ()
        notes = picked + fill_missing(voxels)
        return Volume(name=self.name, format=self.format, voxels=voxels, affine=self.affine, notes=notes)

    def _fill(self, voxels: np.ndarray, first: int, step: int) -> None:
        chunk = _CHUNK_VOXELS // step
        for start in range(0, voxels.size, chunk):
            target = voxels[start : start + chunk]
            stored = self._read(target.size * step)[first::step]
            with np.errstate(over="ignore", invalid="ignore"):
                if self.scaling:
                    target[:] = stored * np.float64(self.scaling[0]) + self.scaling[1]
                elif stored.any():  # Pages that are never written take no memory, and a mask is mostly zeros.
                    target[:] = stored

    def _skip(self, count: int) -> None:
        for start in range(0, count, _CHUNK_VOXELS):
            self._read(min(_CHUNK_VOXELS, count - start))

    def _read(self, count: int) -> np.ndarray:
        content = self.stream.read(count * self.dtype.itemsize)
        if len(content) < count * self.dtype.itemsize:
            raise damaged(self.name, "it holds fewer voxels than its header claims")
        return np.frombuffer(content, self.dtype)


def is_grid(affine: np.ndarray) -> bool:
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    return bool(
        np.isfinite(affine).all()
        and ((spacing_mm > _MIN_SPACING_MM) & (spacing_mm < _MAX_SPACING_MM)).all()
        and abs(np.linalg.det(affine[:3, :3] / spacing_mm)) > 0.01
    )


def in_colour(name: str) -> ImageError:
    return ImageError("colour_volume", f"{name} holds colour or complex voxels.", "Save it with one number per voxel.")


def orientation_unknown(name: str, what: str) -> ImageError:
    return ImageError(
        "orientation_unknown",
        f"{name} has no usable {what}, so left and right are unknown.",
        "Convert it again from the DICOM series, or give the series itself.",
    )
