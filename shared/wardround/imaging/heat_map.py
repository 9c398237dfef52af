"""Draws the evidence for an answer over the pictures that the model saw."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, zoom

from wardround.imaging.prepare import PreparedCase
from wardround.imaging.regions import Layout
from wardround.protocol.results import PLANES, HeatView, Plane
from wardround.protocol.study import Study

_MAX_OPACITY = 0.6
# The evidence for a finding often lies along its rim, and one patch's is noisy.
_BLUR_PATCHES = 0.75
# A spot's place is known far better than to a patch.
_CELLS_A_PATCH = 4
_SPOT_SPREAD_SHARE = 0.03


@dataclass(frozen=True)
class _View:
    """`picture` is uint8 [size, size, 3] or [size, size], and `heat` [rows, columns] is not scaled yet."""

    plane: Plane | None
    slice: int
    picture: np.ndarray
    heat: np.ndarray
    peak_mm: np.ndarray | None = None


def heat_views(study: Study, case: PreparedCase, evidence: np.ndarray) -> tuple[HeatView, ...]:
    """`evidence` is [inputs, views, grid, grid]. The hottest view is first."""
    # The root tames the lone spikes that a transformer puts on empty background.
    heat = gaussian_filter(np.sqrt(evidence.clip(min=0)), _BLUR_PATCHES, mode="constant", axes=(2, 3))
    heat = (heat - np.median(heat)).clip(min=0)
    views = {}
    for place, name in enumerate(study.inputs):
        layout = case.layouts[place]
        if layout:
            views[name] = _slab_views(layout, case.pixels[place], heat[place], evidence[place])
        else:
            views[name] = _plain_views(study, case.pixels[place], heat[place])
    hottest = max(view.heat.max() for each in views.values() for view in each)
    drawn = [_draw(name, view, max(hottest, 1e-12)) for name, each in views.items() for view in each]
    return tuple(sorted(drawn, key=lambda view: -np.max(view.heat)))


def _plain_views(study: Study, pixels: np.ndarray, heat: np.ndarray) -> list[_View]:
    pictures = pixels.transpose(0, 2, 3, 1)
    if study.kind == "image":
        return [_View(None, 1, pictures[0], heat[0])]
    per_plane = len(pictures) // len(PLANES)
    return [
        _View(PLANES[view // per_plane], view % per_plane + 1, pictures[view], heat[view]) for view in range(len(heat))
    ]


def _slab_views(layout: Layout, pixels: np.ndarray, heat: np.ndarray, evidence: np.ndarray) -> list[_View]:
    """One view for each slab picture. Each close-up's evidence is drawn where its spot lies.

    A view shows one of its three slabs: the middle one, or that of a spot which is hotter than the rest of the view.
    """
    count = len(pixels) - len(layout.spots_mm)
    heat = zoom(heat[:count], (1, _CELLS_A_PATCH, _CELLS_A_PATCH), order=1, mode="nearest", grid_mode=True)
    cells = (np.arange(heat.shape[-1]) + 0.5) / heat.shape[-1]
    # Shares of the way through, down and across the slabs.
    peaks = np.zeros((count, 3))
    for view in range(count):
        row, column = np.unravel_index(heat[view].argmax(), heat[view].shape)
        peaks[view] = (view + 0.5) / count, cells[row], cells[column]
    spots = ((layout.spots_mm - layout.corner_mm) @ np.linalg.inv(layout.sides_mm)).clip(0, 1 - 1e-6)
    for spot, strength in zip(spots, np.sqrt(evidence[count:].sum(axis=(1, 2)).clip(min=0)), strict=True):
        view = int(spot[0] * count)
        if strength > heat[view].max():
            peaks[view] = spot
        bell = np.exp(-((cells[:, None] - spot[1]) ** 2 + (cells - spot[2]) ** 2) / (2 * _SPOT_SPREAD_SHARE**2))
        heat[view] = np.maximum(heat[view], strength * bell / bell.max())
    slabs = pixels[:count].reshape(3 * count, *pixels.shape[-2:])
    shown = slabs[(peaks[:, 0] * len(slabs)).astype(int)]
    peaks_mm = layout.corner_mm + peaks @ layout.sides_mm
    return [_View(layout.plane, view + 1, shown[view], heat[view], peaks_mm[view]) for view in range(count)]


def _draw(name: str, view: _View, hottest: float) -> HeatView:
    heat = view.heat / hottest
    return HeatView(
        input=name,
        plane=view.plane,
        slice=view.slice,
        heat=heat.astype(float).round(3).tolist(),
        picture_png=_png(view.picture),
        overlay_png=_png(_overlay(heat, len(view.picture))),
        peak_mm=None if view.peak_mm is None else view.peak_mm.round(1).tolist(),
    )


def _overlay(heat: np.ndarray, size_px: int) -> np.ndarray:
    """[size, size, 4]: from clear through blue to cyan, which neither skin nor a scan has."""
    smooth = np.asarray(Image.fromarray(heat).resize((size_px, size_px), Image.Resampling.BICUBIC)).clip(0, 1)
    channels = np.zeros_like(smooth), smooth, np.ones_like(smooth), _MAX_OPACITY * smooth
    return np.rint(255 * np.stack(channels, axis=-1)).astype(np.uint8)


def _png(pixels: np.ndarray) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels).convert("RGBA" if pixels.shape[2:] == (4,) else "RGB").save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
