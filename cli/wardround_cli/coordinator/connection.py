"""How a command reaches its coordinator."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError
from wardround_server.state import StateFolder, read_line

if TYPE_CHECKING:
    from wardround_cli.api import Api

_PAGE = 200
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


def route(*parts: object) -> str:
    """`route("studies", name)` is `/v1/studies/NAME`. A typed name cannot lead to another route."""
    for part in map(str, parts):
        if not re.fullmatch(r"\w[\w.-]*", part, re.ASCII):
            remedy = "A name has only letters, digits, dots, hyphens and underscores."
            raise InputError("name_invalid", f'"{part}" is not a name.', remedy)
    return "/v1/" + "/".join(map(str, parts))


def connect(url: str | None, token: str | None, ca_file: Path | None) -> "Api":
    """What is not given comes from this machine's coordinator, whose admin token goes to no other address."""
    from wardround_cli.api import Api

    state = StateFolder.find()
    local_url = read_line(state.local_url_file)
    if not (url := url or local_url):
        raise InputError(
            "url_missing",
            f"No coordinator is named, and none has run in {state.root}.",
            "Start `wardround serve`, name its folder in WARDROUND_STATE, or give --url, --token and --ca-file.",
        )
    if local_url and url.rstrip("/") in (local_url, read_line(state.public_url_file)):
        if not ca_file:
            # The public name may show the operator's own certificate, which ca.pem does not vouch for.
            url, ca_file = local_url, state.ca_file
        token = read_line(state.admin_token_file) if token is None else token
    if token is None:
        raise InputError(
            "token_missing",
            f"No token is given for {url}.",
            "Set WARDROUND_TOKEN or give --token. Its admin makes one with `wardround token create`.",
        )
    return Api(url, token, ca_file)


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the options of `connect`, and the open `Api` as its first argument."""

    def run(*, url: Url = None, token: Token = None, ca_file: CaFile = None, **arguments: object) -> None:
        with connect(url, token, ca_file) as api:
            command(api, **arguments)

    own, shared = (list(inspect.signature(each).parameters.values()) for each in (command, run))
    vars(run)["__signature__"] = inspect.Signature(own[1:] + shared[:-1])
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def paged(api: "Api", path: str, number: str, after: int = 0) -> Iterator[dict[str, Any]]:
    """Every item of a list that comes in pages, in the order of its field `number`."""
    while True:
        yield from (page := api.request("GET", path, params={"after": after, "limit": _PAGE}))
        if len(page) < _PAGE:
            return
        after = page[-1][number]
