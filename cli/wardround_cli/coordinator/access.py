"""`wardround invite`, `token` and `audit`: who may act at the coordinator, and who did what."""

import json
import re
from datetime import UTC, datetime
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError
from wardround_cli.coordinator.connection import connected
from wardround_cli.terminal import AsJson, Columns, note, print_rows, say
from wardround_server.store import audit_chain

if TYPE_CHECKING:
    from wardround.protocol.views import AuditEntry, TokenView
    from wardround.rest.client import Client

token_app = typer.Typer(help="Create, list and revoke tokens. Needs the admin token.", no_args_is_help=True)
audit_app = typer.Typer(help="Read and verify the record of every change. Needs the admin token.", no_args_is_help=True)


class Role(StrEnum):
    CLINICIAN = auto()
    COORDINATOR = auto()
    ADMIN = auto()


@connected
def invite(
    client: "Client",
    site: Annotated[str, typer.Argument(help="A short name for the hospital, such as st-marys.")],
    days: Annotated[int, typer.Option(min=1, max=90, help="How long the invitation works.")] = 7,
) -> None:
    """Print an invitation with which one hospital can join, once."""
    from wardround.rest.proxies import is_loopback

    answer = client.invite(site, days)
    say(answer.invitation)
    note(f"Send this privately to {site}, which runs: wardround site join INVITATION")
    note(f"It works once, until {answer.expires_at.date()}.")
    if answer.replaces_key:
        note(f"{site} is already enrolled. Its present key stops working when this invitation is used.")
    if is_loopback(answer.url):
        note(f"It names {answer.url}, which other machines cannot reach: see `serve --public-url`.")


@token_app.command()
@connected
def create(
    client: "Client",
    name: Annotated[str, typer.Argument(help="Who or what will use it, for the audit log.")],
    role: Annotated[Role, typer.Option(case_sensitive=False)],
    study: Annotated[str | None, typer.Option(help="Limit it to this study.")] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long it works.")] = 365,
) -> None:
    """Print a new token. It cannot be shown again."""
    issued = client.create_token(name, role, study, days)
    say(issued.token)
    note(f"Token {issued.id} works until {issued.expires_at:%Y-%m-%d}, and cannot be shown again.")


@token_app.command("list")
@connected
def list_tokens(client: "Client", as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    columns: Columns[TokenView] = {
        "Id": lambda row: row.id,
        "Name": lambda row: row.name,
        "Role": lambda row: row.role,
        "Study": lambda row: row.study or "all",
        "State": _state,
    }
    print_rows(client.tokens(), columns, as_json, "No token.")


@token_app.command()
@connected
def revoke(
    client: "Client",
    token_id: Annotated[int, typer.Argument(metavar="ID", min=1, help="As `token list` shows it.")],
) -> None:
    """End a token at once. A site loses its key with its token."""
    revoked = client.revoke_token(token_id)
    say(f"Revoked token {token_id} ({revoked.name}, {revoked.role}).")


def _state(token: "TokenView") -> str:
    if token.revoked_at:
        return f"revoked {token.revoked_at.date()}"
    if not token.expires_at:
        return "valid"
    is_over = token.expires_at <= datetime.now(UTC)
    return f"{'expired' if is_over else 'valid until'} {token.expires_at.date()}"


@audit_app.command("list")
@connected
def list_entries(
    client: "Client",
    after: Annotated[int, typer.Option(min=0, metavar="ID", help="Only later entries.")] = 0,
    as_json: AsJson = False,
) -> None:
    """List who changed what, oldest first."""
    columns: Columns[AuditEntry] = {
        "Id": lambda entry: entry.id,
        "When (UTC)": lambda entry: entry.at[:19].replace("T", " "),
        "Who": lambda entry: entry.actor,
        "What": lambda entry: entry.action,
        "Of": lambda entry: entry.subject,
        "Detail": lambda entry: json.dumps(entry.detail, ensure_ascii=False)[1:-1],
    }
    print_rows(client.audit(after), columns, as_json, "No entry.")


@audit_app.command()
@connected
def verify(
    client: "Client",
    head: Annotated[str | None, typer.Option(metavar="HASH", help="A head that this command printed earlier.")] = None,
) -> None:
    """Check the log's hash chain on this machine. Exits with 1 if an entry was changed, moved or removed."""
    if head is not None:
        head = head.strip().lower()
    if head is not None and not re.fullmatch("[0-9a-f]{64}", head):
        raise InputError("head_invalid", "--head is not 64 hexadecimal digits.", "Paste all of the noted head.")
    count, last = audit_chain.verify(map(dict, client.audit()), head)
    say(f"The {count} entries form one unbroken chain{', which passes the noted head' if head else ''}.")
    say(f"Head: {last}")
    note("Note the head away from the coordinator. Only with `--head` can a later check see a cut or rewritten log.")
