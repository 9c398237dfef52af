"""Draws the evidence for an answer over the pictures that the model saw."""

import base64
import io

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from wardround.protocol.results import PLANES, HeatView
from wardround.protocol.study import Study

_MAX_OPACITY = 0.6
# The evidence for a finding often lies along its rim, and one patch's is noisy.
_BLUR_PATCHES = 0.75


def heat_views(study: Study, pixels: np.ndarray, evidence: np.ndarray) -> tuple[HeatView, ...]:
    """`pixels` is [inputs, views, 3, size, size] and `evidence` [inputs, views, grid, grid]. The hottest is first."""
    # The root tames the lone spikes that a transformer puts on empty background.
    heat = gaussian_filter(np.sqrt(evidence.clip(min=0)), _BLUR_PATCHES, mode="constant", axes=(2, 3))
    heat = (heat - np.median(heat)).clip(min=0)
    heat /= max(heat.max(), 1e-12)
    views = [
        HeatView(
            input=study.inputs[place],
            plane=PLANES[view // study.slices_per_plane] if study.kind == "volume" else None,
            slice=view % study.slices_per_plane + 1,
            heat=heat[place, view].astype(float).round(3).tolist(),
            picture_png=_png(pixels[place, view].transpose(1, 2, 0)),
            overlay_png=_png(_overlay(heat[place, view], study.size_px)),
        )
        for place, view in np.ndindex(heat.shape[:2])
    ]
    return tuple(sorted(views, key=lambda view: -np.max(view.heat)))


def _overlay(heat: np.ndarray, size_px: int) -> np.ndarray:
    """[size, size, 4]: from clear through blue to cyan, which neither skin nor a scan has."""
    smooth = np.asarray(Image.fromarray(heat).resize((size_px, size_px), Image.Resampling.BICUBIC)).clip(0, 1)
    channels = np.zeros_like(smooth), smooth, np.ones_like(smooth), _MAX_OPACITY * smooth
    return np.rint(255 * np.stack(channels, axis=-1)).astype(np.uint8)


def _png(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()
