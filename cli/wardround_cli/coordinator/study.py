"""`wardround study`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError
from wardround_cli.coordinator.connection import StudyName, connected, route
from wardround_cli.coordinator.round import Watch, follow
from wardround_cli.terminal import AsJson, note, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="Create studies, see their labels and domains, and take sites out.", no_args_is_help=True)
_STATES = {"in_model": "in the model"}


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
    presence = {site["name"]: _presence(site) for site in api.get(route("sites"))}
    columns = {
        "Domain": lambda domain: domain["id"],
        "Site": lambda domain: presence[domain["site"]],
        "State": lambda domain: _STATES.get(domain["state"], domain["state"]),
        "Approval": _approval,
        "Classes": lambda domain: len(domain["classes"]) or None,
        "Training cases": lambda domain: sum(domain["classes"].values()) or None,
        "Left out": lambda domain: domain["left_out"] if domain["classes"] else None,
    }
    print_rows(offered, columns, as_json, "No domain yet. A site offers one with `wardround site add`.")


@app.command()
@connected
def sites(api: "Api", as_json: AsJson = False) -> None:
    """List the enrolled sites, any of which can offer a domain to any study."""
    enrolled = api.get(route("sites"))
    columns = {
        "Site": lambda site: site["name"],
        "State": _presence,
        "Enrolled": lambda site: site["enrolled_at"][:10],
    }
    print_rows(enrolled, columns, as_json, "No site yet. Invite one with `wardround invite`.")


@app.command()
@connected
def withdraw(
    api: "Api",
    study: StudyName,
    who: Annotated[str, typer.Argument(metavar="SITE[/DOMAIN]", help="A site, or one of its domains.")],
    watch: Watch = True,
) -> None:
    """Publish a version without a site's contribution, and purge all that hold it. This cannot be undone."""
    site, slash, domain = who.strip().partition("/")
    answer = api.post(route("studies", study, "withdrawals"), {"site": site, "domain": domain if slash else None})
    say(f"Withdrew {', '.join(answer['domains'])}. {answer['note']}")
    if answer["round"]:
        if watch:
            follow(api, study, answer["round"]["number"])
        if api.get(route("studies", study))["settings"]["method"] == "drdn":
            note("A network cannot unlearn a site, so that round has the remaining sites train again from nothing.")
        else:
            note(f"Other sites may have trained against its prototypes. To undo that: wardround model rebuild {study}")


@app.command()
@connected
def revoke_site(api: "Api", site: Annotated[str, typer.Argument(help="As `study sites` shows it.")]) -> None:
    """Shut a site out of every study at once: its key, its token and any unused invitation end."""
    answer = api.request("DELETE", route("sites", site))
    say(f"Revoked the site {site}. Only a new invitation lets it back in.")
    for study in answer["studies"]:
        note(f"The model of {study} still holds what it taught. To remove it: wardround study withdraw {study} {site}")


def _presence(site: dict[str, Any]) -> str:
    return "revoked" if site["revoked"] else "online" if site["online"] else "offline"


def _approval(domain: dict[str, Any]) -> str:
    if not domain["approved"]:
        return "none" if domain["withdrawn_at"] else "awaited"
    return "with refreshes" if domain["refreshes"] else "one round"


def _print_labels(labels: list[dict[str, Any]]) -> None:
    columns = {
        "Id": lambda label: label["id"],
        "Label": lambda label: label["name"],
        "Aliases": lambda label: ", ".join(label["aliases"]),
        "Code": lambda label: label["code"],
    }
    print_rows(labels, columns, False, "No label yet. Add some with `wardround study add-labels`.")
