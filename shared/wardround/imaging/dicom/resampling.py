"""Puts slices on a square and even grid, where the gantry was tilted or their spacing changes."""

import math
from dataclasses import replace

import numpy as np

from wardround.imaging.in_flight import ROOM
from wardround.imaging.limits import MAX_VOXELS, require_size
from wardround.imaging.scans import Volume

# Less than either is rounding in the header, and the affine carries it.
MIN_TILT_DEGREES = 0.2
MIN_DRIFT_MM = 0.15
MAX_REFINEMENT = 4


def resample_uneven(volume: Volume, true_slices: np.ndarray) -> Volume:
    """Linearly, at the usual spacing of the thinner slices. `true_slices` has each one's place along the third axis."""
    gaps = np.diff(true_slices)
    count = round(true_slices[-1] / max(np.quantile(gaps, 0.1, method="higher"), gaps.mean() / MAX_REFINEMENT)) + 1
    shape = (*volume.voxels.shape[:2], count)
    require_size(volume.name, shape, MAX_VOXELS)
    ROOM.reserve(volume.name, math.prod(shape))
    voxels = np.empty(shape, np.float32, order="F")
    places = np.interp(np.linspace(0, true_slices[-1], count), true_slices, np.arange(len(true_slices)))
    for k, place in enumerate(places.tolist()):
        before = min(int(place), len(gaps) - 1)
        share = place - before
        voxels[:, :, k] = (1 - share) * volume.voxels[:, :, before] + share * volume.voxels[:, :, before + 1]
    affine = volume.affine.copy()
    affine[:3, 2] *= true_slices[-1] / (count - 1)
    note = "Resampled from the slices' true positions, since their thickness and spacing change."
    return replace(volume, voxels=voxels, affine=affine, notes=(*volume.notes, note))


def resample_tilt(volume: Volume) -> Volume:
    """A tilted gantry shifts each slice a little along its own plane."""
    in_plane_mm, step_mm = volume.affine[:3, :2], volume.affine[:3, 2]
    drift_px = np.linalg.lstsq(in_plane_mm, step_mm)[0]
    drift_mm = in_plane_mm @ drift_px
    degrees = math.degrees(math.atan2(np.linalg.norm(drift_mm), np.linalg.norm(step_mm - drift_mm)))
    *size_px, count = volume.voxels.shape
    if degrees < MIN_TILT_DEGREES or np.linalg.norm(drift_mm) * (count - 1) < MIN_DRIFT_MM:
        return volume

    from scipy import ndimage  # Slow to import, and few series need it.

    total_px = drift_px * (count - 1)
    start_px = np.minimum(0, np.rint(total_px))
    shape = (*(int(side) for side in size_px + np.abs(np.rint(total_px))), count)
    require_size(volume.name, shape, MAX_VOXELS)
    ROOM.reserve(volume.name, math.prod(shape))
    voxels, background = np.empty(shape, np.float32, order="F"), float(volume.voxels.min())
    for k in range(count):
        ndimage.affine_transform(
            volume.voxels[:, :, k],
            np.eye(2),
            offset=start_px - k * drift_px,
            output=voxels[:, :, k],
            order=1,
            mode="grid-constant",
            cval=background,
        )
    affine = volume.affine.copy()
    affine[:3, 2] -= drift_mm
    affine[:3, 3] += in_plane_mm @ start_px
    note = f"Resampled from the slices' true positions, for a gantry tilt of {degrees:.1f} degrees."
    return replace(volume, voxels=voxels, affine=affine, notes=(*volume.notes, note))
