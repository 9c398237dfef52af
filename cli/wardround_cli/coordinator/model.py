"""`wardround model`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround_cli.coordinator import evidence
from wardround_cli.coordinator.connection import StudyName, connected
from wardround_cli.coordinator.evidence import Version
from wardround_cli.coordinator.export import export
from wardround_cli.coordinator.round import Purge, Watch, follow, offer_purge
from wardround_cli.terminal import AsJson, Columns, print_json, print_rows, print_table, say

if TYPE_CHECKING:
    from wardround.protocol.results import DomainResult
    from wardround.protocol.views import Score, Tombstone, VersionView
    from wardround.rest.client import Client

app = typer.Typer(help="See, evaluate, publish, download, export, rebuild and purge versions.", no_args_is_help=True)


@app.command("list")
@connected
def list_versions(client: "Client", study: StudyName, as_json: AsJson = False) -> None:
    """List a study's versions."""
    versions = client.versions(study)
    if as_json:
        print_json(versions)
    elif versions:
        print_table(["Version", "Built on", "State", "Domains", "Labels", "Test accuracy", "Note"], map(_row, versions))
    else:
        say("No version yet. Each round that ends well makes one.")


@app.command()
@connected
def show(
    client: "Client",
    study: StudyName,
    version: Version = None,
    as_json: AsJson = False,
) -> None:
    """Show a version, and how it does at each site."""
    from wardround.protocol.views import Score

    found = client.version(study, version)
    evaluation = client.evaluation(study, found.version)
    if as_json:
        print_json(found.model_dump(mode="json") | {"evaluation": evaluation})
        return
    say(f"Version {found.version} of {study}: {_state(found)}. {found.verdict.reason}")
    say(f"Labels: {', '.join(label.name for label in found.study.labels)}")
    if found.not_learnt:
        say(f"Not learnt, and never answered: {', '.join(found.not_learnt)}")
    columns: Columns[DomainResult] = {
        "Domain": lambda result: result.domain.id,
        "Cases": lambda result: result.cases,
        "Left out": lambda result: result.left_out,
        "Policy": lambda result: result.protection,
        "Test accuracy": lambda result: Score.of(result) or result.why_unscored,
        "Unfamiliar": _unfamiliar,
    }
    print_rows(found.domains, columns, False, "It holds no domain.")
    if found.accuracy:
        say(f"To cite: an accuracy of {evidence.in_words(found.accuracy)} on {found.accuracy.cases:,} test cases.")
    evidence.print_thresholds(found)
    evidence.print_evaluation(evaluation)
    if found.traces:
        say(f"{_traces(found)} `wardround model rebuild {study}` makes a version without them.")


for command in evidence.flag, evidence.label_sets, evidence.evaluate, evidence.report:
    app.command()(command)


@app.command()
@connected
def publish(
    client: "Client",
    study: StudyName,
    version: Annotated[int, typer.Argument(min=1)],
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Publish a rejected version. The reason is audited.")
    ] = None,
    purge: Purge = None,
) -> None:
    """Use this version for predictions and later rounds. An older one makes this a rollback."""
    client.publish(study, version, override)
    say(f"Version {version} of {study} is published.")
    offer_purge(client, study, purge)


@app.command()
@connected
def download(
    client: "Client",
    study: StudyName,
    version: Version = None,
    to: Annotated[Path | None, typer.Option(show_default="STUDY-vVERSION", help="A new folder.")] = None,
    with_backbone: Annotated[
        bool, typer.Option("--with-backbone", help="Include the backbone, for a machine with no internet.")
    ] = False,
) -> None:
    """Download a version, for `predict --model` and `serve --model`."""
    found = client.version(study, version)
    folder = to or Path(f"{study}-v{found.version}")
    client.download(study, folder, found.version, with_backbone=with_backbone)
    say(f"Saved version {found.version} of {study} in {folder}")


app.command()(export)


@app.command()
@connected
def rebuild(client: "Client", study: StudyName, watch: Watch = True) -> None:
    """Repeat the model's rounds from nothing, as if no withdrawn site had joined. Its sites must all be online."""
    round_ = client.start_rebuild(study)
    say(f"Queued round {round_.number} of {study}, in which {', '.join(round_.domains)} train again.")
    if watch:
        follow(client, study, round_.number)
        say(f"To delete the earlier versions with traces: wardround model purge {study}")


@app.command()
@connected
def purge(
    client: "Client",
    study: StudyName,
    versions: Annotated[
        list[int] | None,
        typer.Argument(
            metavar="[VERSION]...", min=1, show_default="the unpublished ones with traces, or with an earlier release"
        ),
    ] = None,
) -> None:
    """Delete versions for good, but for their scores. Those that hold a withdrawn domain go without this command."""
    from wardround.protocol.views import VersionView

    listed = [] if versions else [each for each in client.versions(study) if isinstance(each, VersionView)]
    traced = [version for version in listed if version.traces or version.superseded]
    for number in versions or [version.version for version in traced if not version.published]:
        client.purge(study, number)
        say(f"Version {number} of {study} is purged.")
    if any(version.published for version in traced):
        say(f"The published version has traces, and stays. To replace it: wardround model rebuild {study}")
    elif not versions and not traced:
        say(f"No version of {study} has traces of a withdrawn or replaced release. To purge another, name it.")


def _row(version: "VersionView | Tombstone") -> list[object]:
    from wardround.protocol.views import Tombstone

    if isinstance(version, Tombstone):
        state = f"purged {version.purged_at.date()}"
        return [version.version, None, state, None, None, _pooled(version.scores.values()), version.purged_because]
    sizes = len(version.domains), len(version.study.labels)
    return [version.version, version.parent, _state(version), *sizes, _accuracy(version.domains), _note(version)]


def _state(version: "VersionView") -> str:
    if version.verdict.accepted:
        return "published" if version.published else "accepted"
    return "published by override" if version.published else "rejected"


def _note(version: "VersionView") -> str | None:
    if version.superseded:
        return f"It holds an earlier release of {', '.join(version.superseded)}, and is locked until it is purged."
    return _traces(version)


def _traces(version: "VersionView") -> str | None:
    return f"It may bear traces of what {', '.join(version.traces)} sent earlier." if version.traces else None


def _unfamiliar(result: "DomainResult") -> str | None:
    """The test cases that got no label, and so count as wrong."""
    if result.unfamiliar is None:
        return None
    return f"{'about ' if result.blurred else ''}{sum(result.unfamiliar)}"


def _accuracy(results: Sequence["DomainResult"]) -> str:
    from wardround.protocol.views import Score

    return _pooled(filter(None, map(Score.of, results)))


def _pooled(scores: Iterable["Score"]) -> str:
    from wardround.protocol.views import Score

    return str(Score.pooled(scores) or "not measured")
