"""Where in a volume there is something to see: within its mask, or anywhere."""

import itertools
from dataclasses import dataclass

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.scans import Volume

MIN_MASK_SHARE_INSIDE = 0.5


@dataclass(frozen=True)
class Region:
    """A centre, and the box around it. Each is [3], in RAS millimetres."""

    centre_mm: np.ndarray
    low_mm: np.ndarray
    high_mm: np.ndarray


def whole_region(volume: Volume) -> Region:
    corners = np.array(list(itertools.product(*((-0.5, side - 0.5) for side in volume.voxels.shape))))
    corners_mm = volume.to_world(corners)
    return Region(corners_mm.mean(axis=0), corners_mm.min(axis=0), corners_mm.max(axis=0))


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
