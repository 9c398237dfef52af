"""From the positions of frames to one regular grid, or to the reason why there is none.

DICOM's patient axes point left, back and up (LPS); a `Volume`'s point right, front and up (RAS).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.dicom.instances import Instance, values
from wardround.imaging.entries import damaged
from wardround.imaging.limits import MAX_VOXELS, require_size

COSINE_TOLERANCE = 2e-3
PIXEL_SPACING_TOLERANCE = 1e-3
SAME_POSITION_MM = 0.005
# Some scanners round positions to a tenth of a millimetre.
ROUNDING_MM = 0.11
# A missing slice puts some other slice a quarter of a step or more out of place, so this stays below that.
MAX_OFFSET_STEPS = 0.2
USUAL_OFFSET_STEPS = 0.05

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MACROS = {
    "ImagePositionPatient": ("PlanePositionSequence", 3),
    "ImageOrientationPatient": ("PlaneOrientationSequence", 6),
    "PixelSpacing": ("PixelMeasuresSequence", 2),
}


@dataclass(frozen=True)
class Grid:
    """`shape` is (columns, rows, slices). `slots` has the slice of each frame, in the order they were given."""

    shape: tuple[int, int, int]
    affine: np.ndarray
    slots: np.ndarray


def has_positions(instance: Instance) -> bool:
    """A classic file has one position however many frames it holds: those frames are times, not places."""
    attributes = instance.frame_attributes(0, "PlanePositionSequence")
    is_placed = len(values(attributes, "ImagePositionPatient")) == 3
    return is_placed and (instance.frame_count == 1 or attributes is not instance.header)


def positions(instance: Instance) -> np.ndarray:
    return _per_frame(instance, "ImagePositionPatient")


def find_grid(name: str, instances: Sequence[Instance]) -> Grid:
    sizes = {instance.shape for instance in instances}
    count = sum(instance.frame_count for instance in instances)
    require_size(name, (*max(sizes), count), MAX_VOXELS)
    positions_mm, cosines, spacings_mm = (
        np.concatenate([_per_frame(instance, keyword) for instance in instances]) for keyword in _MACROS
    )
    if np.ptp(cosines, axis=0).max() > COSINE_TOLERANCE:
        raise _refusal("mixed_orientation", f"The slices of {name} have mixed orientations.")
    if len(sizes) > 1 or np.ptp(spacings_mm, axis=0).max() > PIXEL_SPACING_TOLERANCE * spacings_mm.max():
        raise _refusal("mixed_sizes", f"The slices of {name} differ in size or pixel spacing.")
    along_row, along_column = cosines[0, :3], cosines[0, 3:]
    normal = np.cross(along_row, along_column)
    if abs(np.linalg.norm(normal) - 1) > 0.02 or spacings_mm.min() <= 0:
        raise damaged(name, "its orientation or pixel spacing is impossible")
    order = np.argsort(positions_mm @ normal, kind="stable")
    # PixelSpacing gives the distance between rows first.
    in_plane_mm = along_row * spacings_mm[0, 1], along_column * spacings_mm[0, 0]
    step_mm = _even_step(name, positions_mm[order], normal, spacings_mm.min())
    affine = np.eye(4)
    affine[:3] = np.column_stack([*in_plane_mm, step_mm, positions_mm[order[0]]])
    rows, columns = sizes.pop()
    return Grid((columns, rows, count), _LPS_TO_RAS @ affine, np.argsort(order))


def _per_frame(instance: Instance, keyword: str) -> np.ndarray:
    """A geometric attribute of every frame, as [frames, numbers]."""
    macro, length = _MACROS[keyword]
    # A false number of frames must be refused before they are listed.
    _ = instance.shape
    rows = [values(instance.frame_attributes(index, macro), keyword) for index in range(instance.frame_count)]
    if any(len(row) != length for row in rows) or not np.isfinite(numbers := np.array(rows, float)).all():
        raise ImageError(
            "geometry_missing",
            f"{instance.entry.name} has no {keyword}, so its place in a volume is unknown.",
            "Export the original series, and have the anonymiser keep its geometry.",
        )
    return numbers


def _even_step(name: str, positions_mm: np.ndarray, normal: np.ndarray, pixel_mm: float) -> np.ndarray:
    """The one step [3] that leads from each of the sorted positions to the next."""
    gaps_mm = np.diff(positions_mm @ normal)
    places = 1 + np.count_nonzero(gaps_mm > SAME_POSITION_MM)
    if places == 1:
        raise _refusal(
            "not_a_volume", f"{name} is not a volume: its {len(positions_mm)} images are all at one position."
        )
    if places < len(positions_mm):
        raise _refusal(
            "four_dimensions",
            f"{name} is 4D: it has {len(positions_mm)} images at {places} positions "
            "(time points, echoes or diffusion directions).",
        )
    offsets_mm = positions_mm - np.linspace(positions_mm[0], positions_mm[-1], len(positions_mm))
    gap_mm, through_mm = gaps_mm.mean(), offsets_mm @ normal
    if np.abs(through_mm).max() > np.clip(ROUNDING_MM, USUAL_OFFSET_STEPS * gap_mm, MAX_OFFSET_STEPS * gap_mm):
        raise ImageError(
            "uneven_spacing",
            f"The slices of {name} are unevenly spaced, with gaps from {gaps_mm.min():.3g} "
            f"to {gaps_mm.max():.3g} mm: a slice may be missing.",
            "Export the whole series again, reconstructed at one spacing.",
        )
    if np.abs(offsets_mm - np.outer(through_mm, normal)).max() > max(ROUNDING_MM, pixel_mm / 2):
        raise _refusal("not_a_volume", f"{name} is not a volume: its slices are shifted against each other.")
    return (positions_mm[-1] - positions_mm[0]) / (len(positions_mm) - 1)


def _refusal(code: str, cause: str) -> ImageError:
    return ImageError(code, cause, "Export one 3D stack of parallel slices on its own.")
