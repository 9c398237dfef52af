"""Where in a volume there is something to see: within its mask, within the body, or anywhere."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.scans import Volume
from wardround.protocol.results import Plane
from wardround.protocol.study import Study

MIN_MASK_SHARE_INSIDE = 0.5
DEFAULT_WINDOW_HU = (-1000.0, 1000.0)
PERCENTILES = (0.5, 99.5)

# In RAS, the directions down a view, across it and through it, as radiologists hang them.
PLANE_AXES: dict[Plane, np.ndarray] = {
    "axial": np.array([[0, -1, 0], [-1, 0, 0], [0, 0, 1]]),
    "coronal": np.array([[0, 0, -1], [-1, 0, 0], [0, 1, 0]]),
    "sagittal": np.array([[0, 0, -1], [0, -1, 0], [1, 0, 0]]),
}

_SAMPLE_VOXELS = 250_000
_BODY_GREY = 0.1
# Stray voxels must not stretch the body's box, so this share is left out at each end. The margin gives a ball back
# the caps that it loses so.
_STRAY_SHARE = 0.005
_MARGIN_SHARE = 0.05


@dataclass(frozen=True)
class Region:
    """A centre, and the box around it. Each is [3], in RAS millimetres."""

    centre_mm: np.ndarray
    low_mm: np.ndarray
    high_mm: np.ndarray


@dataclass(frozen=True)
class Layout:
    """Where the pictures of a whole volume lie, in RAS millimetres.

    The slabs fill a box that starts at `corner_mm` [3]. The rows of `sides_mm` [3, 3] are its sides: through the slabs,
    down them and across them. `spots_mm` [close-ups, 3] has the centres of the close-ups.
    """

    plane: Plane
    corner_mm: np.ndarray
    sides_mm: np.ndarray
    spots_mm: np.ndarray


def in_ras(volume: Volume) -> Volume:
    """The same voxels, indexed as nearly as can be to the right, the front and the top, however they were stored."""
    # nibabel takes a while to import, and a photograph does not need it.
    from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

    orientation = io_orientation(volume.affine)
    affine = volume.affine @ inv_ornt_aff(orientation, volume.voxels.shape)
    return replace(volume, voxels=apply_orientation(volume.voxels, orientation), affine=affine)


def intensity_range(study: Study, volume: Volume) -> tuple[float, float]:
    """The values to show as black and as white. The study decides, never the file: a NIfTI does not say it is CT."""
    if study.is_windowed:
        return study.window_hu or DEFAULT_WINDOW_HU
    low, high = np.percentile(_thinned(volume).voxels, PERCENTILES)
    if low == high:  # Nearly all of it is background.
        low, high = volume.voxels.min(), volume.voxels.max()
    return float(low), float(high)


def whole_region(volume: Volume) -> Region:
    corners_mm = _corners_mm(volume)
    return Region(corners_mm.mean(axis=0), corners_mm.min(axis=0), corners_mm.max(axis=0))


def scan_box_mm(volume: Volume, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the scan begins [3] and ends [3] along the rows of `axes`."""
    corners_mm = _corners_mm(volume) @ axes.T
    return corners_mm.min(axis=0), corners_mm.max(axis=0)


def body_box_mm(volume: Volume, axes: np.ndarray, black: float, white: float) -> tuple[np.ndarray, np.ndarray]:
    """Where the body begins [3] and ends [3] along the rows of `axes`. It is whatever is not nearly black."""
    first_mm, last_mm = scan_box_mm(volume, axes)
    sample = _thinned(volume)
    body_mm = sample.to_world(np.argwhere(sample.voxels > black + _BODY_GREY * (white - black))) @ axes.T
    if not len(body_mm):
        return first_mm, last_mm
    low_mm, high_mm = np.quantile(body_mm, (_STRAY_SHARE, 1 - _STRAY_SHARE), axis=0)
    margin_mm = _MARGIN_SHARE * (high_mm - low_mm) + np.abs(axes @ sample.affine[:3, :3]).sum(axis=1)
    return np.maximum(low_mm - margin_mm, first_mm), np.minimum(high_mm + margin_mm, last_mm)


def _corners_mm(volume: Volume) -> np.ndarray:
    corners = np.array(list(itertools.product(*((-0.5, side - 0.5) for side in volume.voxels.shape))))
    return volume.to_world(corners)


def _thinned(volume: Volume) -> Volume:
    """An even sample of the voxels, which is the same however they were stored."""
    step = math.ceil((volume.voxels.size / _SAMPLE_VOXELS) ** (1 / 3))
    volume = in_ras(volume)
    affine = volume.affine @ np.diag([step, step, step, 1])
    return replace(volume, voxels=volume.voxels[::step, ::step, ::step], affine=affine)


def masked_region(volume: Volume, mask: Volume) -> Region:
    """The centroid and extent of the mask's voxels that lie in the volume. Their grids may differ."""
    _require_marks(mask)
    marked, summaries = 0, []
    # Slice by slice: the coordinates of a whole organ would take several times the volume's memory.
    for k in np.flatnonzero(mask.voxels.any(axis=(0, 1))):
        i, j = np.nonzero(mask.voxels[:, :, k])
        points_mm = mask.to_world(np.column_stack([i, j, np.full_like(i, k)]))
        marked += len(points_mm)
        indices = volume.to_indices(points_mm)
        inside_mm = points_mm[((indices > -0.51) & (indices < np.array(volume.voxels.shape) - 0.49)).all(axis=1)]
        if len(inside_mm):
            summaries.append((len(inside_mm), inside_mm.sum(0), inside_mm.min(0), inside_mm.max(0)))
    inside = sum(summary[0] for summary in summaries)
    if inside < MIN_MASK_SHARE_INSIDE * marked:
        raise ImageError(
            "mask_misplaced",
            f"The mask {mask.name} misses {volume.name}: {1 - inside / marked:.0%} of it lies outside.",
            "Check that it was drawn on this scan, and saved with the scan's position and orientation.",
        )
    _, sums, lows, highs = zip(*summaries, strict=True)
    half_voxel_mm = np.abs(mask.affine[:3, :3]).sum(axis=1) / 2
    return Region(
        np.sum(sums, axis=0) / inside,
        np.min(lows, axis=0) - half_voxel_mm,
        np.max(highs, axis=0) + half_voxel_mm,
    )


def _require_marks(mask: Volume) -> None:
    if mask.voxels.min() < 0:
        raise ImageError(
            "mask_invalid",
            f"The mask {mask.name} has negative values, as a scan has.",
            "Check that scan and mask are not swapped. A mask is zero outside, and above zero inside.",
        )
    if not mask.voxels.any():
        raise ImageError("mask_empty", f"The mask {mask.name} is empty.", "Mark the finding, and save it again.")
