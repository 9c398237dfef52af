"""`wardround demo`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from wardround.processes import exit_on_signal
from wardround_cli.terminal import POLICY_HELP, Level


def demo(
    data: Annotated[
        Path | None, typer.Option(show_default="synthetic MRI", help="A folder with one subfolder per site.")
    ] = None,
    study: Annotated[
        Path | None, typer.Option(show_default="study.toml in the data folder", help="The study's settings.")
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(show_default="a fresh folder", help="Where to keep everything, and to resume."),
    ] = None,
    policy: Annotated[
        Level | None, typer.Option(show_default="standard; trusting for the synthetic MRI", help=POLICY_HELP)
    ] = None,
    then_exit: Annotated[bool, typer.Option("--exit", help="Stop after the rounds, and do not serve.")] = False,
) -> None:
    """Run a whole study on this machine: a coordinator and one site per subfolder, over Flower and TLS."""
    with ExitStack() as stack:
        exit_on_signal(stack.close, interrupted=True)
        from wardround_cli.demo.study import Demo

        running = Demo.begin(stack, data, study, state, policy.value if policy else None)
        running.run_rounds()
        exit_on_signal(stack.close, interrupted=False)
        running.finish(serve=not then_exit)
