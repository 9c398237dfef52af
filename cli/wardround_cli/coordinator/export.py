"""`wardround model export`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from wardround.errors import InputError
from wardround.rest.access import connect
from wardround_cli.coordinator.connection import CaFile, Token, Url
from wardround_cli.coordinator.evidence import Version
from wardround_cli.terminal import note, say


def export(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY]", help="The study's name.")] = None,
    version: Version = None,
    model: Annotated[Path | None, typer.Option(help="A model's folder, in place of a study.")] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="As ONNX, which is the only format so far.")] = True,
    to: Annotated[Path | None, typer.Option(show_default="STUDY-vVERSION-onnx", help="A new folder.")] = None,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Save a version as one ONNX file that runs without wardround, with its labels and preprocessing beside it."""
    if model and not study:
        _export(model.expanduser(), to)
    elif study and not model and not Path(study, "manifest.json").exists():
        with connect(url, token, ca_file) as client, TemporaryDirectory() as scratch:
            client.download(study, Path(scratch, "model"), version)
            _export(Path(scratch, "model"), to)
    else:
        remedy = "Run `wardround model export STUDY --onnx`, or `wardround model export --model FOLDER --onnx`."
        raise InputError("options_conflict", "Name either a study, or a model's folder after --model.", remedy)


def _export(model: Path, to: Path | None) -> None:
    from wardround.model.version import read_manifest

    manifest = read_manifest(model)
    name = manifest.study.settings.name
    folder = to or Path(f"{name}-v{manifest.version}-onnx")

    from wardround.model.export import DESCRIPTION_FILE, ONNX_FILE, export_onnx

    export_onnx(model, folder)
    say(f"Saved version {manifest.version} of {name} in {folder}: {ONNX_FILE}, which {DESCRIPTION_FILE} describes.")
    for warning in manifest.own.warnings if manifest.own else ():
        note(warning)
