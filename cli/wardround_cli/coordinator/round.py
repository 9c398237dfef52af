"""`wardround round`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError, RoundError
from wardround_cli.coordinator.connection import StudyName, connected
from wardround_cli.terminal import AsJson, Columns, note, print_json, print_rows, print_table, say

if TYPE_CHECKING:
    from wardround.protocol.views import Change, DomainView, RoundView
    from wardround.rest.client import Client

app = typer.Typer(help="Start, follow and cancel rounds.", no_args_is_help=True)
Number = Annotated[int, typer.Argument(min=1, help="The round's number.")]
Watch = Annotated[bool, typer.Option(help="Follow the round until it ends.")]
Purge = Annotated[
    bool | None,
    typer.Option(
        show_default="ask in a terminal, and otherwise keep them locked",
        help="Afterwards, purge the versions that hold an earlier release of a domain that was sent again.",
    ),
]


@app.command()
@connected
def start(
    client: "Client",
    study: StudyName,
    domains: Annotated[list[str], typer.Argument(metavar="SITE/DOMAIN...", help="The domains that arrive.")],
    watch: Watch = True,
    key: Annotated[str | None, typer.Option(help="The same key again starts no second round.")] = None,
    purge: Purge = None,
) -> None:
    """Queue a round. Exits with 1 if it ends without publishing a version."""
    if purge and not watch:
        cause = "--purge acts when the round has ended, so it cannot go with --no-watch."
        raise InputError("options_conflict", cause, f"Run `wardround model purge {study}` afterwards.")
    number = client.start_round(study, domains, key).number
    say(f"Queued round {number} of {study}.")
    warn_of_budgets(each for each in client.domains(study) if each.id in domains or each.state == "in_model")
    if watch:
        follow(client, study, number)
        offer_purge(client, study, purge)


@app.command()
@connected
def watch(client: "Client", study: StudyName, number: Number, purge: Purge = None) -> None:
    """Follow a round until it ends. Exits with 1 if it publishes no version."""
    follow(client, study, number)
    offer_purge(client, study, purge)


def follow(client: "Client", study: str, number: int) -> None:
    try:
        round_ = watch_round(client, study, number)
    except KeyboardInterrupt:
        note(f"The round goes on. To follow it again: wardround round watch {study} {number} (or `round cancel`)")
        raise
    say(_headline(round_))
    _print_changes(round_)
    if round_.error:
        if round_.note:
            note(round_.note)
        raise RoundError(round_.error.code, round_.error.cause, round_.error.remedy)
    if round_.version is not None:
        say(f"Version {round_.version} is published. For its results: wardround model show {study}")
    if round_.note:
        say(round_.note)


def warn_of_budgets(domains: Iterable["DomainView"]) -> None:
    from wardround.protocol.domains import ANSWERS_A_ROUND

    for domain in domains:
        if domain.is_running_out:
            note(
                f"{domain.id} has {domain.answers_left} answer(s) left in its budget, and a round takes up to "
                f"{ANSWERS_A_ROUND}. After that it can neither judge nor score a version. Its site can allow more with "
                "`wardround site approve --budget N`."
            )


def offer_purge(client: "Client", study: str, purge: bool | None) -> None:
    """Names the versions that hold an earlier release of a domain, and purges them if the user agrees."""
    from wardround.protocol.views import VersionView

    superseded = [each for each in client.versions(study) if isinstance(each, VersionView) and each.superseded]
    if not superseded:
        return
    numbers = [str(each.version) for each in superseded]
    versions = f"version{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
    domains = sorted({domain for each in superseded for domain in each.superseded})
    say(
        f"An earlier release of {', '.join(domains)} is still in {versions}. Beside the later one, it shows the "
        "patients by whom the two differ. A purge keeps the scores, and ends any rollback to that release."
    )
    if purge is None and sys.stdin.isatty() and sys.stdout.isatty():
        purge = typer.confirm(f"Purge {versions} for good?")
    if not purge:
        say(f"Kept, and locked against download. To purge: wardround model purge {study} {' '.join(numbers)}")
        return
    for each in superseded:
        client.purge(study, each.version)
        say(f"Version {each.version} of {study} is purged.")


def watch_round(client: "Client", study: str, number: int) -> "RoundView":
    """Shows the round's progress, and returns it once it has ended, in whichever state."""
    from wardround_cli.bars import Bars

    said = None
    with Bars(f"Round {number}") as bars:
        for round_ in client.follow_round(study, number):
            if round_.has_ended:
                break
            bars.retitle(f"Round {number}" + (f" ({_state(round_)})" if _state(round_) != "running" else ""))
            if round_.note and round_.note != said:
                said = round_.note
                note(said)
            bars.keep_only([item.domain for item in round_.progress])
            for item in round_.progress:
                bars.advance_domain(item.domain, item.activity, item.done, item.total)
    return round_


@app.command("list")
@connected
def list_rounds(client: "Client", study: StudyName, as_json: AsJson = False) -> None:
    """List a study's rounds."""
    columns: Columns[RoundView] = {
        "Round": lambda round_: round_.number,
        "Kind": lambda round_: round_.kind,
        "Domains": lambda round_: ", ".join(round_.domains),
        "State": _state,
        "Version": lambda round_: round_.version,
        "Why": lambda round_: round_.error.cause if round_.error else round_.note,
    }
    print_rows(client.rounds(study), columns, as_json, "No round yet. Start one with `wardround round start`.")


@app.command()
@connected
def show(
    client: "Client",
    study: StudyName,
    number: Number,
    as_json: AsJson = False,
) -> None:
    """Show where a round stands, or how it ended."""
    round_ = client.round(study, number)
    if as_json:
        print_json(round_)
        return
    say(_headline(round_))
    for item in round_.progress:
        say(str(item))
    if round_.note:
        say(round_.note)
    elif _state(round_) == "running" and not round_.progress:
        say("The coordinator is computing.")
    if round_.version is not None:
        say(f"It made version {round_.version}.")
    _print_changes(round_)
    if round_.error:
        say(round_.error.cause)
        say(round_.error.remedy)


@app.command()
@connected
def cancel(client: "Client", study: StudyName, number: Number) -> None:
    """Cancel a queued or running round. The published version stays as it is."""
    round_ = client.cancel_round(study, number)
    say(f"Round {number} of {study} is {_state(round_)}.")


def _headline(round_: "RoundView") -> str:
    what = f"{round_.kind} of {', '.join(round_.domains)}"
    return f"Round {round_.number} of {round_.study} ({what}): {_state(round_)}."


def _state(round_: "RoundView") -> str:
    return "stopping" if round_.cancelled_by and not round_.has_ended else round_.state


def _print_changes(round_: "RoundView") -> None:
    changes = [*round_.changes, *filter(None, [round_.overall_change])]
    if changes:
        print_table(["Test accuracy", "Before", "After", "Change"], map(_row, changes))


def _row(change: "Change") -> list[object]:
    noise = f", with noise of {change.noise_points:.1f}" if change.noise_points else ""
    difference = change.note if change.points is None else f"{change.points:+.1f} points{noise}"
    return [change.domain, change.before or "-", change.after or "-", difference]
