"""From a file, folder or zip to a picture or a volume, and whether it suits a study."""

from dataclasses import replace
from pathlib import Path

from PIL import Image

from wardround.errors import ImageError
from wardround.imaging.entries import open_entries, source_name
from wardround.imaging.formats import find_images
from wardround.imaging.photographs import read_photograph
from wardround.imaging.scans import Kind, Picture, Scan, Volume
from wardround.imaging.series_rules import SeriesRule
from wardround.protocol.study import Study

# "Other" and "secondary capture" say nothing of what was imaged, so they contradict no study.
_UNSPECIFIC_MODALITIES = {None, "OT", "SC"}
_MODALITY_FAMILIES = ({"photo", "XC", "DMS", "ES", "GM", "OP", "SM", "CFM"}, {"CR", "DX", "RG"})


def read_scan(
    path: Path,
    kind: Kind | None = None,
    rule: SeriesRule | None = None,
    window_hu: tuple[float, float] | None = None,
) -> Picture | Volume:
    """Read a source as it is. `kind` and `rule` choose among DICOM series; `window_hu` is for a 2D DICOM."""
    name = source_name(path)
    with open_entries(path) as entries:
        format_, images = find_images(name, entries)
        scan: Picture | Volume
        # The libraries behind these two take a while to import, and a photograph needs neither.
        if format_ == "dicom":
            from wardround.imaging.dicom.reader import read_dicom

            scan = read_dicom(name, images, kind, rule, window_hu)
        elif format_ == "nifti":
            from wardround.imaging.nifti import read_nifti

            scan = read_nifti(images[0])
        else:
            scan = read_photograph(images[0])
    if strays := len(entries) - len(images):
        return replace(scan, notes=(*scan.notes, f"Left out {strays} stray file(s)."))
    return scan


def read_picture(study: Study, path: Path, rule: SeriesRule | None = None) -> Picture:
    """The picture at `path`, resized for the study."""
    scan = read_scan(path, "image", rule, study.window_hu)
    if not isinstance(scan, Picture):
        raise _wrong_kind(scan, "a 3D volume", "2D images")
    require_modality(study, scan)
    resized = replace(scan, image=scan.image.resize((study.size_px,) * 2, Image.Resampling.BICUBIC))
    require_content(resized)
    return resized


def read_volume(path: Path, rule: SeriesRule | None = None) -> Volume:
    scan = read_scan(path, "volume", rule)
    if not isinstance(scan, Volume):
        raise _wrong_kind(scan, "a single 2D image", "3D volumes (a whole DICOM series, or NIfTI)")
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
        raise _wrong_kind(scan, "a single 2D slice", "NIfTI only as 3D volumes")
    else:
        is_constant = scan.voxels.min() == scan.voxels.max()
    if is_constant:
        raise ImageError("image_constant", f"{scan.name} is blank: every pixel has the same value.", "Export it again.")


def _wrong_kind(scan: Scan, found: str, wanted: str) -> ImageError:
    return ImageError(
        "wrong_kind",
        f"{scan.name} is {found}, and the study takes {wanted}.",
        "Check that the file and the study are the right ones.",
    )
