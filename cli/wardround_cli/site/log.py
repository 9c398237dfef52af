"""`wardround site log`."""

from typing import Any

from wardround_cli.site.options import DEFAULT_STATE, OneDomain, OneStudy, State, is_chosen, joined_site
from wardround_cli.terminal import AsJson, print_rows

_LONGEST_VALUE = 24


def log(study: OneStudy = None, name: OneDomain = None, state: State = DEFAULT_STATE, as_json: AsJson = False) -> None:
    """List everything that has left this site. Each entry was on the disk before its message was sent."""
    with joined_site(state).ledger() as ledger:
        sent = [each for each in ledger.departures() if is_chosen((each.study, each.domain), study, name)]
    columns = {
        "when (UTC)": lambda row: row["at"][:19].replace("T", " "),
        "study": lambda row: row["study"],
        "round": lambda row: row["round"],
        "domain": lambda row: row["domain"],
        "step": lambda row: row["step"] + (f" x{row['times']}" if row["times"] > 1 else ""),
        "fields": lambda row: " ".join(map(_field, row["fields"])),
        "bytes": lambda row: f"{row['bytes']:,}",
        "sha256": lambda row: row["sha256"][:12],
    }
    print_rows([each.model_dump(mode="json") for each in sent], columns, as_json, "Nothing has been sent.")


def _field(field: dict[str, Any]) -> str:
    if field["dtype"]:
        return f"{field['name']}[{'x'.join(map(str, field['shape']))}]"
    value = f"{field['value']:.3g}" if isinstance(field["value"], float) else str(field["value"])
    is_shown = isinstance(field["value"], str | int | float) and len(value) <= _LONGEST_VALUE
    return f"{field['name']}={value}" if is_shown else field["name"]
