"""`wardround invite`."""

from typing import TYPE_CHECKING, Annotated

import typer

from wardround_cli.coordinator.connection import connected, route
from wardround_cli.terminal import note, say

if TYPE_CHECKING:
    from wardround_cli.api import Api


@connected
def invite(
    api: "Api",
    site: Annotated[str, typer.Argument(help="A short name for the hospital, such as st-marys.")],
    days: Annotated[int, typer.Option(min=1, max=90, help="How long the invitation works.")] = 7,
) -> None:
    """Print an invitation with which one hospital can join, once."""
    from wardround_cli.api import is_loopback

    answer = api.post(route("invitations"), {"site": site, "expires_in_days": days})
    say(answer["invitation"])
    note(f"Send this privately to {site}, which runs: wardround site join INVITATION")
    note(f"It works once, until {answer['expires_at'][:10]}.")
    if answer["replaces_key"]:
        note(f"{site} is already enrolled. Its present key stops working when this invitation is used.")
    if is_loopback(answer["url"]):
        note(f"It names {answer['url']}, which other machines cannot reach: see `serve --public-url`.")
