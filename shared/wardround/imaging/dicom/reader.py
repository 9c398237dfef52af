"""From the DICOM files of a source to one picture or one volume."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.dicom.display import display
from wardround.imaging.dicom.frames import Frame
from wardround.imaging.dicom.geometry import find_grid
from wardround.imaging.dicom.instances import Instance, read_instance
from wardround.imaging.dicom.pixels import INVERSION_NOTE, is_grey, is_inverted, padding, rescale, stored_frames
from wardround.imaging.dicom.resampling import resample_tilt, resample_uneven
from wardround.imaging.dicom.selection import choose_frames
from wardround.imaging.entries import Entry, printable
from wardround.imaging.in_flight import ROOM
from wardround.imaging.scans import Kind, Picture, Volume, fill_missing
from wardround.imaging.series_rules import SeriesRule

AIR_HU = -1024.0


def read_dicom(
    name: str,
    entries: Sequence[Entry],
    kind: Kind | None,
    rule: SeriesRule | None,
    window_hu: tuple[float, float] | None,
    is_windowed: bool,
) -> Picture | Volume:
    frames, notes = choose_frames(name, [read_instance(entry) for entry in entries], kind, rule)
    if len(frames) == 1:
        ROOM.reserve(name, math.prod(frames[0].instance.shape))
        image, changes = display(frames[0], window_hu)
        return Picture(image=image, notes=(*notes, *changes), **origin(name, frames[0].instance))
    _require_stack(name, frames, kind)
    volume = _stack(name, frames, is_windowed)
    return replace(volume, notes=(*notes, *volume.notes))


def origin(name: str, instance: Instance) -> dict[str, Any]:
    """The fields of a `Scan` that say where it came from."""
    return {
        "name": name,
        "format": f"DICOM, {printable(instance.header.file_meta.TransferSyntaxUID.name)}",
        "modality": instance.text("Modality").upper() or None,
        "patient_id": instance.text("PatientID") or None,
        "frame_of_reference": instance.text("FrameOfReferenceUID") or None,
    }


def _require_stack(name: str, frames: Sequence[Frame], kind: Kind | None) -> None:
    for instance in dict.fromkeys(frame.instance for frame in frames):
        if instance.frame_count == 1 or instance.has_positions:
            continue
        if any("TOMO" in word for word in instance.image_type) and instance.text("Modality") == "NM":
            raise ImageError(
                "geometry_missing",
                f"{instance.entry.name} is SPECT, but holds projections, or slices with no position.",
                "Export the reconstructed slices with their geometry, or convert them to NIfTI.",
            )
        raise ImageError(
            "cine",
            f"{instance.entry.name} is a cine or other loop: its {instance.frame_count} frames "
            "have no positions of their own.",
            "Pick one frame with the rule phase = NUMBER, or export a 3D series.",
        )
    if kind == "image":
        raise ImageError(
            "wrong_kind",
            f"{name} is a series of {len(frames)} images, and the study takes one 2D image.",
            "Name the one file to classify, or check that the study is the right one.",
        )


def _stack(name: str, frames: Sequence[Frame], is_windowed: bool) -> Volume:
    grid, instances = find_grid(name, frames), dict.fromkeys(frame.instance for frame in frames)
    if not all(map(is_grey, instances)):
        raise ImageError("colour_volume", f"{name} is a series in colour.", "Export the original, grey series.")
    inversions = set(map(is_inverted, instances))
    if len(inversions) > 1:
        raise ImageError("not_a_volume", f"Only some slices of {name} are inverted.", "Export it again.")
    ROOM.reserve(name, math.prod(grid.shape))
    voxels, is_padding = np.empty(grid.shape, np.float32, order="F"), None
    has_floats = False
    for slot, (frame, stored) in zip(grid.slots, stored_frames(frames), strict=True):
        values = rescale(frame, stored)
        voxels[:, :, slot] = values.T
        has_floats |= values.dtype.kind == "f"
        padded = padding(frame.instance, stored)
        if padded is not None:
            is_padding = np.zeros(grid.shape, bool, order="F") if is_padding is None else is_padding
            is_padding[:, :, slot] = padded.T
    notes = fill_missing(voxels) if has_floats else ()
    if is_padding is not None:
        notes += _clear_padding(voxels, is_padding, frames[0].instance, is_windowed)
    if inversions.pop():
        np.subtract(voxels.min() + voxels.max(), voxels, out=voxels)
        notes += (INVERSION_NOTE,)
    volume = Volume(voxels=voxels, affine=grid.affine, notes=notes, **origin(name, frames[0].instance))
    return resample_tilt(volume if grid.true_slices is None else resample_uneven(volume, grid.true_slices))


def _clear_padding(voxels: np.ndarray, is_padding: np.ndarray, first: Instance, is_windowed: bool) -> tuple[str, ...]:
    """Padding beyond the range of the tissue becomes background, in place. A window already hides what is below it."""
    is_tissue = ~is_padding
    if not is_tissue.any():
        return ()
    low = voxels.min(where=is_tissue, initial=AIR_HU if first.text("Modality") == "CT" else 0)
    high = voxels.max(where=is_tissue, initial=low)
    is_padding &= (voxels > high) if is_windowed else (voxels > high) | (voxels < low)
    if not is_padding.any():
        return ()
    voxels[is_padding] = high if is_inverted(first) else low
    return ("Made its declared padding background.",)
