"""`wardround inspect`: what the reader makes of an image or a series."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError
from wardround_cli.terminal import AsJson, print_json, say

if TYPE_CHECKING:
    from wardround.imaging.scans import Picture, Volume
    from wardround.imaging.series_rules import SeriesRule


def inspect(
    path: Annotated[Path, typer.Argument(help="An image, a NIfTI file, or the folder or zip of a series.")],
    save: Annotated[
        Path | None, typer.Option(help="Write it as read, before resizing: .png, or .nii.gz for a volume.")
    ] = None,
    series: Annotated[
        str | None, typer.Option(help="Among several series, take the one whose description has this text.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the reader makes of an image or a series."""
    from wardround.imaging.reader import read_scan, require_content

    scan = read_scan(path, rule=_rule(series) if series else None)
    require_content(scan)
    if save:
        _save(scan, save, path)
    facts = _facts(scan)
    if as_json:
        print_json(facts | {"notes": scan.notes})
        return
    for name, value in [*facts.items(), *(("note", note) for note in scan.notes)]:
        separator = " to " if name == "values" else " x "
        say(f"{name:<12} {separator.join(map(str, value)) if isinstance(value, list) else value}")
    if save:
        say(f"{'saved':<12} {save}")


def _rule(description: str) -> "SeriesRule":
    from pydantic import ValidationError

    from wardround.imaging.series_rules import SeriesRule
    from wardround.protocol.base import describe

    try:
        return SeriesRule(description=description)
    except ValidationError as error:
        raise typer.BadParameter(describe(error.errors()), param_hint="--series") from None


def _facts(scan: "Picture | Volume") -> dict[str, object]:
    from nibabel.orientations import aff2axcodes

    from wardround.imaging.scans import Picture

    origin = {"format": scan.format} | ({"modality": scan.modality} if scan.modality else {})
    if isinstance(scan, Picture):
        colour = "grey" if scan.image.mode == "L" else "RGB"
        return {"kind": "image", **origin, "shape": list(scan.image.size), "colour": colour}
    return {
        "kind": "volume",
        **origin,
        "shape": list(scan.voxels.shape),
        "spacing_mm": scan.spacing_mm.round(4).tolist(),
        "orientation": "".join(aff2axcodes(scan.affine)),
        "values": [float(f"{value:g}") for value in (scan.voxels.min(), scan.voxels.max())],
    }


def _save(scan: "Picture | Volume", target: Path, source: Path) -> None:
    from nibabel.nifti1 import Nifti1Image

    from wardround.files import write_atomically
    from wardround.imaging.nifti import nifti_bytes
    from wardround.imaging.scans import Picture
    from wardround.imaging.upload import png_bytes

    what, suffix = ("a 2D image", ".png") if isinstance(scan, Picture) else ("a volume", ".nii.gz")
    if not target.name.lower().endswith(suffix):
        raise InputError("save_failed", f"{scan.name} is {what}.", f"Give --save a name ending in {suffix}.")
    if target.resolve() == source.resolve():
        raise InputError("save_failed", f"Saving would overwrite {source}.", "Give --save another name.")
    try:
        write_atomically(target, png_bytes(scan) if isinstance(scan, Picture) else nifti_bytes(scan, Nifti1Image))
    except OSError as error:
        raise InputError("save_failed", f"Cannot write {target}: {error.strerror}.", "Check the path.") from None
