"""From the files of a case to the pixels that the model sees, for training and prediction alike."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wardround.errors import ImageError
from wardround.imaging.in_flight import ROOM
from wardround.imaging.masks import read_mask
from wardround.imaging.reader import read_picture, read_volume, require_content, require_modality
from wardround.imaging.regions import Layout, masked_region, whole_region
from wardround.imaging.scans import Picture, Volume
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.study import Study
from wardround.protocol.versions import PREPROCESSING_VERSION

_DECIDING_SETTINGS = {
    "kind",
    "modality",
    "inputs",
    "mask",
    "window_hu",
    "field_of_view_mm",
    "size_px",
    "slices_per_plane",
    "whole",
}


@dataclass(frozen=True)
class PreparedCase:
    """`pixels` is uint8 [inputs, views, 3, size_px, size_px].

    A volume that is seen whole has slab pictures and then close-ups, and its entry in `layouts` says where they lie.
    Any other volume's views go plane by plane.
    """

    pixels: np.ndarray
    notes: tuple[str, ...]
    patient_id: str | None
    layouts: tuple[Layout | None, ...] = ()


@dataclass(frozen=True)
class CaseScans:
    """A case as read, with one scan for each input of the study, in order."""

    inputs: Sequence[Picture | Volume]
    mask: Volume | None
    notes: tuple[str, ...]
    patient_id: str | None


def preprocessing_settings(study: Study) -> dict[str, object]:
    """The study's settings that decide a case's pixels."""
    return study.model_dump(mode="json", include=_DECIDING_SETTINGS)


def preprocessing_key(study: Study) -> str:
    """A hash of all that decides a case's pixels, apart from its files."""
    settings = study.model_dump_json(include=_DECIDING_SETTINGS)
    return hashlib.sha256(f"{PREPROCESSING_VERSION} {settings}".encode()).hexdigest()


@ROOM.for_case()
def prepare_case(
    study: Study,
    sources: Mapping[str, Path],
    mask: Path | None = None,
    series: Mapping[str, SeriesRule] | None = None,
) -> PreparedCase:
    """`sources` has a file, folder or zip for each input of the study, and `series` a rule for any of them."""
    scans = read_case(study, sources, mask, series)
    inputs, layouts = [], []
    for scan in scans.inputs:
        if isinstance(scan, Picture):
            views, layout = _picture_view(scan), None
        else:
            views, layout = _volume_views(study, scan, scans.mask)
        inputs.append(views)
        layouts.append(layout)
    return PreparedCase(np.ascontiguousarray(np.stack(inputs)), scans.notes, scans.patient_id, tuple(layouts))


def read_case(
    study: Study, sources: Mapping[str, Path], mask: Path | None, series: Mapping[str, SeriesRule] | None
) -> CaseScans:
    """Every check that needs the original headers, which an upload no longer has."""
    _require_inputs(study, sources, mask)
    scans = [_read_input(study, sources[name], (series or {}).get(name)) for name in study.inputs]
    patients = {scan.patient_id for scan in scans if scan.patient_id}
    if len(patients) > 1:
        raise ImageError(
            "several_patients",
            f"{' and '.join(scan.name for scan in scans)} have different patient ids.",
            "Give all the inputs of a case from one patient.",
        )
    drawn = read_mask(mask, scans, (series or {}).get("mask")) if mask else None
    notes = tuple(f"{scan.name}: {note}" for scan in (*scans, drawn) if scan for note in scan.notes)
    return CaseScans(scans, drawn, notes, next(iter(patients), None))


def _read_input(study: Study, path: Path, rule: SeriesRule | None) -> Picture | Volume:
    if study.kind == "image":
        return read_picture(study, path, rule)
    volume = read_volume(path, rule, study.is_windowed)
    require_modality(study, volume)
    require_content(volume)
    return volume


def _require_inputs(study: Study, sources: Mapping[str, Path], mask: Path | None) -> None:
    if set(sources) != set(study.inputs):
        raise ImageError(
            "wrong_inputs",
            f"The study takes the inputs {list(study.inputs)}, and the case has {list(sources)}.",
            "Give one image for each input.",
        )
    if study.mask and mask is None:
        raise ImageError("mask_missing", "The study needs a mask with each case.", "Give it as NIfTI, NRRD or DICOM.")
    if mask is not None and not study.mask:
        raise ImageError("mask_unused", "The study takes no mask.", "Leave the mask out.")


def _picture_view(picture: Picture) -> np.ndarray:
    return np.asarray(picture.image.convert("RGB")).transpose(2, 0, 1)[None]


def _volume_views(study: Study, volume: Volume, mask: Volume | None) -> tuple[np.ndarray, Layout | None]:
    # torch and MONAI take seconds to import, and no refusal should wait for them.
    if study.whole:
        from wardround.imaging.slabs import cut_whole

        views, layout = cut_whole(study, study.whole, volume)
        grey = views[: study.whole.slab_pictures]
    else:
        region = masked_region(volume, mask) if mask else whole_region(volume)
        from wardround.imaging.views import cut_views

        views, layout = cut_views(study, volume, region, mask), None
        grey = views[:, 0]
    if grey.min() == grey.max():
        raise ImageError(
            "image_constant",
            f"{volume.name} is blank within the study's field of view and intensity window.",
            "Check that it shows the right body part and, for CT, that it is in Hounsfield units.",
        )
    return views, layout
