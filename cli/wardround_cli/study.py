"""`wardround study`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError
from wardround_cli.connection import StudyName, connected, route
from wardround_cli.terminal import AsJson, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="Create studies, and see their labels and domains.", no_args_is_help=True)


@app.command()
@connected
def create(
    api: "Api",
    file: Annotated[Path, typer.Argument(help="A study.toml.")],
) -> None:
    """Create a study. Only its labels can change afterwards."""
    from wardround.protocol.study import read_study

    settings = read_study(file).model_dump(mode="json")
    study = api.post(route("studies"), settings)
    say(f"Created the study {study['name']}, with {len(study['labels'])} labels.")
    if not study["labels"]:
        say(f"Before sites offer data, run: wardround study add-labels {study['name']} LABEL...")


@app.command("list")
@connected
def list_studies(api: "Api", as_json: AsJson = False) -> None:
    """List the studies."""
    studies = api.get(route("studies"))
    columns = {
        "Study": lambda study: study["name"],
        "Kind": lambda study: study["settings"]["kind"],
        "Labels": lambda study: len(study["labels"]),
        "Published version": lambda study: study["published_version"],
    }
    print_rows(studies, columns, as_json, "No study yet. Create one with `wardround study create`.")


@app.command()
@connected
def show(api: "Api", study: StudyName, as_json: AsJson = False) -> None:
    """Show a study's settings and labels."""
    found = api.get(route("studies", study))
    if as_json:
        print_json(found)
        return
    for name, value in (found["settings"] | {"published_version": found["published_version"]}).items():
        if name != "labels" and value is not None:
            say(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    say("")
    _print_labels(found["labels"])


@app.command()
@connected
def add_labels(
    api: "Api",
    study: StudyName,
    names: Annotated[list[str], typer.Argument(metavar="LABEL...")],
    alias: Annotated[list[str] | None, typer.Option(help="Another name for the label; repeatable.")] = None,
    code: Annotated[str | None, typer.Option(help="Its code, in SNOMED CT for instance.")] = None,
) -> None:
    """Add labels, or add aliases or a code to one label."""
    if (alias or code) and len(names) > 1:
        cause = "--alias and --code belong to one label, and several are named."
        raise InputError("labels_ambiguous", cause, "Add that label by itself, in quotes if it has spaces.")
    labels = [{"name": name, "aliases": alias or [], "code": code} for name in names]
    _print_labels(api.post(route("studies", study, "labels"), {"labels": labels}))


@app.command()
@connected
def domains(api: "Api", study: StudyName, as_json: AsJson = False) -> None:
    """List what sites have offered to a study."""
    offered = api.get(route("studies", study, "domains"))
    online = {site["name"] for site in api.get(route("sites")) if site["online"]}
    columns = {
        "Domain": lambda domain: domain["id"],
        "Site": lambda domain: "online" if domain["site"] in online else "offline",
        "State": lambda domain: domain["state"],
        "Classes": lambda domain: len(domain["classes"]),
        "Training cases": lambda domain: sum(domain["classes"].values()),
        "Left out": lambda domain: domain["left_out"],
    }
    print_rows(offered, columns, as_json, "No domain yet. A site offers one with `wardround site add`.")


@app.command()
@connected
def sites(api: "Api", as_json: AsJson = False) -> None:
    """List the enrolled sites, any of which can offer a domain to any study."""
    enrolled = api.get(route("sites"))
    columns = {
        "Site": lambda site: site["name"],
        "State": lambda site: "revoked" if site["revoked"] else "online" if site["online"] else "offline",
        "Enrolled": lambda site: site["enrolled_at"][:10],
    }
    print_rows(enrolled, columns, as_json, "No site yet. Invite one with `wardround invite`.")


def _print_labels(labels: list[dict[str, Any]]) -> None:
    columns = {
        "Id": lambda label: label["id"],
        "Label": lambda label: label["name"],
        "Aliases": lambda label: ", ".join(label["aliases"]),
        "Code": lambda label: label["code"],
    }
    print_rows(labels, columns, False, "No label yet. Add some with `wardround study add-labels`.")
