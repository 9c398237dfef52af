"""A tilted gantry shifts each slice a little along its own plane. This puts them on a square grid."""

import math
from dataclasses import replace

import numpy as np

from wardround.imaging.limits import MAX_VOXELS, require_size
from wardround.imaging.scans import Volume

# Less than either is rounding in the header, and the affine carries it.
MIN_TILT_DEGREES = 0.2
MIN_DRIFT_MM = 0.15


def resample_tilt(volume: Volume) -> Volume:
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
