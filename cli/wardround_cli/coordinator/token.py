"""`wardround token`."""

from datetime import UTC, datetime
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround_cli.coordinator.connection import connected, route
from wardround_cli.terminal import AsJson, note, print_rows, say

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="Create, list and revoke tokens. Needs the admin token.", no_args_is_help=True)


class Role(StrEnum):
    CLINICIAN = auto()
    COORDINATOR = auto()
    ADMIN = auto()


@app.command()
@connected
def create(
    api: "Api",
    name: Annotated[str, typer.Argument(help="Who or what will use it, for the audit log.")],
    role: Annotated[Role, typer.Option(case_sensitive=False)],
    study: Annotated[str | None, typer.Option(help="Limit it to this study.")] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long it works.")] = 365,
) -> None:
    """Print a new token. It cannot be shown again."""
    issued = api.post(route("tokens"), {"name": name, "role": role, "study": study, "expires_in_days": days})
    say(issued["token"])
    note(f"Token {issued['id']} works until {issued['expires_at'][:10]}, and cannot be shown again.")


@app.command("list")
@connected
def list_tokens(api: "Api", as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    tokens = api.get(route("tokens"))
    columns = {
        "Id": lambda row: row["id"],
        "Name": lambda row: row["name"],
        "Role": lambda row: row["role"],
        "Study": lambda row: row["study"] or "all",
        "State": _state,
    }
    print_rows(tokens, columns, as_json, "No token.")


@app.command()
@connected
def revoke(
    api: "Api",
    token_id: Annotated[int, typer.Argument(metavar="ID", min=1, help="As `token list` shows it.")],
) -> None:
    """End a token at once. A site loses its key with its token."""
    revoked = api.request("DELETE", route("tokens", token_id))
    say(f"Revoked token {token_id} ({revoked['name']}, {revoked['role']}).")


def _state(token: dict[str, Any]) -> str:
    if token["revoked_at"]:
        return f"revoked {token['revoked_at'][:10]}"
    if not token["expires_at"]:
        return "valid"
    is_over = datetime.fromisoformat(token["expires_at"]) <= datetime.now(UTC)
    return f"{'expired' if is_over else 'valid until'} {token['expires_at'][:10]}"
