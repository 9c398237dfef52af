"""From the DICOM files of a source to one picture or one volume."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.dicom.display import display
from wardround.imaging.dicom.geometry import find_grid, has_positions
from wardround.imaging.dicom.instances import read_instance
from wardround.imaging.dicom.pixels import INVERSION_NOTE, is_grey, is_inverted, rescale, stored_frames
from wardround.imaging.dicom.selection import Series, choose_series
from wardround.imaging.dicom.tilt import resample_tilt
from wardround.imaging.entries import Entry, printable
from wardround.imaging.in_flight import ROOM
from wardround.imaging.scans import Kind, Picture, Volume, fill_missing
from wardround.imaging.series_rules import SeriesRule


def read_dicom(
    name: str,
    entries: Sequence[Entry],
    kind: Kind | None,
    rule: SeriesRule | None,
    window_hu: tuple[float, float] | None,
) -> Picture | Volume:
    series, notes = choose_series(name, [read_instance(entry) for entry in entries], kind, rule)
    if any("MOSAIC" in instance.image_type for instance in series.instances):
        raise ImageError(
            "mosaic",
            f"{name} is a mosaic: each image holds many slices as tiles.",
            "Convert it to NIfTI (dcm2niix does), and give one 3D volume.",
        )
    if series.frame_count == 1:
        ROOM.reserve(name, math.prod(series.instances[0].shape))
        image, changes = display(series.instances[0], window_hu)
        return Picture(image=image, notes=(*notes, *changes), **_origin(name, series))
    _require_stack(name, series, kind)
    volume = _stack(name, series)
    return replace(volume, notes=(*notes, *volume.notes))


def _origin(name: str, series: Series) -> dict[str, Any]:
    return {
        "name": name,
        "format": f"DICOM, {printable(series.instances[0].header.file_meta.TransferSyntaxUID.name)}",
        "modality": series.text("Modality").upper() or None,
        "patient_id": series.text("PatientID") or None,
    }


def _require_stack(name: str, series: Series, kind: Kind | None) -> None:
    for instance in series.instances:
        if instance.frame_count > 1 and not has_positions(instance):
            raise ImageError(
                "cine",
                f"{instance.entry.name} is a cine or other loop: its {instance.frame_count} frames "
                "have no positions of their own.",
                "Export the one frame to classify, or a 3D series.",
            )
    if kind == "image":
        raise ImageError(
            "wrong_kind",
            f"{name} is a series of {series.frame_count} images, and the study takes one 2D image.",
            "Name the one file to classify, or check that the study is the right one.",
        )


def _stack(name: str, series: Series) -> Volume:
    grid = find_grid(name, series.instances)
    if not all(map(is_grey, series.instances)):
        raise ImageError("colour_volume", f"{name} is a series in colour.", "Export the original, grey series.")
    if len(inversions := set(map(is_inverted, series.instances))) > 1:
        raise ImageError("not_a_volume", f"Only some slices of {name} are inverted.", "Export it again.")
    ROOM.reserve(name, math.prod(grid.shape))
    voxels = np.empty(grid.shape, np.float32, order="F")
    slots = iter(grid.slots)
    for instance in series.instances:
        for index, stored in enumerate(stored_frames(instance)):
            voxels[:, :, next(slots)] = rescale(instance, index, stored).T
    notes = fill_missing(voxels)
    if inversions.pop():
        np.subtract(voxels.min() + voxels.max(), voxels, out=voxels)
        notes += (INVERSION_NOTE,)
    return resample_tilt(Volume(voxels=voxels, affine=grid.affine, notes=notes, **_origin(name, series)))
