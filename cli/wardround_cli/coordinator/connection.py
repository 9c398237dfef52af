"""The options through which a command reaches its coordinator."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from wardround.rest.access import connect

_PANEL = "Coordinator (none is needed on its own machine)"
Url = Annotated[
    str | None,
    typer.Option("--url", envvar="WARDROUND_URL", help="https://host:port", rich_help_panel=_PANEL),
]
Token = Annotated[
    str | None, typer.Option("--token", envvar="WARDROUND_TOKEN", help="Your token.", rich_help_panel=_PANEL)
]
CaFile = Annotated[
    Path | None,
    typer.Option("--ca-file", envvar="WARDROUND_CA_FILE", help="Its ca.pem.", rich_help_panel=_PANEL),
]
StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="The study's name.")]


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the options of `connect`, and the open `Client` as its first argument."""

    def run(*, url: Url = None, token: Token = None, ca_file: CaFile = None, **arguments: object) -> None:
        with connect(url, token, ca_file) as client:
            command(client, **arguments)

    own, shared = (list(inspect.signature(each).parameters.values()) for each in (command, run))
    vars(run)["__signature__"] = inspect.Signature(own[1:] + shared[:-1])
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run
