"""`wardround backup` and `wardround restore`."""

import os
import sys
import unicodedata
from pathlib import Path
from typing import Annotated

import typer

from wardround.errors import InputError
from wardround.files import read_line
from wardround_cli.coordinator.serve import State
from wardround_cli.terminal import say
from wardround_server.state import StateFolder

_MAX_PASSPHRASE_FILE_BYTES = 4096

PassphraseFile = Annotated[
    Path | None,
    typer.Option(envvar="WARDROUND_PASSPHRASE_FILE", metavar="FILE", help="Holds the passphrase that encrypts it."),
]


def backup(
    file: Annotated[Path, typer.Argument(help="A new file, such as backup.zip.")],
    state: State = None,
    encrypt: Annotated[bool, typer.Option("--encrypt", help="Ask for a passphrase, and encrypt it.")] = False,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Save the coordinator's database, models and keys in one file. It may go on serving."""
    from wardround_server.store.backup import back_up

    file = file.expanduser()
    passphrase = _passphrase(passphrase_file, is_new=True) if encrypt or passphrase_file else None
    count = back_up(StateFolder.find(state), file, passphrase)
    say(f"Saved {file} ({file.stat().st_size / 1e6:,.1f} MB; model versions: {count}).")
    if passphrase is None:
        say("It holds the coordinator's keys and the sites' contributions, unencrypted. Keep it as safe as the server.")
    else:
        say("It is encrypted. Keep the passphrase away from this machine too: without it, nothing can be restored.")


def restore(
    file: Annotated[Path, typer.Argument(help="Made by `wardround backup`.")],
    state: State = None,
    passphrase_file: PassphraseFile = None,
) -> None:
    """Bring a coordinator back from a backup, into an empty folder and an empty database."""
    from wardround_server.store import backup

    os.umask(0o077)
    folder = StateFolder.find(state)
    made_at = backup.restore(file.expanduser(), folder, lambda: _passphrase(passphrase_file, is_new=False))
    say(f"Restored the coordinator of {made_at:%Y-%m-%d %H:%M} UTC into {folder.root}.")
    say("Each site repeats its own withdrawals when it connects, and rounds wait for that.")
    say("Repeat any revocation, purge or `study withdraw` that a coordinator has made since then.")
    say("The numbers of rounds and versions jump ahead, past all that may have been used since.")
    address = read_line(folder.public_url_file) or "the address with which they joined"
    say(f"Start `wardround serve` on this folder. Sites reconnect by themselves once it answers at {address}.")


def _passphrase(file: Path | None, is_new: bool) -> str:
    text = _read_passphrase(file.expanduser()) if file else _ask_for_passphrase(is_new)
    # Keyboards and editors differ in how they write an accent or a space.
    return unicodedata.normalize("NFKC", text).strip()


def _ask_for_passphrase(is_new: bool) -> str:
    if not sys.stdin.isatty():
        cause = "An encrypted backup needs a passphrase, and there is no terminal to ask in."
        raise InputError("passphrase_missing", cause, "Name a file that holds it with --passphrase-file.")
    return typer.prompt("Passphrase", hide_input=True, confirmation_prompt=is_new)


def _read_passphrase(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(_MAX_PASSPHRASE_FILE_BYTES + 1)
        if len(text) <= _MAX_PASSPHRASE_FILE_BYTES and len(text.strip().splitlines()) == 1:
            return text
        cause = f"{file} does not hold one line of text."
    except OSError as error:
        cause = f"Cannot open {file}: {error.strerror}."
    except UnicodeError:
        cause = f"{file} is not saved as UTF-8."
    raise InputError("file_unusable", cause, "Name a file with the passphrase, and nothing else.")
