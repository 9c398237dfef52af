"""`wardround model`."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError, MismatchError
from wardround.files import whole_folder
from wardround_cli.connection import StudyName, connected, route
from wardround_cli.terminal import AsJson, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="See, publish and download model versions.", no_args_is_help=True)
Version = Annotated[int | None, typer.Argument(min=1, show_default="the published one")]


@app.command("list")
@connected
def list_versions(api: "Api", study: StudyName, as_json: AsJson = False) -> None:
    """List a study's versions."""
    versions = api.get(route("studies", study, "models"))
    columns = {
        "Version": lambda version: version["version"],
        "Built on": lambda version: version["parent"],
        "State": _state,
        "Domains": lambda version: len(version["domains"]),
        "Labels": lambda version: len(version["study"]["labels"]),
        "Test accuracy": lambda version: _accuracy(version["domains"]),
    }
    print_rows(versions, columns, as_json, "No version yet. Each round that ends well makes one.")


@app.command()
@connected
def show(
    api: "Api",
    study: StudyName,
    version: Version = None,
    as_json: AsJson = False,
) -> None:
    """Show a version, and how it does at each site."""
    found = _fetch(api, study, version)
    if as_json:
        print_json(found)
        return
    say(f"Version {found['version']} of {study}: {_state(found)}. {found['verdict']['reason']}")
    say(f"Labels: {', '.join(label['name'] for label in found['study']['labels'])}")
    columns = {
        "Domain": lambda result: f"{result['domain']['site']}/{result['domain']['name']}",
        "Cases": lambda result: result["cases"],
        "Left out": lambda result: result["left_out"],
        "Test accuracy": lambda result: _accuracy([result]),
    }
    print_rows(found["domains"], columns, False, "It holds no domain.")


@app.command()
@connected
def publish(
    api: "Api",
    study: StudyName,
    version: Annotated[int, typer.Argument(min=1)],
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Publish a rejected version. The reason is audited.")
    ] = None,
) -> None:
    """Use this version for predictions and later rounds. An older one makes this a rollback."""
    api.post(route("studies", study, "models", version, "publish"), {"override_reason": override})
    say(f"Version {version} of {study} is published.")


@app.command()
@connected
def download(
    api: "Api",
    study: StudyName,
    version: Version = None,
    to: Annotated[Path | None, typer.Option(show_default="STUDY-vVERSION", help="A new folder.")] = None,
) -> None:
    """Download a version, for `predict --model` and `serve --model`."""
    found = _fetch(api, study, version)
    folder = to or Path(f"{study}-v{int(found['version'])}")
    try:
        _download(api, study, found, folder.absolute())
    except OSError as error:
        cause = f"Cannot write the folder {folder}: {error.strerror}."
        raise InputError("folder_unusable", cause, "Name a new or empty folder with --to.") from None
    say(f"Saved version {found['version']} of {study} in {folder}")


def _download(api: "Api", study: str, version: dict[str, Any], folder: Path) -> None:
    with whole_folder(folder) as partial:
        for name in ("manifest.json", "model.safetensors"):
            api.download(route("studies", study, "models", version["version"], "files", name), partial / name)
        if hashlib.sha256((partial / "model.safetensors").read_bytes()).hexdigest() != version["weights_sha256"]:
            raise MismatchError(
                "model_damaged",
                "The downloaded weights do not match the hash in their manifest.",
                "Try again. If it happens again, ask the coordinator to restore the version from a backup.",
            )


def _fetch(api: "Api", study: str, version: int | None) -> dict[str, Any]:
    if not (version := version or api.get(route("studies", study))["published_version"]):
        cause = f"The study {study} has no published version."
        raise InputError("no_published_model", cause, f"Name one from `wardround model list {study}`.")
    return api.get(route("studies", study, "models", version))


def _state(version: dict[str, Any]) -> str:
    if version["verdict"]["accepted"]:
        return "published" if version["published"] else "accepted"
    return "published by override" if version["published"] else "rejected"


def _accuracy(results: list[dict[str, Any]]) -> str:
    rows = [(label, row) for result in results for label, row in enumerate(result["confusion"] or ())]
    right, cases = sum(row[label] for label, row in rows), sum(sum(row) for _, row in rows)
    return f"{right / cases:.1%} of {cases}" if cases else "not measured"
