"""The `wardround` command. Its modules import heavy things only once they run, so that it starts at once."""

import importlib
import importlib.util
import sys

import typer

from wardround.errors import InputError, WardroundError
from wardround_cli.terminal import print_error

app = typer.Typer(
    help="Hospitals teach one medical image classifier in turn, and no image leaves them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    callback=lambda: None,
)
for _name in [
    "demo",
    "simulate",
    "serve",
    "study",
    "invite",
    "round",
    "model",
    "token",
    "site",
    "inspect",
    "predict",
]:
    if importlib.util.find_spec(f"wardround_cli.{_name}"):
        _module = importlib.import_module(f"wardround_cli.{_name}")
        if _name == "site" and importlib.util.find_spec("wardround_cli.check"):
            _module.app.command()(importlib.import_module("wardround_cli.check").check)
        if hasattr(_module, "app"):
            app.add_typer(_module.app, name=_name)
        else:
            app.command()(getattr(_module, _name))


def main() -> None:
    try:
        app(prog_name="wardround")
    except WardroundError as error:
        print_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
