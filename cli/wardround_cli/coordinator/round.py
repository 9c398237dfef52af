"""`wardround round`."""

from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import RoundError
from wardround_cli.coordinator.connection import StudyName, connected
from wardround_cli.terminal import AsJson, Columns, note, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround.protocol.views import RoundView
    from wardround.rest.client import Client

app = typer.Typer(help="Start, follow and cancel rounds.", no_args_is_help=True)
Number = Annotated[int, typer.Argument(min=1, help="The round's number.")]
Watch = Annotated[bool, typer.Option(help="Follow the round until it ends.")]


@app.command()
@connected
def start(
    client: "Client",
    study: StudyName,
    domains: Annotated[list[str], typer.Argument(metavar="SITE/DOMAIN...", help="The domains that arrive.")],
    watch: Watch = True,
    key: Annotated[str | None, typer.Option(help="The same key again starts no second round.")] = None,
) -> None:
    """Queue a round. Exits with 1 if it ends without publishing a version."""
    number = client.start_round(study, domains, key).number
    say(f"Queued round {number} of {study}.")
    if watch:
        follow(client, study, number)


@app.command()
@connected
def watch(client: "Client", study: StudyName, number: Number) -> None:
    """Follow a round until it ends. Exits with 1 if it publishes no version."""
    follow(client, study, number)


def follow(client: "Client", study: str, number: int) -> None:
    try:
        round_ = watch_round(client, study, number)
    except KeyboardInterrupt:
        note(f"The round goes on. To follow it again: wardround round watch {study} {number} (or `round cancel`)")
        raise
    say(_headline(round_))
    if round_.error:
        raise RoundError(round_.error.code, round_.error.cause, round_.error.remedy)
    say(round_.note or f"Version {round_.version} is published. For its results: wardround model show {study}")


def watch_round(client: "Client", study: str, number: int) -> "RoundView":
    """Shows the round's progress, and returns it once it has ended, in whichever state."""
    from wardround_cli.bars import Bars

    said = None
    with Bars(f"Round {number}") as bars:
        for round_ in client.follow_round(study, number):
            if round_.has_ended:
                break
            bars.retitle(f"Round {number}" + (" (queued)" if round_.state == "queued" else ""))
            if round_.note and round_.note != said:
                said = round_.note
                note(said)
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
        "State": lambda round_: round_.state,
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
        say(f"{item.domain}: {item.activity}, {item.done} of {item.total}")
    if round_.note:
        say(round_.note)
    if round_.version is not None:
        say(f"It made version {round_.version}.")
    if round_.error:
        say(round_.error.cause)
        say(round_.error.remedy)


@app.command()
@connected
def cancel(client: "Client", study: StudyName, number: Number) -> None:
    """Cancel a queued or running round. The published version stays as it is."""
    round_ = client.cancel_round(study, number)
    say(f"Round {number} of {study} is {'stopping' if round_.state == 'running' else round_.state}.")


def _headline(round_: "RoundView") -> str:
    what = f"{round_.kind} of {', '.join(round_.domains)}"
    return f"Round {round_.number} of {round_.study} ({what}): {round_.state}."
