"""`wardround backup` and `wardround restore`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from wardround.files import read_line
from wardround_cli.coordinator.serve import State
from wardround_cli.terminal import say
from wardround_server.state import StateFolder


def backup(file: Annotated[Path, typer.Argument(help="A new file, such as backup.zip.")], state: State = None) -> None:
    """Save the coordinator's database, models and keys in one file. It may go on serving."""
    from wardround_server.store.backup import back_up

    file = file.expanduser()
    count = back_up(StateFolder.find(state), file)
    say(f"Saved {file} ({file.stat().st_size / 1e6:,.1f} MB; model versions: {count}).")
    say("It holds the coordinator's keys and the sites' contributions, unencrypted. Keep it as safe as the server.")


def restore(file: Annotated[Path, typer.Argument(help="Made by `wardround backup`.")], state: State = None) -> None:
    """Bring a coordinator back from a backup, into an empty folder and an empty database."""
    from wardround_server.store import backup

    os.umask(0o077)
    folder = StateFolder.find(state)
    made_at = backup.restore(file.expanduser(), folder)
    say(f"Restored the coordinator of {made_at:%Y-%m-%d %H:%M} UTC into {folder.root}.")
    say("Each site repeats its own withdrawals when it connects, and rounds wait for that.")
    say("Repeat any revocation, purge or `study withdraw` that a coordinator has made since then.")
    say("The numbers of rounds and versions jump ahead, past all that may have been used since.")
    address = read_line(folder.public_url_file) or "the address with which they joined"
    say(f"Start `wardround serve` on this folder. Sites reconnect by themselves once it answers at {address}.")
