"""`wardround round`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import RoundError
from wardround_cli.coordinator.connection import StudyName, connected, paged, route
from wardround_cli.terminal import AsJson, note, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="Start, follow and cancel rounds.", no_args_is_help=True)
Number = Annotated[int, typer.Argument(min=1, help="The round's number.")]
Watch = Annotated[bool, typer.Option(help="Follow the round until it ends.")]


@app.command()
@connected
def start(
    api: "Api",
    study: StudyName,
    domains: Annotated[list[str], typer.Argument(metavar="SITE/DOMAIN...", help="The domains that arrive.")],
    watch: Watch = True,
    key: Annotated[str | None, typer.Option(help="The same key again starts no second round.")] = None,
) -> None:
    """Queue a round. Exits with 1 if it ends without publishing a version."""
    headers = {"Idempotency-Key": key.strip().encode("unicode_escape").decode()} if key else None
    number = api.post(route("studies", study, "rounds"), {"domains": domains}, headers)["number"]
    say(f"Queued round {number} of {study}.")
    if watch:
        follow(api, study, number)


@app.command()
@connected
def watch(api: "Api", study: StudyName, number: Number) -> None:
    """Follow a round until it ends. Exits with 1 if it publishes no version."""
    follow(api, study, number)


def follow(api: "Api", study: str, number: int) -> None:
    from wardround_cli.coordinator.watch import watch_round

    try:
        round_ = watch_round(api, study, number)
    except KeyboardInterrupt:
        note(f"The round goes on. To follow it again: wardround round watch {study} {number} (or `round cancel`)")
        raise
    say(_headline(round_))
    if round_["error"]:
        raise RoundError(**round_["error"])
    say(round_["note"] or f"Version {round_['version']} is published. For its results: wardround model show {study}")


@app.command("list")
@connected
def list_rounds(api: "Api", study: StudyName, as_json: AsJson = False) -> None:
    """List a study's rounds."""
    rounds = list(paged(api, route("studies", study, "rounds"), "number"))
    columns = {
        "Round": lambda round_: round_["number"],
        "Kind": lambda round_: round_["kind"],
        "Domains": lambda round_: ", ".join(round_["domains"]),
        "State": lambda round_: round_["state"],
        "Version": lambda round_: round_["version"],
        "Why": lambda round_: round_["error"]["cause"] if round_["error"] else round_["note"],
    }
    print_rows(rounds, columns, as_json, "No round yet. Start one with `wardround round start`.")


@app.command()
@connected
def show(
    api: "Api",
    study: StudyName,
    number: Number,
    as_json: AsJson = False,
) -> None:
    """Show where a round stands, or how it ended."""
    round_ = api.get(route("studies", study, "rounds", number))
    if as_json:
        print_json(round_)
        return
    say(_headline(round_))
    for item in round_["progress"]:
        say(f"{item['domain']}: {item['activity']}, {item['done']} of {item['total']}")
    if round_["note"]:
        say(round_["note"])
    if round_["version"] is not None:
        say(f"It made version {round_['version']}.")
    if round_["error"]:
        say(round_["error"]["cause"])
        say(round_["error"]["remedy"])


@app.command()
@connected
def cancel(api: "Api", study: StudyName, number: Number) -> None:
    """Cancel a queued or running round. The published version stays as it is."""
    round_ = api.post(route("studies", study, "rounds", number, "cancel"))
    say(f"Round {number} of {study} is {'stopping' if round_['state'] == 'running' else round_['state']}.")


def _headline(round_: dict[str, Any]) -> str:
    what = f"{round_['kind']} of {', '.join(round_['domains'])}"
    return f"Round {round_['number']} of {round_['study']} ({what}): {round_['state']}."
