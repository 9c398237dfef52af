"""`wardround site`: what a hospital runs."""

import logging
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError
from wardround_cli.terminal import AsJson, plain, print_json, print_table, say

if TYPE_CHECKING:
    from wardround.protocol.tasks import StudyState
    from wardround_client.dataset.domain import Domain
    from wardround_client.site_state import SiteState

DEFAULT_STATE = Path("~/.local/share/wardround/site")

app = typer.Typer(help="Take part as a hospital.", no_args_is_help=True)

State = Annotated[Path, typer.Option(envvar="WARDROUND_SITE_STATE", help="The site's key, offers and cache.")]


@app.command()
def join(
    invitation: Annotated[list[str], typer.Argument(metavar="INVITATION", help="From the coordinator.")],
    state: State = DEFAULT_STATE,
) -> None:
    """Enrol with an invitation. The site's key is made here and never leaves."""
    from wardround_cli import site_calls
    from wardround_client.site_state import SiteState

    membership = site_calls.join(SiteState(state), "".join(invitation))
    say(f"Joined {membership.url} as {membership.site}.")
    say("Next, offer a folder with `wardround site add DIR --study STUDY`, and start `wardround site run`.")


@app.command()
def add(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A labelled folder.")],
    study: Annotated[str, typer.Option(help="The study's name.")],
    name: Annotated[str | None, typer.Option(show_default="the folder's", help="The domain's name.")] = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Offer a folder to a study. The coordinator learns its name, its hash and its class counts."""
    from wardround_cli import site_calls
    from wardround_client.running import is_running
    from wardround_client.site_state import SiteState

    site = SiteState(state)
    pinned = site_calls.fetch_study(site, study)
    name = _domain_name(site, pinned.settings.name, folder, name)
    domain = site_calls.read_domain(site, name, folder, pinned.settings, pinned.labels)
    _print_classes(domain, pinned)
    site_calls.offer(site, pinned.settings.name, folder, domain.offer(name))
    say(f"Offered {site.membership().site}/{name} to the study {pinned.settings.name}.")
    if not is_running(site):
        say("Rounds need `wardround site run`, which is not running yet.")


@app.command()
def run(state: State = DEFAULT_STATE) -> None:
    """Connect to the coordinator and work on the offered folders, until stopped."""
    from wardround.processes import exit_on_signal

    with ExitStack() as stack:
        exit_on_signal(stack.close, interrupted=False)
        from wardround_client.running import running
        from wardround_client.site_state import SiteState

        site = SiteState(state)
        membership, log = site.membership(), _start_log()
        log.info("%s starts, with %d domain(s), for %s.", membership.site, len(site.offers()), membership.url)
        stack.enter_context(running(site))
        threading.Event().wait()


@app.command()
def status(state: State = DEFAULT_STATE, as_json: AsJson = False) -> None:
    """Show who this site is, whether it runs, and what it has offered."""
    from wardround_client.running import is_running
    from wardround_client.site_state import SiteState

    site = SiteState(state)
    membership, running = site.membership(), is_running(site)
    domains = [
        {
            "study": each.study,
            "domain": each.offer.name,
            "training_cases": sum(each.offer.classes.values()),
            "left_out": each.offer.left_out,
            "folder": str(each.folder),
        }
        for each in site.offers()
    ]
    if as_json:
        return print_json({"site": membership.site, "url": membership.url, "running": running, "domains": domains})
    say(f"{membership.site} belongs to {membership.url}, and is {'running' if running else 'not running'}.")
    if not domains:
        return say("It has offered nothing yet.")
    return print_table([key.replace("_", " ") for key in domains[0]], [list(each.values()) for each in domains])


def _domain_name(site: "SiteState", study: str, folder: Path, given: str | None) -> str:
    from wardround_cli.data_folder import as_name

    name = as_name(folder if given is None else Path(given), "domain")
    if given is not None and given != name:
        cause = f'"{given}" cannot name a domain: use up to 56 letters, digits, dots, dashes and underscores.'
        raise InputError("name_invalid", cause, f"Try --name {name}.")
    if given is None and (earlier := site.find_folder(study, name)) not in (None, folder.resolve()):
        raise InputError(
            "name_taken",
            f"The domain {name} is already offered to {study}, from {earlier}.",
            f"Give this folder another name with --name, or replace that one with --name {name}.",
        )
    return name


def _print_classes(domain: "Domain", study: "StudyState") -> None:
    cases: Counter[tuple[int, str]] = Counter((case.label, case.split) for case in domain.cases)
    splits = ("train", "val", "test")
    used = [label for label in study.labels if any(cases[label.id, split] for split in splits)]
    print_table(["label", *splits], [[label.name, *(cases[label.id, s] for s in splits)] for label in used])


class _PlainLines(logging.Formatter):
    """File names and the coordinator's words reach the log, so control characters are spelled out."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(plain, super().format(record).split("\n")))


def _start_log() -> logging.Logger:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PlainLines("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("flwr").propagate = False
    log = logging.getLogger("wardround_client")
    log.setLevel(logging.INFO)
    return log
