"""Prints users' text as text: no markup and no control characters reach the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from wardround.errors import WardroundError

if TYPE_CHECKING:
    from wardround.evaluation.intervals import Estimate

Row = TypeVar("Row")
Columns = Mapping[str, Callable[[Row], object]]
POLICY_HELP = (
    "standard and strict add noise that hides each patient. trusting, for partners under a contract, does not."
)


class Level(StrEnum):
    standard = "standard"
    strict = "strict"
    trusting = "trusting"


PolicyOption = Annotated[Level, typer.Option(help=POLICY_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def plain(value: object) -> str:
    text = "" if value is None else str(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def in_words(figure: str, estimate: "Estimate | None") -> str:
    """With its interval. A `figure` is in percent, but for the AUC and for a gain, which is in points."""
    if estimate is None:
        return "-"
    if figure == "gain":
        return f"{100 * estimate.value:+.1f} ({100 * estimate.low:+.1f} to {100 * estimate.high:+.1f})"
    if figure == "auc":
        return f"{estimate.value:.3f} ({estimate.low:.2f}-{estimate.high:.2f})"
    return f"{estimate.value:.1%} ({100 * estimate.low:.0f}-{100 * estimate.high:.0f})"


def say(text: str) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    """For the reader alone: it stays out of a pipe."""
    print(plain(text), file=sys.stderr, flush=True)


def print_error(error: WardroundError) -> None:
    note(f"Error: {error.cause}")
    note(error.remedy)


def print_json(value: object) -> None:
    """`value` may hold the protocol's models, which are printed as the REST API sends them."""
    print(json.dumps(value, indent=2, default=lambda model: model.model_dump(mode="json")))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_rows(rows: Sequence[Row], columns: Columns[Row], as_json: bool, if_none: str) -> None:
    """`columns` gives each heading, and how to get its cell from a row."""
    if as_json:
        print_json(rows)
    elif rows:
        print_table(list(columns), ([cell(row) for cell in columns.values()] for row in rows))
    else:
        say(if_none)
