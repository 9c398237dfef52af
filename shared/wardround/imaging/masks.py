"""A case's mask, in whichever form it was drawn, and whether it can be this scan's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, open_entries, source_name
from wardround.imaging.formats import find_images
from wardround.imaging.reader import open_volume_file, read_volume
from wardround.imaging.scans import Picture, Volume
from wardround.imaging.series_rules import Segment, SeriesRule, choose_segments

LIKELY = 0.5
# Resampling blurs a mask's edge by a voxel or two. Faint values further out are probabilities.
BLUR_VOXELS = 2


def read_mask(path: Path, inputs: Sequence[Picture | Volume], rule: SeriesRule | None) -> Volume:
    """Above zero inside and zero outside. `rule` picks a segment."""
    scans = [scan for scan in inputs if isinstance(scan, Volume)]
    mask = _read_drawn(path, scans, rule) or _with_value(read_volume(path, rule), rule)
    if mask.patient_id and any(scan.patient_id not in (None, mask.patient_id) for scan in scans):
        cause = f"The mask {mask.name} and {scans[0].name} have different patient ids."
        raise ImageError("several_patients", cause, "Give the mask that was drawn on this scan.")
    return _without_doubt(_in_place(mask, scans), scans)


def list_segments(path: Path) -> list[Segment]:
    """Those of a source that holds a mask with named segments and no scan. Any other has none."""
    with open_entries(path) as entries:
        format_, images = find_images(source_name(path), entries)
        if format_ == "nrrd":
            with open_volume_file(format_, images[0]) as file:
                return list(file.segments)
        if format_ != "dicom" or len(images) > 1:
            return []
        from wardround.imaging.dicom.segmentations import drawn_segments, find_drawing

        drawing = find_drawing(source_name(path), images, None)
        return drawn_segments(drawing) if drawing else []


def _read_drawn(path: Path, scans: Sequence[Volume], rule: SeriesRule | None) -> Volume | None:
    """None for a mask that is a plain volume."""
    with open_entries(path) as entries:
        format_, images = find_images(source_name(path), entries)
        if format_ == "nrrd":
            return _read_slicer(images[0], rule)
        if format_ != "dicom":
            return None
        # pydicom takes a while to import, and most masks are NIfTI.
        from wardround.imaging.dicom.segmentations import find_drawing, read_drawing

        drawing = find_drawing(source_name(path), images, rule)
        return read_drawing(drawing, scans, rule) if drawing else None


def _read_slicer(entry: Entry, rule: SeriesRule | None) -> Volume | None:
    with open_volume_file("nrrd", entry) as file:
        if not file.segments:
            return None
        chosen, notes = choose_segments(entry.name, file.segments, rule)
    is_inside = np.zeros(file.shape, bool, order="F")
    for layer in {segment.layer for segment in chosen}:
        with open_volume_file("nrrd", entry) as file:
            volume = file.volume(range(file.count)[layer])
        is_inside |= np.isin(volume.voxels, [segment.value for segment in chosen if segment.layer == layer])
    return replace(volume, voxels=is_inside.astype(np.float32), notes=notes)


def _with_value(mask: Volume, rule: SeriesRule | None) -> Volume:
    """A plain label map's segments are its values. Without a choice, they all count."""
    if rule is None or rule.segment is None:
        return mask
    values = np.unique(mask.voxels[mask.voxels > 0]).tolist()
    chosen, notes = choose_segments(mask.name, [Segment(int(value), "") for value in values if value % 1 == 0], rule)
    return replace(mask, voxels=(mask.voxels == chosen[0].number).astype(np.float32), notes=mask.notes + notes)


def _in_place(mask: Volume, scans: Sequence[Volume]) -> Volume:
    """A mask with a scan's shape was almost surely drawn on that scan's grid, and so must cover the same box."""
    twins = [scan for scan in scans if sorted(scan.voxels.shape) == sorted(mask.voxels.shape)]
    if not twins or any(_cover_one_box(mask, scan) for scan in twins):
        return mask
    scan, axes = twins[0], mask.affine[:3, :3]
    centre = scan.to_indices(_corners_mm(mask).mean(axis=0))
    has_lost_its_place = not mask.affine[:3, 3].any() and np.count_nonzero(axes) == 3
    has_same_voxels = np.allclose(sorted(mask.spacing_mm), sorted(scan.spacing_mm), rtol=1e-3)
    if has_lost_its_place or has_same_voxels or ((centre < 0) | (centre > scan.voxels.shape)).any():
        why = "has no position of its own (an identity affine)" if has_lost_its_place else "lies elsewhere"
        raise ImageError(
            "mask_misplaced",
            f"The mask {mask.name} has the shape of {scan.name}, but {why}.",
            "Check that it was drawn on this scan, and save it with the scan's position and orientation.",
        )
    note = f"It has the shape of {scan.name} but another spacing, and was placed by its own."
    return replace(mask, notes=(*mask.notes, note))


def _cover_one_box(mask: Volume, scan: Volume) -> bool:
    """To within a voxel, in whatever order each stores its axes."""
    indices = scan.to_indices(_corners_mm(mask))
    from_an_end = np.minimum(np.abs(indices), np.abs(indices - np.array(scan.voxels.shape) + 1))
    return bool(from_an_end.max() <= 1 and (np.ptp(indices, axis=0) >= np.array(scan.voxels.shape) - 3).all())


def _corners_mm(volume: Volume) -> np.ndarray:
    return volume.to_world(np.array(list(np.ndindex(2, 2, 2))) * (np.array(volume.voxels.shape) - 1))


def _without_doubt(mask: Volume, scans: Sequence[Volume]) -> Volume:
    """Probabilities become a mask. What marks every voxel in different ways, or is the scan itself, is none."""
    low, high = mask.voxels.min(), mask.voxels.max()
    if low < 0 or low == high:
        return mask  # Those that are no masks are refused where the region is found.
    if high <= 1 and (low > 0 or _fades_out(mask.voxels)):
        if high < LIKELY:
            cause = f"The mask {mask.name} holds probabilities, and none reaches {LIKELY}."
            raise ImageError("mask_empty", cause, "Save it as ones and zeros, at a threshold of your choice.")
        note = f"It holds probabilities; took those of {LIKELY} or more."
        mask = replace(mask, voxels=(mask.voxels >= LIKELY).astype(np.float32), notes=(*mask.notes, note))
    elif low > 0 or (high > 1 and any(np.array_equal(mask.voxels, scan.voxels) for scan in scans)):
        raise ImageError(
            "mask_invalid",
            f"The mask {mask.name} marks every voxel, or is the scan itself: its values run from {low:g} to {high:g}.",
            "Check that scan and mask are not swapped. A mask is zero outside, and above zero inside.",
        )
    return mask


def _fades_out(voxels: np.ndarray) -> bool:
    """Whether values under a half reach further from the rest than a blurred edge does."""
    for other_axes in (0, 1), (0, 2), (1, 2):
        profile = voxels.max(axis=other_axes)
        marked, likely = np.flatnonzero(profile), np.flatnonzero(profile >= LIKELY)
        if not likely.size:
            return np.unique(voxels[voxels > 0]).size > 1
        if max(likely[0] - marked[0], marked[-1] - likely[-1]) > BLUR_VOXELS:
            return True
    return False
