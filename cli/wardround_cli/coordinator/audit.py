"""`wardround audit`."""

import json
import re
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError
from wardround_cli.coordinator.connection import connected, paged, route
from wardround_cli.terminal import AsJson, note, print_rows, say
from wardround_server.store import audit_chain

if TYPE_CHECKING:
    from wardround_cli.api import Api

app = typer.Typer(help="Read and verify the record of every change. Needs the admin token.", no_args_is_help=True)


@app.command("list")
@connected
def list_entries(
    api: "Api",
    after: Annotated[int, typer.Option(min=0, metavar="ID", help="Only later entries.")] = 0,
    as_json: AsJson = False,
) -> None:
    """List who changed what, oldest first."""
    columns = {
        "Id": lambda entry: entry["id"],
        "When (UTC)": lambda entry: entry["at"][:19].replace("T", " "),
        "Who": lambda entry: entry["actor"],
        "What": lambda entry: entry["action"],
        "Of": lambda entry: entry["subject"],
        "Detail": lambda entry: json.dumps(entry["detail"], ensure_ascii=False)[1:-1],
    }
    print_rows(list(paged(api, route("audit"), "id", after)), columns, as_json, "No entry.")


@app.command()
@connected
def verify(
    api: "Api",
    head: Annotated[str | None, typer.Option(metavar="HASH", help="A head that this command printed earlier.")] = None,
) -> None:
    """Check the log's hash chain on this machine. Exits with 1 if an entry was changed, moved or removed."""
    if head is not None and not re.fullmatch("[0-9a-f]{64}", head := head.strip().lower()):
        raise InputError("head_invalid", "--head is not 64 hexadecimal digits.", "Paste all of the noted head.")
    count, last = audit_chain.verify(paged(api, route("audit"), "id"), head)
    say(f"The {count} entries form one unbroken chain{', which passes the noted head' if head else ''}.")
    say(f"Head: {last}")
    note("Note the head away from the coordinator. Only with `--head` can a later check see a cut or rewritten log.")
