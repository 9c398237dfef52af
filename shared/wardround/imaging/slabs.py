"""Cuts a whole volume into the pictures that the encoder sees: slabs that leave no gap, then close-ups of spots."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.imaging.regions import PLANE_AXES, Layout, body_box_mm, in_ras, intensity_range, scan_box_mm
from wardround.imaging.scans import Volume
from wardround.imaging.spots import discount_pairs, find_spots
from wardround.protocol.results import Plane
from wardround.protocol.study import Study, WholeVolume

# Slices are thick when they are further apart than this, and than so many of their own pixels. These are no round
# numbers, so that no common spacing sits on the edge.
_THICK_MM = 3.37
_THICK_PIXELS = 1.87
# From how wide a body is to the field that shows it. All heads and limbs share one field and all trunks another, so
# their size shows. The ramps between keep two similar bodies from getting very different fields.
_HEAD_FIELD_MM = 208.0
_FIELDS_MM = {0: 0, 100: 100, 130: _HEAD_FIELD_MM, 240: _HEAD_FIELD_MM, 290: 2 * _HEAD_FIELD_MM}
# Thick slices are few, so they can be searched more finely in the same time.
_SEARCH_STEPS_A_FIELD = 104
_THICK_SEARCH_STEPS_A_FIELD = 140
_FINEST_STEP_VOXELS = 0.65
_MAX_SLICES = 512
_CLOSE_UP_SHARE = 0.21
# Without a window, white is only a percentile, and a small bright finding lies above it.
_HEADROOM = 2.0


@dataclass(frozen=True)
class _Grid:
    """Points around `centre_mm` [3]: `counts` [3] of them along the rows of `steps_mm` [3, 3], slices first."""

    centre_mm: np.ndarray
    steps_mm: np.ndarray
    counts: np.ndarray

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        return self.centre_mm + (indices - (self.counts - 1) / 2) @ self.steps_mm


def cut_whole(study: Study, whole: WholeVolume, volume: Volume) -> tuple[np.ndarray, Layout]:
    """uint8 [views, 3, size_px, size_px], and where they lie.

    The three channels of a slab picture are neighbouring slabs. A close-up is grey in red and green, and its blue is
    flat: how much its spot stands out, with 128 for the roundest thing in ordinary anatomy.
    """
    volume = in_ras(volume)
    plane, axes, slice_mm = _orient(volume, whole)
    black, white = intensity_range(study, volume)
    low_mm, high_mm = body_box_mm(volume, axes, black, white)
    field_mm = study.field_of_view_mm or _field_mm(volume, axes, high_mm - low_mm)
    extent_mm = np.minimum(high_mm - low_mm, study.field_of_view_mm or np.inf)
    steps = _THICK_SEARCH_STEPS_A_FIELD if slice_mm else _SEARCH_STEPS_A_FIELD
    step_mm = max(field_mm / steps, _FINEST_STEP_VOXELS * volume.spacing_mm.min())
    search = _search_grid(volume, axes, (low_mm + high_mm) / 2 @ axes, extent_mm, step_mm, slice_mm)
    ceiling = 1.0 if study.is_windowed else _HEADROOM

    def grey(source: Volume, grid: _Grid) -> Tensor:
        return _sample(source, grid, black, white).clamp(0, ceiling)

    pixel_mm = field_mm / study.size_px
    coarse = _shrunk(volume, min(pixel_mm, step_mm))
    stack = _pictures_like(search, axes, pixel_mm, study.size_px)
    slabs = F.adaptive_avg_pool3d(grey(coarse, stack).clamp(max=1)[None], (3 * whole.slab_pictures, None, None))
    pictures = list(slabs.view(-1, 3, study.size_px, study.size_px))

    thickness = float(np.linalg.norm(search.steps_mm[0]) / step_mm)
    indices, prominences = find_spots(grey(coarse, search), thickness if thickness > _THICK_PIXELS else None)
    spots_mm = search.to_world(indices.numpy())
    prominences = discount_pairs(torch.from_numpy((spots_mm - search.centre_mm) / field_mm), prominences)
    best = prominences.argsort(descending=True, stable=True)[: whole.close_ups]
    spots_mm = spots_mm[best.numpy()]
    for spot_mm, prominence in zip(spots_mm, prominences[best], strict=True):
        around = _Grid(spot_mm, axes * _CLOSE_UP_SHARE * pixel_mm, np.array([1, *stack.counts[1:]]))
        close_up = grey(volume, around)[0]
        close_up /= close_up.max().clamp(min=1)
        pictures.append(torch.stack([close_up, close_up, (0.5 + prominence / 2).expand_as(close_up)]))
    sides_mm = stack.steps_mm * stack.counts[:, None]
    layout = Layout(plane, stack.centre_mm - sides_mm.sum(axis=0) / 2, sides_mm, spots_mm)
    return (255 * torch.stack(pictures).clamp(0, 1)).round().byte().numpy(), layout


def _orient(volume: Volume, whole: WholeVolume) -> tuple[Plane, np.ndarray, float | None]:
    """The plane to cut in, the directions [3, 3] through, down and across it, and the scan's own slice spacing if its
    thick slices are kept as they are. Any other scan is cut along the patient's axes.
    """
    _, in_plane_mm, slice_mm = np.sort(volume.spacing_mm)
    stacked = int(volume.spacing_mm.argmax())
    acquired = next(plane for plane, axes in PLANE_AXES.items() if axes[2, stacked])
    if slice_mm < max(_THICK_MM, _THICK_PIXELS * in_plane_mm) or whole.plane not in ("acquired", acquired):
        plane = "axial" if whole.plane == "acquired" else whole.plane
        return plane, PLANE_AXES[plane][[2, 0, 1]].astype(float), None
    down, across, through = PLANE_AXES[acquired] @ volume.affine[:3, :3].T
    # A tilted gantry shears the stack, so the direction through it is the slices' normal.
    normal = np.cross(down, across)
    normal *= np.sign(normal @ through)
    axes = np.array([normal, down, across])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    return acquired, axes, float(axes[0] @ through)


def _field_mm(volume: Volume, axes: np.ndarray, body_mm: np.ndarray) -> float:
    low_mm, high_mm = scan_box_mm(volume, axes)
    width_mm = max(body_mm[1:].max(), min((high_mm - low_mm)[1:].max(), _HEAD_FIELD_MM))
    return float(max(width_mm, np.interp(width_mm, list(_FIELDS_MM), list(_FIELDS_MM.values()))))


def _search_grid(
    volume: Volume,
    axes: np.ndarray,
    centre_mm: np.ndarray,
    extent_mm: np.ndarray,
    step_mm: float,
    slice_mm: float | None,
) -> _Grid:
    """A grid over the body. Its slices are the scan's own if there is a `slice_mm`."""
    steps_mm = np.array([slice_mm or step_mm, step_mm, step_mm])
    steps_mm[0] *= math.ceil(extent_mm[0] / steps_mm[0] / _MAX_SLICES)
    counts = np.ceil(extent_mm / steps_mm - 0.013).clip(min=1).astype(int)
    if slice_mm:
        first = (centre_mm - volume.affine[:3, 3]) @ axes[0] / slice_mm - (counts[0] - 1) / 2
        centre_mm = centre_mm + (math.floor(first + 0.513) - first) * slice_mm * axes[0]
    return _Grid(centre_mm, axes * steps_mm[:, None], counts)


def _pictures_like(grid: _Grid, axes: np.ndarray, pixel_mm: float, size_px: int) -> _Grid:
    """The same slices, as square pictures."""
    steps_mm = np.vstack([grid.steps_mm[0], axes[1:] * pixel_mm])
    return _Grid(grid.centre_mm, steps_mm, np.array([grid.counts[0], size_px, size_px]))


def _shrunk(volume: Volume, pixel_mm: float) -> Volume:
    """With neighbours averaged into voxels of about `pixel_mm`, so that sampling at that pitch misses none."""
    voxels, affine = volume.voxels, volume.affine.copy()
    for axis in range(3):
        factor = min(int(pixel_mm / volume.spacing_mm[axis] + 0.413), voxels.shape[axis])
        if factor > 1:
            rows = np.moveaxis(voxels, axis, 0)[: voxels.shape[axis] // factor * factor]
            total: np.ndarray = reduce(np.add, (rows[start::factor] for start in range(factor)))
            voxels = np.moveaxis(total / np.float32(factor), 0, axis)
            affine[:3, 3] += affine[:3, axis] * (factor - 1) / 2
            affine[:3, axis] *= factor
    return replace(volume, voxels=voxels, affine=affine)


def _sample(volume: Volume, grid: _Grid, black: float, white: float) -> Tensor:
    """[slices, rows, columns], from 0 for `black` to 1 for `white`. Outside the scan it is 0."""
    corners = volume.to_indices(grid.to_world(np.array(list(np.ndindex(2, 2, 2))) * (grid.counts - 1)))
    # Only the voxels within reach are copied, which for a close-up are few.
    low = np.floor(corners.min(axis=0)).astype(int).clip(0, np.array(volume.voxels.shape) - 1)
    high = np.maximum(np.floor(corners.max(axis=0)).astype(int) + 2, low + 1)
    near = volume.voxels[low[0] : high[0], low[1] : high[1], low[2] : high[2]]
    values = torch.from_numpy(((near - np.float32(black)) / np.float32(white - black)).clip(0, _HEADROOM))
    # grid_sample counts from -1 to 1, and takes the last axis first.
    first = torch.tensor(((2 * (corners[0] - low) + 1) / near.shape - 1)[::-1].copy()).float()
    steps = 2 * np.linalg.solve(volume.affine[:3, :3], grid.steps_mm.T).T / near.shape
    along = [
        torch.arange(count)[:, None] * step
        for count, step in zip(grid.counts, torch.tensor(steps).flip(1).float(), strict=True)
    ]
    points = (first + along[0][:, None, None] + along[1][:, None]) + along[2]
    return F.grid_sample(values[None, None], points[None], align_corners=False)[0, 0]
