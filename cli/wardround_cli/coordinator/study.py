"""`wardround study`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError
from wardround_cli.coordinator.connection import StudyName, connected
from wardround_cli.coordinator.round import Watch, follow, warn_of_budgets
from wardround_cli.terminal import AsJson, Columns, note, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround.protocol.labels import Label, NewLabel
    from wardround.protocol.views import DomainView, OpenInvitation, SiteView, StudyView
    from wardround.rest.client import Client

app = typer.Typer(help="Create studies, see their labels and domains, and take sites out.", no_args_is_help=True)
_STATES = {"in_model": "in the model", "validates": "only validates"}
_OBSTACLES = {"domain_changed": "its folder has changed", "not_approved": "must be renewed"}


@app.command()
@connected
def create(
    client: "Client",
    file: Annotated[Path, typer.Argument(help="A study.toml.")],
    name: Annotated[str | None, typer.Option(help="In place of the file's, as for a clone.")] = None,
) -> None:
    """Create a study. Only its labels can change afterwards."""
    from wardround.protocol.study import read_study

    study = client.create_study(read_study(file, name))
    say(f"Created the study {study.name}, with {len(study.labels)} labels.")
    if not study.labels:
        say(f"Before sites offer data, run: wardround study add-labels {study.name} LABEL...")


@app.command("list")
@connected
def list_studies(
    client: "Client",
    archived: Annotated[bool, typer.Option("--all", help="The archived ones too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the studies."""
    columns: Columns[StudyView] = {
        "Study": lambda study: study.name + " (archived)" * study.archived,
        "Kind": lambda study: study.settings.kind,
        "Labels": lambda study: len(study.labels),
        "Published version": lambda study: study.published_version,
    }
    print_rows(client.studies(archived), columns, as_json, "No study yet. Create one with `wardround study create`.")


@app.command()
@connected
def show(client: "Client", study: StudyName, as_json: AsJson = False) -> None:
    """Show a study's settings and labels, as a study file from which a clone can be created."""
    from wardround.protocol.study_file import study_file

    found = client.study(study)
    if as_json:
        print_json(found)
        return
    say(f"# Published version: {found.published_version or 'none'}.{' The study is archived.' * found.archived}")
    for line in study_file(found.as_declared()).splitlines():
        say(line)


@app.command()
@connected
def archive(
    client: "Client", study: StudyName, undo: Annotated[bool, typer.Option("--undo", help="Bring it back.")] = False
) -> None:
    """Leave a study out of lists, and take no more domains for it. Nothing is deleted."""
    client.archive_study(study, not undo)
    if undo:
        say(f"The study {study} is back in the lists, and takes domains again.")
    else:
        say(f"Archived {study}. It still answers predictions that name it, and `study list --all` shows it.")


@app.command()
@connected
def add_labels(
    client: "Client",
    study: StudyName,
    names: Annotated[list[str], typer.Argument(metavar="LABEL...")],
    alias: Annotated[list[str] | None, typer.Option(help="Another name for the label; repeatable.")] = None,
    code: Annotated[str | None, typer.Option(help="Its code, in SNOMED CT for instance.")] = None,
) -> None:
    """Add labels, or add aliases or a code to one label."""
    if (alias or code) and len(names) > 1:
        cause = "--alias and --code belong to one label, and several are named."
        raise InputError("labels_ambiguous", cause, "Add that label by itself, in quotes if it has spaces.")
    _print_labels(client.add_labels(study, [_label(name, alias or (), code) for name in names]))
    _name_lapsed_approvals(client, study)


@app.command()
@connected
def correct_label(
    client: "Client",
    study: StudyName,
    label: Annotated[str, typer.Argument(help="Its present name.")],
    name: Annotated[str | None, typer.Option(help="Its new name. Every site must then approve again.")] = None,
    alias: Annotated[list[str] | None, typer.Option(help='In place of its aliases; repeatable. "" for none.')] = None,
    code: Annotated[str | None, typer.Option(help='In place of its code. "" for none.')] = None,
) -> None:
    """Correct a label's name, aliases or code. It stays the same class."""
    from wardround.protocol.labels import label_key

    old = next((each for each in client.labels(study) if label_key(label) in each.keys), None)
    if old is None:
        cause = f'The study {study} has no label "{label}".'
        raise InputError("label_not_found", cause, f"`wardround study show {study}` lists its labels.")
    aliases = [each for each in alias or old.aliases if each]
    new = _label(name or old.name, aliases, old.code if code is None else code or None)
    _print_labels(client.correct_label(study, old.id, new))
    _name_lapsed_approvals(client, study)


@app.command()
@connected
def domains(client: "Client", study: StudyName, as_json: AsJson = False) -> None:
    """List what sites have offered to a study."""
    offered = client.domains(study)
    presence = {site.name: _presence(site) for site in client.sites()}
    columns: Columns[DomainView] = {
        "Domain": lambda domain: domain.id,
        "Site": lambda domain: presence[domain.site],
        "State": lambda domain: _STATES.get(domain.state, domain.state),
        "Approval": _approval,
        "Classes": lambda domain: len(domain.classes) or None,
        "Training cases": lambda domain: 0 if domain.validates else sum(domain.classes.values()) or None,
        "Left out": lambda domain: domain.left_out if domain.classes else None,
        "Answers left": lambda domain: domain.answers_left,
    }
    print_rows(offered, columns, as_json, "No domain yet. A site offers one with `wardround site add`.")
    if not as_json:
        warn_of_budgets(offered)


@app.command()
@connected
def sites(client: "Client", as_json: AsJson = False) -> None:
    """List the enrolled sites, any of which can offer a domain to any study."""
    columns: Columns[SiteView] = {
        "Site": lambda site: site.name,
        "State": _presence,
        "Enrolled": lambda site: site.enrolled_at.date(),
    }
    print_rows(client.sites(), columns, as_json, "No site yet. Invite one with `wardround invite`.")


@app.command()
@connected
def invitations(
    client: "Client",
    cancel: Annotated[str | None, typer.Option(metavar="SITE", help="First end this site's invitation.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the invitations that can still be used."""
    if cancel:
        client.cancel_invitation(cancel)
    columns: Columns[OpenInvitation] = {"Site": lambda each: each.site, "Expires": lambda each: each.expires_at.date()}
    print_rows(client.invitations(), columns, as_json, "No invitation is open.")


@app.command()
@connected
def withdraw(
    client: "Client",
    study: StudyName,
    who: Annotated[str, typer.Argument(metavar="SITE[/DOMAIN]", help="A site, or one of its domains.")],
    watch: Watch = True,
) -> None:
    """Publish a version without a site's contribution, and purge all that hold it. This cannot be undone."""
    from wardround.protocol.methods import method_of

    site, slash, domain = who.strip().partition("/")
    answer = client.withdraw(study, site, domain if slash else None)
    say(f"Withdrew {', '.join(answer.domains)}. {answer.note}")
    if answer.round:
        if watch:
            follow(client, study, answer.round.number)
        if not method_of(client.study(study).settings).can_unlearn:
            note("A network cannot unlearn a site, so that round has the remaining sites train again from nothing.")
        else:
            note(f"Other sites may have trained against its prototypes. To undo that: wardround model rebuild {study}")


@app.command()
@connected
def revoke_site(client: "Client", site: Annotated[str, typer.Argument(help="As `study sites` shows it.")]) -> None:
    """Shut a site out of every study at once: its key, its token and any unused invitation end."""
    answer = client.revoke_site(site)
    say(f"Revoked the site {site}. Only a new invitation lets it back in.")
    for study in answer.studies:
        note(f"The model of {study} still holds what it taught. To remove it: wardround study withdraw {study} {site}")


@app.command()
@connected
def confirm_site(client: "Client", site: Annotated[str, typer.Argument(help="As `study sites` shows it.")]) -> None:
    """After a restore, vouch that a site which cannot connect has withdrawn nothing since the backup."""
    client.confirm_site(site)
    say(f"Rounds may build on what {site} has taught. If it connects and says otherwise, its word counts.")


def _presence(site: "SiteView") -> str:
    return "revoked" if site.revoked else "online" if site.online else "offline"


def _approval(domain: "DomainView") -> str:
    if not domain.approved:
        return "none" if domain.withdrawn_at else "awaited"
    return _OBSTACLES.get(domain.obstacle or "", "with refreshes" if domain.refreshes else "one round")


def _label(name: str, aliases: Sequence[str], code: str | None) -> "NewLabel":
    from pydantic import ValidationError

    from wardround.protocol.base import describe
    from wardround.protocol.labels import NewLabel

    try:
        return NewLabel(name=name, aliases=tuple(aliases), code=code)
    except ValidationError as error:
        cause = f"That is no label: {describe(error.errors())}."
        raise InputError("request_invalid", cause, "Correct it, and run this again.") from None


def _name_lapsed_approvals(client: "Client", study: str) -> None:
    lapsed = [domain.id for domain in client.domains(study) if domain.obstacle == "not_approved"]
    if lapsed:
        note(f"These must approve the study again, with `wardround site approve`: {', '.join(lapsed)}.")


def _print_labels(labels: Sequence["Label"]) -> None:
    columns: Columns[Label] = {
        "Id": lambda label: label.id,
        "Label": lambda label: label.name,
        "Aliases": lambda label: ", ".join(label.aliases),
        "Code": lambda label: label.code,
    }
    print_rows(labels, columns, False, "No label yet. Add some with `wardround study add-labels`.")
