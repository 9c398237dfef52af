"""From a file, folder or zip to a picture or a volume, and whether it suits a study."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from wardround.errors import ImageError
from wardround.imaging.entries import Entry, file_entry, open_entries, reading, source_name
from wardround.imaging.formats import PICTURE_FORMATS, Format, find_images, may_hold_a_scan, sniff
from wardround.imaging.photographs import read_photograph
from wardround.imaging.scans import Kind, Picture, Scan, Volume
from wardround.imaging.series_rules import SeriesRule
from wardround.imaging.volume_files import VolumeFile
from wardround.protocol.study import Study

# "Other" and "secondary capture" say nothing of what was imaged, so they contradict no study.
_UNSPECIFIC_MODALITIES = {None, "OT", "SC"}
_MAX_B_VALUE_BYTES = 1 << 20
# A scan has more grey values than this, and a mask seldom does.
_MAX_MASK_VALUES = 32
_MODALITY_FAMILIES = ({"photo", "XC", "DMS", "ES", "GM", "OP", "SM", "CFM"}, {"CR", "DX", "RG"})


def read_scan(
    path: Path,
    kind: Kind | None = None,
    rule: SeriesRule | None = None,
    window_hu: tuple[float, float] | None = None,
    is_windowed: bool = False,
) -> Picture | Volume:
    """Read a source as it is. `kind` and `rule` choose among series and volumes.

    `window_hu` is for a 2D DICOM. A volume `is_windowed` if its own range will not decide what is black.
    """
    name = source_name(path)
    with open_entries(path) as entries:
        format_, images = find_images(name, entries, kind)
        _require_no_second_scan(name, entries, images, kind)
        scan: Picture | Volume
        if format_ in PICTURE_FORMATS:
            scan = read_photograph(images[0])
        elif format_ == "dicom":
            # Each format's library takes a while to import, and a photograph needs none.
            from wardround.imaging.dicom.reader import read_dicom

            scan = read_dicom(name, images, kind, rule, window_hu, is_windowed)
        else:
            with open_volume_file(format_, images[0]) as file:
                scan = file.pick(rule, _b_values(path, images[0], entries))
    strays = len(entries) - len(images)
    return replace(scan, notes=(*scan.notes, f"Left out {strays} stray file(s).")) if strays else scan


def _require_no_second_scan(name: str, entries: list[Entry], images: list[Entry], kind: Kind | None) -> None:
    """What is left out beside the `images` may be a preview, a mask or a document, but never another patient's scan."""
    taken = set(images)
    stems = {PurePosixPath(image.name).stem for image in images}
    for entry in entries:
        if entry not in taken and _may_be_a_scan(entry, kind, stems):
            raise ImageError(
                "several_images",
                f"{name} holds {entry.name} beside {images[0].name}, and they may be scans of different patients.",
                "Give one scan at a time: name its own file or folder, or move the other away.",
            )


def _may_be_a_scan(entry: Entry, kind: Kind | None, stems: set[str]) -> bool:
    """A picture is a preview if the study takes volumes, or if its name is one of the scan's own `stems`."""
    format_ = sniff(entry)
    if format_ is None:
        return may_hold_a_scan(entry)
    if format_ in PICTURE_FORMATS:
        return kind == "image" and PurePosixPath(entry.name).stem not in stems
    with suppress(ImageError), open_volume_file(format_, entry) as file:
        return not file.segments and np.unique(file.volume(0).voxels).size > _MAX_MASK_VALUES
    return True


@contextmanager
def open_volume_file(format_: Format, entry: Entry) -> Iterator[VolumeFile]:
    from wardround.imaging.nifti import open_nifti
    from wardround.imaging.nrrd_and_mha import open_metaimage, open_nrrd

    parse = {"nifti": open_nifti, "nrrd": open_nrrd, "metaimage": open_metaimage}[format_]
    with reading(entry.name), entry.open() as file:
        yield parse(entry.name, file)


def b_value_file(name: str) -> str:
    """Where dcm2niix and BIDS put the b-values of the NIfTI file `name`."""
    return re.sub(r"(\.nii(\.gz)?)?$", ".bval", name, count=1, flags=re.IGNORECASE)


def _b_values(path: Path, volume: Entry, entries: list[Entry]) -> list[float]:
    """None are known without a readable file of them."""
    beside = Path(b_value_file(str(path)))
    found = [entry for entry in entries if entry.name == b_value_file(volume.name)]
    with suppress(OSError, ValueError):
        for entry in found or ([file_entry(beside)] if beside.is_file() else []):
            with entry.open() as file:
                return [float(word) for word in file.read(_MAX_B_VALUE_BYTES).split()]
    return []


def read_picture(study: Study, path: Path, rule: SeriesRule | None = None) -> Picture:
    """The picture at `path`, resized for the study."""
    scan = read_scan(path, "image", rule, study.window_hu)
    if not isinstance(scan, Picture):
        raise _wrong_kind(scan, "a 3D volume", "2D images")
    require_modality(study, scan)
    resized = replace(scan, image=scan.image.resize((study.size_px,) * 2, Image.Resampling.BICUBIC))
    require_content(resized)
    return resized


def read_volume(path: Path, rule: SeriesRule | None = None, is_windowed: bool = False) -> Volume:
    scan = read_scan(path, "volume", rule, is_windowed=is_windowed)
    if not isinstance(scan, Volume):
        raise _wrong_kind(scan, "a single 2D image", "3D volumes (a whole DICOM series, NIfTI, NRRD or MHA)")
    return scan


def require_modality(study: Study, scan: Scan) -> None:
    if study.modality is None or scan.modality in {study.modality, *_UNSPECIFIC_MODALITIES}:
        return
    if not any({study.modality, scan.modality} <= family for family in _MODALITY_FAMILIES):
        raise ImageError(
            "wrong_modality",
            f"{scan.name} has the modality {scan.modality}, and the study takes {study.modality}.",
            "Check that the file and the study are the right ones.",
        )


def require_content(scan: Picture | Volume) -> None:
    """Refuse what cannot be classified, though it may be a good mask."""
    if isinstance(scan, Picture):
        is_constant = scan.image.getcolors(maxcolors=1) is not None
    elif min(scan.voxels.shape) == 1:
        raise _wrong_kind(scan, "a single 2D slice", "such files only as 3D volumes")
    else:
        # The middle slice nearly always settles it.
        is_constant = not np.ptp(scan.voxels[:, :, scan.voxels.shape[2] // 2]) and not np.ptp(scan.voxels)
    if is_constant:
        raise ImageError("image_constant", f"{scan.name} is blank: every pixel has the same value.", "Export it again.")


def _wrong_kind(scan: Scan, found: str, wanted: str) -> ImageError:
    return ImageError(
        "wrong_kind",
        f"{scan.name} is {found}, and the study takes {wanted}.",
        "Check that the file and the study are the right ones.",
    )
