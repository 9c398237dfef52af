"""Masks as DICOM holds them: a segmentation (SEG) has frames, and a structure set (RTSTRUCT) has contours."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydicom.dataset import Dataset

from wardround.errors import ImageError
from wardround.imaging.dicom.frames import Frame, frames_of
from wardround.imaging.dicom.geometry import MAX_OFFSET_STEPS, frame_affine, require_in_line, require_parallel
from wardround.imaging.dicom.instances import Instance, numbers, read_instance, read_whole
from wardround.imaging.dicom.pixels import stored_frames
from wardround.imaging.dicom.reader import origin
from wardround.imaging.dicom.selection import Series
from wardround.imaging.entries import Entry, printable
from wardround.imaging.in_flight import ROOM
from wardround.imaging.limits import MAX_VOXELS, require_size
from wardround.imaging.scans import LPS_TO_RAS, Volume
from wardround.imaging.series_rules import Segment, SeriesRule, choose_segments

MAX_CROSSINGS = 20_000_000
_KEYWORDS = ("SegmentSequence", "SegmentationType", "MaximumFractionalValue")


def find_drawing(name: str, entries: Sequence[Entry], rule: SeriesRule | None) -> Instance | None:
    """The one segmentation or structure set among `entries`. None if there is none."""
    instances = (read_instance(entry, _KEYWORDS) for entry in entries)
    found = [Series([instance]) for instance in instances if instance.text("Modality") in ("SEG", "RTSTRUCT")]
    meant = [series for series in found if not rule or series.matches(rule)]
    if found and len(meant) != 1:
        listing = "; ".join(f'{series.text("Modality")} "{series.text("SeriesDescription")}"' for series in found[:20])
        cause = f"{name} holds {len(found)} masks, of which {len(meant)} could be meant: {listing}."
        raise ImageError("several_series", cause, "Name the one file, or pick one with a series rule for the mask.")
    return meant[0].instances[0] if meant else None


def drawn_segments(drawing: Instance) -> list[Segment]:
    if drawing.text("Modality") == "RTSTRUCT":
        return list(_structures(read_whole(drawing.entry)))
    items = drawing.header.get("SegmentSequence") or ()
    # A label map lists its background as segment 0.
    return [Segment(item.SegmentNumber, _name(item, "SegmentLabel")) for item in items if item.SegmentNumber]


def read_drawing(drawing: Instance, scans: Sequence[Volume], rule: SeriesRule | None) -> Volume:
    """Ones within the chosen segments, and zeros over the rest of the scan that they were drawn on."""
    name = drawing.entry.name
    if drawing.text("Modality") == "RTSTRUCT":
        dataset = read_whole(drawing.entry)
        structures = _structures(dataset)
        chosen, notes = choose_segments(name, list(structures), rule)
        items = {item.ROINumber: item for item in dataset.StructureSetROISequence}
        scan = _drawn_on(drawing, _name(items[chosen[0].number], "ReferencedFrameOfReferenceUID"), scans)
        voxels, affine = _filled(name, [structures[segment] for segment in chosen], scan), scan.affine
    else:
        chosen, notes = choose_segments(name, drawn_segments(drawing), rule)
        scan = _drawn_on(drawing, drawing.text("FrameOfReferenceUID"), scans)
        voxels, affine = _stacked(drawing, [segment.number for segment in chosen], scan)
    return Volume(voxels=voxels, affine=affine, notes=notes, **origin(name, drawing))


def _name(item: Dataset, keyword: str) -> str:
    return printable(item.get(keyword) or "").strip()[:200]


def _drawn_on(drawing: Instance, frame_of_reference: str, scans: Sequence[Volume]) -> Volume:
    """Positions mean the same in two files only within one frame of reference."""
    for scan in scans:
        if not frame_of_reference or scan.frame_of_reference in (None, frame_of_reference):
            return scan
    raise ImageError(
        "mask_misplaced",
        f"The mask {drawing.entry.name} was not drawn on {scans[0].name}: their frames of reference differ.",
        "Give the scan that it was drawn on. If both were anonymised, do that for both in one run.",
    )


def _stacked(drawing: Instance, segments: list[int], scan: Volume) -> tuple[np.ndarray, np.ndarray]:
    """A segmentation's voxels and affine. It leaves out its empty frames, so its grid is drawn out over the scan."""
    name, kind = drawing.entry.name, drawing.text("SegmentationType")
    frames = frames_of(drawing)
    if kind != "LABELMAP":
        frames = [frame for frame in frames if frame.number("ReferencedSegmentNumber") in segments]
    if not frames:
        raise ImageError("mask_empty", f"The mask {name} is empty.", "Mark the finding, and save it again.")
    slots, affine = _slices(name, frames, scan)
    corners = np.array(list(np.ndindex(2, 2, 2))) * (np.array(scan.voxels.shape) - 1)
    reach = np.rint((scan.to_world(corners) - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3])[2])
    first, last = int(min(0, reach.min())), int(max(slots.max(), reach.max()))
    affine[:, 3] += first * affine[:, 2]
    voxels = _blank(name, (*drawing.shape[::-1], last - first + 1))
    half = (drawing.header.get("MaximumFractionalValue") or 255) / 2 if kind == "FRACTIONAL" else 0.5
    for slot, (_, stored) in zip(slots - first, stored_frames(frames), strict=True):
        is_inside = np.isin(stored, segments) if kind == "LABELMAP" else stored >= half
        voxels[:, :, slot][is_inside.T] = 1
    return voxels, affine


def _slices(name: str, frames: Sequence[Frame], scan: Volume) -> tuple[np.ndarray, np.ndarray]:
    """The slice of each frame, from 0, and the affine. Their spacing is the stated one, or else the scan's."""
    normal = require_parallel(name, frames)
    positions_mm = np.array([frame.position_mm for frame in frames])
    through_mm = positions_mm @ normal
    first_mm, last_mm = positions_mm[through_mm.argmin()], positions_mm[through_mm.argmax()]
    scans_gap_mm = 1 / np.abs(np.linalg.solve(scan.affine[:3, :3], LPS_TO_RAS[:3, :3] @ normal)).max()
    for gap_mm in frames[0].number("SpacingBetweenSlices"), scans_gap_mm, frames[0].number("SliceThickness"):
        steps = (through_mm - through_mm.min()) / abs(gap_mm or scans_gap_mm)
        slots = np.rint(steps).astype(int)
        if np.abs(steps - slots).max() < MAX_OFFSET_STEPS:
            step_mm = (last_mm - first_mm) / slots.max() if slots.max() else normal * abs(gap_mm or scans_gap_mm)
            shifts_mm = positions_mm - first_mm - np.outer(slots, step_mm)
            require_in_line(name, frames[0], shifts_mm - np.outer(shifts_mm @ normal, normal))
            return slots, frame_affine(frames[0], step_mm, first_mm)
    raise ImageError(
        "uneven_spacing", f"The frames of the mask {name} are unevenly spaced.", "Save it as NIfTI or NRRD."
    )


def _structures(dataset: Dataset) -> dict[Segment, list[Dataset]]:
    """The closed contours of each structure that has any. Points and lines enclose nothing."""
    names = {item.ROINumber: _name(item, "ROIName") for item in dataset.get("StructureSetROISequence") or ()}
    structures = {}
    for item in dataset.get("ROIContourSequence") or ():
        contours = [each for each in item.get("ContourSequence") or () if "CLOSED" in each.ContourGeometricType]
        if contours:
            structures[Segment(int(item.ReferencedROINumber), names[item.ReferencedROINumber])] = contours
    return structures


def _filled(name: str, structures: list[list[Dataset]], scan: Volume) -> np.ndarray:
    """Ones at the voxels of the scan whose centres lie within a structure."""
    voxels = _blank(name, scan.voxels.shape)
    for contours in structures:
        points_mm = [np.reshape(numbers(contour, "ContourData"), (-1, 3)) for contour in contours]
        # A contour that is stored twice must not count as its own hole.
        unique_mm = {points.tobytes(): points for points in points_mm}.values()
        outlines = [scan.to_indices(points @ LPS_TO_RAS[:3, :3]) for points in unique_mm]
        axis, planes = _planes(name, outlines, scan)
        slices = np.moveaxis(voxels, axis, 0)
        for index, polygons in planes.items():
            slices[index][_inside(name, polygons, slices.shape[1:])] = 1
    return voxels


def _planes(name: str, outlines: list[np.ndarray], scan: Volume) -> tuple[int, dict[int, list[np.ndarray]]]:
    """The scan's axis that the outlines [points, 3] lie across, and those [points, 2] in each of its slices."""
    axis = int(sum(np.ptp(outline, axis=0) for outline in outlines).argmin())  # type: ignore[union-attr]
    planes = defaultdict(list)
    for outline in outlines:
        index = round(outline[0, axis])
        if np.abs(outline[:, axis] - index).max() > MAX_OFFSET_STEPS or not 0 <= index < scan.voxels.shape[axis]:
            raise _off_the_slices(name, scan)
        planes[index].append(np.delete(outline, axis, axis=1))
    if len(planes) > 2 and np.diff(sorted(planes)).min() > 1:
        raise _off_the_slices(name, scan)  # They would fill every second slice, say.
    return axis, planes


def _inside(name: str, polygons: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Which pixels have an odd number of edges before them in their row. So a contour within another is a hole."""
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    first, after = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    counts = after - first
    if counts.sum() > MAX_CROSSINGS:
        raise ImageError("image_too_large", f"The contours of {name} are too intricate.", "Save it as NIfTI or NRRD.")
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = first[edges] + np.arange(len(edges)) - (counts.cumsum() - counts)[edges]
    along = (ends - starts)[edges]
    columns = starts[edges, 1] + (rows - starts[edges, 0]) * along[:, 1] / along[:, 0]
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].astype(bool)


def _blank(name: str, shape: tuple[int, ...]) -> np.ndarray:
    require_size(name, shape, MAX_VOXELS)
    ROOM.reserve(name, math.prod(shape))
    return np.zeros(shape, np.float32, order="F")


def _off_the_slices(name: str, scan: Volume) -> ImageError:
    return ImageError(
        "mask_misplaced",
        f"The contours of {name} do not follow the slices of {scan.name}.",
        "Give the series that they were drawn on, or save the structure as NIfTI or NRRD.",
    )
