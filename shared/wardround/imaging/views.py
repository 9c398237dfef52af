"""Cuts a few slices of a volume in each of three planes. Only those slices are ever resampled."""

from dataclasses import replace

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import ScaleIntensityRange, SpatialResample

from wardround.imaging.regions import PLANE_AXES, Region, intensity_range
from wardround.imaging.scans import Volume
from wardround.protocol.study import Study

CENTRAL_SHARE = 0.75

# No round number, so that no common spacing sits on the edge between two counts of samples.
_MAX_SAMPLE_STEP_VOXELS = 1.2137
_MAX_SAMPLES_A_SIDE = 1024
_MAX_SAMPLES_THROUGH = 4


def slice_offsets_mm(before_mm: float, after_mm: float, count: int) -> np.ndarray:
    """[count]: where to cut, from the centre, when there is this much to see before and after it."""
    shares = CENTRAL_SHARE * ((2 * np.arange(count) + 1) / count - 1)
    return shares * np.where(shares < 0, before_mm, after_mm)


def cut_views(study: Study, volume: Volume, region: Region, mask: Volume | None) -> np.ndarray:
    """uint8 [views, 3, size_px, size_px]: the axial slices, then the coronal, then the sagittal.

    Slices are grey. Outside a mask they have no blue, which shows the network the finding's size and shape.
    """
    field_mm = study.field_of_view_mm or float((volume.spacing_mm * volume.voxels.shape).max())
    before_mm = np.minimum(region.centre_mm - region.low_mm, field_mm / 2)
    after_mm = np.minimum(region.high_mm - region.centre_mm, field_mm / 2)
    pixel_mm = field_mm / study.size_px
    slicer = _Slicer(volume, intensity_range(study, volume), study.size_px, pixel_mm)
    outliner = _Slicer(replace(mask, voxels=np.sign(mask.voxels)), (0, 1), study.size_px, pixel_mm) if mask else None
    views = []
    for axes in PLANE_AXES.values():
        through = axes[2]
        for offset_mm in slice_offsets_mm(before_mm @ through, after_mm @ through, study.views // len(PLANE_AXES)):
            centre_mm = region.centre_mm + offset_mm * through
            grey = slicer.cut(axes, centre_mm)
            blue = np.rint(outliner.cut(axes, centre_mm) / 255 * grey).astype(np.uint8) if outliner else grey
            views.append([grey, grey, blue])
    return np.array(views)


class _Slicer:
    """Cuts square slices that are one pixel thick. A pixel is the mean of enough samples to miss no voxel."""

    def __init__(self, volume: Volume, intensities: tuple[float, float], size_px: int, pixel_mm: float) -> None:
        self._volume, self._size_px, self._pixel_mm = volume, size_px, pixel_mm
        # Readers store i fastest. With its axes reversed the array is contiguous, or each cut would copy it.
        voxels, affine = np.ascontiguousarray(volume.voxels.T), volume.affine[:, [2, 1, 0, 3]]
        self._source = MetaTensor(torch.from_numpy(voxels)[None], affine=torch.from_numpy(affine))
        self._resample = SpatialResample(mode="bilinear", padding_mode="border", dtype=np.float32)
        self._scale = ScaleIntensityRange(*intensities, b_min=0, b_max=255, clip=True)

    def cut(self, axes: np.ndarray, centre_mm: np.ndarray) -> np.ndarray:
        """uint8 [size_px, size_px]. The rows of `axes` are the directions down, across and through."""
        samples = self._samples_per_pixel(axes)
        shape = samples * (self._size_px, self._size_px, 1)
        grid = np.eye(4)
        grid[:3, :3] = axes.T * self._pixel_mm / samples
        grid[:3, 3] = centre_mm - grid[:3, :3] @ (shape - 1) / 2
        fine = self._resample(self._source, torch.from_numpy(grid), shape.tolist())
        pixels = torch.nn.functional.avg_pool3d(torch.as_tensor(np.asarray(fine)), samples.tolist())
        grey = np.asarray(self._scale(pixels))[0, :, :, 0]
        return np.rint(grey * self._coverage(axes, centre_mm)).astype(np.uint8)

    def _samples_per_pixel(self, axes: np.ndarray) -> np.ndarray:
        voxels_per_mm = np.linalg.norm(np.linalg.solve(self._volume.affine[:3, :3], axes.T), axis=0)
        most = _MAX_SAMPLES_A_SIDE // self._size_px
        wanted = np.ceil(self._pixel_mm * voxels_per_mm / _MAX_SAMPLE_STEP_VOXELS)
        return np.minimum(wanted, (most, most, _MAX_SAMPLES_THROUGH)).astype(int)

    def _coverage(self, axes: np.ndarray, centre_mm: np.ndarray) -> np.ndarray:
        """How much of each pixel [size_px, size_px] is in the volume. A hard edge would flicker with rounding."""
        steps_mm = (np.arange(self._size_px) - (self._size_px - 1) / 2) * self._pixel_mm
        points_mm = centre_mm + steps_mm[:, None, None] * axes[0] + steps_mm[None, :, None] * axes[1]
        shape = np.array(self._volume.voxels.shape)
        depth_voxels = shape / 2 - np.abs(self._volume.to_indices(points_mm) - (shape - 1) / 2)
        return np.clip(0.5 + depth_voxels * self._volume.spacing_mm / self._pixel_mm, 0, 1).prod(axis=-1)
