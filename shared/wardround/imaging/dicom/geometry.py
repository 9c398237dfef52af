"""From the positions of frames to one grid, or to the reason why there is none.

DICOM's patient axes point left, back and up (LPS); a `Volume`'s point right, front and up (RAS).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.dicom.dimensions import is_4d
from wardround.imaging.dicom.frames import Frame, by_place
from wardround.imaging.entries import damaged
from wardround.imaging.limits import MAX_VOXELS, require_size
from wardround.imaging.scans import LPS_TO_RAS

COSINE_TOLERANCE = 2e-3
PIXEL_SPACING_TOLERANCE = 1e-3
# Some scanners round positions to a tenth of a millimetre.
ROUNDING_MM = 0.11
# A missing slice puts some other slice a quarter of a step or more out of place, so this stays below that.
MAX_OFFSET_STEPS = 0.2
USUAL_OFFSET_STEPS = 0.05


@dataclass(frozen=True)
class Grid:
    """`shape` is (columns, rows, slices). `slots` has the slice of each frame, in the order they were given.

    `affine` spreads the slices evenly. Where they are not, `true_slices` has each one's place on that scale.
    """

    shape: tuple[int, int, int]
    affine: np.ndarray
    slots: np.ndarray
    true_slices: np.ndarray | None


def find_grid(name: str, frames: Sequence[Frame]) -> Grid:
    rows, columns = frames[0].instance.shape
    normal = require_parallel(name, frames)
    places = len(by_place(frames))
    if places == 1:
        raise _refusal("not_a_volume", f"{name} is not a volume: its {len(frames)} images are all at one position.")
    if places < len(frames):
        raise is_4d(name, frames)
    require_size(name, (rows, columns, len(frames)), MAX_VOXELS)
    positions_mm = np.array([frame.position_mm for frame in frames])
    order = np.argsort(positions_mm @ normal, kind="stable")
    positions_mm = positions_mm[order]
    step_mm = (positions_mm[-1] - positions_mm[0]) / (len(frames) - 1)
    true_slices = (positions_mm - positions_mm[0]) @ normal / (step_mm @ normal)
    is_even = _is_even(true_slices, step_mm @ normal)
    if not is_even:
        _require_none_missing(name, [frames[index] for index in order], np.diff(positions_mm @ normal))
    require_in_line(name, frames[0], positions_mm - positions_mm[0] - np.outer(true_slices, step_mm))
    affine = frame_affine(frames[0], step_mm, positions_mm[0])
    return Grid((columns, rows, len(frames)), affine, np.argsort(order), None if is_even else true_slices)


def frame_affine(frame: Frame, step_mm: np.ndarray, first_mm: np.ndarray) -> np.ndarray:
    """To RAS, for slices like `frame` that start at `first_mm` [3] and follow each other by `step_mm` [3]."""
    between_rows_mm, between_columns_mm = frame.spacing_mm
    in_plane_mm = frame.cosines[:3] * between_columns_mm, frame.cosines[3:] * between_rows_mm
    affine = np.eye(4)
    affine[:3] = np.column_stack([*in_plane_mm, step_mm, first_mm])
    return LPS_TO_RAS @ affine


def require_parallel(name: str, frames: Sequence[Frame]) -> np.ndarray:
    """The normal [3] of frames that are alike in size and orientation."""
    cosines = np.array([frame.cosines for frame in frames])
    spacings_mm = np.array([frame.spacing_mm for frame in frames])
    sizes = np.array([frame.instance.shape for frame in frames])
    if np.ptp(cosines, axis=0).max() > COSINE_TOLERANCE:
        cause = f"The slices of {name} have mixed orientations: {_oddest(frames, cosines)} differs most."
        raise _refusal("mixed_orientation", cause)
    if np.ptp(sizes, axis=0).any() or np.ptp(spacings_mm, axis=0).max() > PIXEL_SPACING_TOLERANCE * spacings_mm.max():
        oddest = _oddest(frames, np.hstack([sizes, spacings_mm]))
        raise _refusal("mixed_sizes", f"The slices of {name} differ in size or pixel spacing: {oddest} differs most.")
    normal = frames[0].normal
    if abs(np.linalg.norm(normal) - 1) > 0.02 or spacings_mm.min() <= 0:
        raise damaged(name, "its orientation or pixel spacing is impossible")
    return normal


def require_in_line(name: str, frame: Frame, shifts_mm: np.ndarray) -> None:
    """`shifts_mm` [slices, 3] is how far each slice lies from the line that joins the first and the last."""
    if np.abs(shifts_mm).max() > max(ROUNDING_MM, frame.spacing_mm.min() / 2):
        raise _refusal("not_a_volume", f"{name} is not a volume: its slices are shifted against each other.")


def _oddest(frames: Sequence[Frame], measures: np.ndarray) -> str:
    distances = np.abs(measures - np.median(measures, axis=0)).sum(axis=1)
    return frames[int(distances.argmax())].instance.entry.name


def _is_even(true_slices: np.ndarray, gap_mm: float) -> bool:
    offsets = np.abs(true_slices - np.arange(len(true_slices)))
    return bool(offsets.max() <= np.clip(ROUNDING_MM / gap_mm, USUAL_OFFSET_STEPS, MAX_OFFSET_STEPS))


def _require_none_missing(name: str, frames: Sequence[Frame], gaps_mm: np.ndarray) -> None:
    """Uneven slices are whole if their thickness changes with their spacing, as between a head CT's base and top.

    They must then leave no tissue out, skip no instance number, and have no gap that is wider than those beside it.
    """
    thickness_mm = np.array([frame.number("SliceThickness") or 0 for frame in frames])
    covered_mm = np.maximum(thickness_mm[:-1], thickness_mm[1:]) * (1 + USUAL_OFFSET_STEPS) + ROUNDING_MM
    padded_mm = np.pad(gaps_mm, 1)
    beside_mm = np.maximum(padded_mm[:-2], padded_mm[2:]) * (1 + MAX_OFFSET_STEPS) + ROUNDING_MM
    counted = sorted({frame.number("InstanceNumber") or 0 for frame in frames})
    skips_none = counted[-1] - counted[0] < len(counted)
    if not (np.ptp(thickness_mm) > ROUNDING_MM and skips_none and (gaps_mm <= np.minimum(covered_mm, beside_mm)).all()):
        raise ImageError(
            "uneven_spacing",
            f"The slices of {name} are unevenly spaced, with gaps from {gaps_mm.min():.3g} "
            f"to {gaps_mm.max():.3g} mm: a slice may be missing.",
            "Export the whole series again, reconstructed at one spacing.",
        )


def _refusal(code: str, cause: str) -> ImageError:
    return ImageError(code, cause, "Export one 3D stack of parallel slices on its own.")
