"""`wardround model`."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError, MismatchError
from wardround.files import atomic_folder
from wardround_cli.coordinator.connection import StudyName, connected, paged, route
from wardround_cli.coordinator.round import Watch, follow
from wardround_cli.terminal import AsJson, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="See, publish, download, rebuild and purge model versions.", no_args_is_help=True)
Version = Annotated[int | None, typer.Argument(min=1, show_default="the published one")]


@app.command("list")
@connected
def list_versions(api: "Api", study: StudyName, as_json: AsJson = False) -> None:
    """List a study's versions."""
    versions = _every(api, study)
    columns = {
        "Version": lambda version: version["version"],
        "Built on": lambda version: version.get("parent"),
        "State": _state,
        "Domains": lambda version: len(version["domains"]) if "domains" in version else None,
        "Labels": lambda version: len(version["study"]["labels"]) if "study" in version else None,
        "Test accuracy": lambda version: _accuracy(version["domains"]) if "domains" in version else None,
        "Note": lambda version: version.get("purged_because") or _traces(version),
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
        "Note": lambda result: f"private, epsilon {result['epsilon']:g}" if result["epsilon"] else result["absent"],
    }
    print_rows(found["domains"], columns, False, "It holds no domain.")
    if found["traces"]:
        say(f"{_traces(found)} `wardround model rebuild {study}` makes a version without them.")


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


@app.command()
@connected
def rebuild(api: "Api", study: StudyName, watch: Watch = True) -> None:
    """Repeat the model's rounds from nothing, as if no withdrawn site had joined. Its sites must all be online."""
    round_ = api.post(route("studies", study, "rebuilds"))
    say(f"Queued round {round_['number']} of {study}, in which {', '.join(round_['domains'])} train again.")
    if watch:
        follow(api, study, round_["number"])
        say(f"To delete the earlier versions with traces: wardround model purge {study}")


@app.command()
@connected
def purge(
    api: "Api",
    study: StudyName,
    versions: Annotated[
        list[int] | None,
        typer.Argument(metavar="[VERSION]...", min=1, show_default="the unpublished ones with traces of a withdrawal"),
    ] = None,
) -> None:
    """Delete versions' files and figures for good. Those that hold a withdrawn domain go without this command."""
    traced = [] if versions else [version for version in _every(api, study) if version.get("traces")]
    for number in versions or [version["version"] for version in traced if not version["published"]]:
        api.post(route("studies", study, "models", number, "purge"))
        say(f"Version {number} of {study} is purged.")
    if any(version["published"] for version in traced):
        say(f"The published version has traces, and stays. To replace it: wardround model rebuild {study}")
    elif not versions and not traced:
        say(f"No version of {study} has traces of a withdrawn or replaced release. To purge another, name it.")


def _every(api: "Api", study: str) -> list[dict[str, Any]]:
    return list(paged(api, route("studies", study, "models"), "version"))


def _download(api: "Api", study: str, version: dict[str, Any], folder: Path) -> None:
    with atomic_folder(folder) as partial:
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
    if "purged_at" in version:
        return f"purged {version['purged_at'][:10]}"
    if version["verdict"]["accepted"]:
        return "published" if version["published"] else "accepted"
    return "published by override" if version["published"] else "rejected"


def _traces(version: dict[str, Any]) -> str | None:
    return f"It may bear traces of what {', '.join(version['traces'])} sent earlier." if version["traces"] else None


def _accuracy(results: list[dict[str, Any]]) -> str:
    import numpy as np

    from wardround.learning.accuracy import accuracy

    confusion = np.sum([result["confusion"] for result in results if result["confusion"]], axis=0)
    return f"{accuracy(confusion):.1f}% of {confusion.sum()}" if confusion.any() else "not measured"
