"""`wardround inspect`: what the reader makes of an image or a series."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import ChoiceNeeded, InputError
from wardround_cli.terminal import AsJson, print_json, say

if TYPE_CHECKING:
    from wardround.imaging.scans import Picture, Volume
    from wardround.imaging.series_rules import SeriesRule

Pick = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[INPUT.]NAME=VALUE",
        help="A series rule, such as description=t2, b_value=800, echo=2, phase=1 or segment=GTV. May be repeated.",
    ),
]


def picks_of(options: list[str] | None) -> dict[str, str]:
    if not all("=" in option for option in options or ()):
        raise typer.BadParameter("Write NAME=VALUE, such as phase=2.", param_hint="--pick")
    return dict(option.split("=", 1) for option in options or ())


def inspect(
    path: Annotated[Path, typer.Argument(help="An image, a volume, a mask, or the folder or zip of a series.")],
    save: Annotated[
        Path | None, typer.Option(help="Write it as read, before resizing: .png, or .nii.gz for a volume.")
    ] = None,
    series: Annotated[
        str | None, typer.Option(help="Among several series, take the one whose description has this text.")
    ] = None,
    pick: Pick = None,
    mask: Annotated[Path | None, typer.Option(help="Also read this mask, as drawn on the scan.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the reader makes of an image or a series, or what there is to pick in it."""
    from wardround.imaging.masks import list_segments
    from wardround.imaging.series_rules import with_picks

    rules = with_picks({}, ["path"], picks_of(pick) | ({"description": series} if series else {}))
    segments = list_segments(path)
    try:
        facts: dict[str, Any] = (
            {"kind": "mask", "segments": list(map(str, segments))} if segments else _read(path, mask, rules, save)
        )
    except ChoiceNeeded as error:
        if as_json:
            print_json({"choices": error.choices})
        raise
    if as_json:
        print_json(facts)
        return
    for name, value in facts.items():
        if name in ("notes", "segments"):
            for line in value:
                say(f"{name[:-1]:<12} {line}")
        else:
            separator = " to " if name == "values" else " x "
            say(f"{name:<12} {separator.join(map(str, value)) if isinstance(value, list) else value}")
    if save and not segments:
        say(f"{'saved':<12} {save}")


def _read(path: Path, mask: Path | None, rules: Mapping[str, "SeriesRule"], save: Path | None) -> dict[str, Any]:
    from wardround.imaging.masks import read_mask
    from wardround.imaging.reader import read_scan, read_volume, require_content
    from wardround.imaging.regions import masked_region

    facts: dict[str, Any] = {}
    scan: Picture | Volume
    if mask:
        scan = read_volume(path, rules.get("path"))
        drawn = read_mask(mask, [scan], rules.get("mask"))
        region = masked_region(scan, drawn)
        facts["mask_mm"] = (region.high_mm - region.low_mm).round(1).tolist()
        facts["notes"] = [*scan.notes, *(f"{drawn.name}: {note}" for note in drawn.notes)]
    else:
        scan = read_scan(path, rule=rules.get("path"))
        facts["notes"] = scan.notes
    require_content(scan)
    if save:
        _save(scan, save, path)
    return _facts(scan) | facts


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
