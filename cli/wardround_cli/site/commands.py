"""`wardround site`: what a hospital runs."""

import logging
import sys
import time
from collections import Counter
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError, WardroundError
from wardround_cli.site import consent as site_consent
from wardround_cli.site import doctor as site_doctor
from wardround_cli.site import log as site_log
from wardround_cli.site.options import DEFAULT_STATE, State, joined_site, read_domain
from wardround_cli.terminal import AsJson, plain, print_json, print_rows, print_table, say

if TYPE_CHECKING:
    from wardround.protocol.tasks import StudyState
    from wardround_client.dataset.domain import Domain
    from wardround_client.state import Offered, SiteState

_RETRY_WITHDRAWALS_S = 60

app = typer.Typer(help="Take part as a hospital.", no_args_is_help=True)


@app.command()
def join(
    invitation: Annotated[list[str], typer.Argument(metavar="INVITATION", help="From the coordinator.")],
    state: State = DEFAULT_STATE,
) -> None:
    """Enrol with an invitation. The site's key is made here and never leaves."""
    from wardround_client.state import SiteState

    _join(SiteState(state), "".join(invitation))
    say("Next: `wardround site add DIR --study STUDY`, `wardround site approve`, and `wardround site run`.")


@app.command()
def add(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A labelled folder.")],
    study: Annotated[str, typer.Option(help="The study's name.")],
    name: Annotated[str | None, typer.Option(show_default="the folder's", help="The domain's name.")] = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Offer a folder to a study. Until you approve its terms, the coordinator learns only the domain's name."""
    from wardround_client import coordinator

    site = joined_site(state)
    pinned = coordinator.fetch_study(site, study)
    study = pinned.settings.name
    name = _domain_name(site, study, folder, name)
    policy = site.policy_for(site.offered(study, name))
    domain = read_domain(site, name, folder, pinned.settings, pinned.labels, policy)
    _print_classes(domain, pinned)
    for news in coordinator.tell_withdrawals(site):
        say(news)
    offered = coordinator.offer(site, study, name, folder, domain)
    say(f"Offered {site.membership().site}/{name} to the study {study}.")
    if offered.terms:
        say("Its cases are unchanged, so its approval stands.")
    else:
        say("Only its name was sent. Next, read the terms with `wardround site approve`.")


app.command()(site_consent.approve)


@app.command()
def run(
    invitation: Annotated[
        str, typer.Option(envvar="WARDROUND_INVITATION", help="Join with this first, unless that has been done.")
    ] = "",
    state: State = DEFAULT_STATE,
) -> None:
    """Connect to the coordinator and work on the approved domains, until stopped."""
    from wardround.processes import exit_on_signal

    with ExitStack() as stack:
        exit_on_signal(stack.close, interrupted=False)
        from wardround_client.running import running
        from wardround_client.state import SiteState

        site, log = SiteState(state), _start_log()
        if invitation.strip():
            _join_once(site, invitation, log)
        membership = site.membership()
        log.info("%s starts, with %d domain(s), for %s.", membership.site, len(site.offers()), membership.url)
        stack.enter_context(running(site))
        while True:
            _retry_withdrawals(site, log)
            time.sleep(_RETRY_WITHDRAWALS_S)


@app.command()
def status(
    state: State = DEFAULT_STATE,
    as_json: AsJson = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 unless it runs and is connected.")] = False,
) -> None:
    """Show who this site is, whether it runs, and what it has offered and approved."""
    from wardround_client.running import is_connected, is_running
    from wardround_client.state import SiteState

    if check and not SiteState(state).has_joined():
        say("This site has not joined yet.")
        raise typer.Exit(1)
    site = joined_site(state)
    membership, running, connected = site.membership(), is_running(site), is_connected(site)
    domains, untold = [_domain_status(site, each) for each in site.offers()], site.untold_withdrawals()
    if as_json:
        facts = {"site": membership.site, "url": membership.url, "running": running, "connected": connected}
        print_json(facts | {"domains": domains, "untold_withdrawals": [{"study": s, "domain": n} for s, n in untold]})
    else:
        doing = "connected" if connected else "running, but not connected" if running else "not running"
        say(f"{membership.site} belongs to {membership.url}, and is {doing}.")
        columns = {key.replace("_", " "): itemgetter(key) for key in next(iter(domains), ())}
        print_rows(domains, columns, as_json=False, if_none="It offers nothing.")
        for study, name in untold:
            say(f"{name} is withdrawn from {study}, but the coordinator has not been told yet.")
    raise typer.Exit(int(check and not connected))


for _command in site_log.log, site_consent.withdraw, site_doctor.doctor:
    app.command()(_command)


def _join(site: "SiteState", text: str) -> None:
    from wardround.protocol.enrolment import Invitation
    from wardround_client import coordinator

    before = site.offers()
    membership = coordinator.join(site, Invitation.from_text(text))
    say(f"Joined {membership.url} as {membership.site}.")
    if site.offers() != before:
        say("The coordinator's address or certificate authorities are new, so run `wardround site approve` again.")


def _join_once(site: "SiteState", text: str, log: logging.Logger) -> None:
    """A container keeps its environment, and so its spent invitation, over every restart."""
    from wardround.protocol.enrolment import Invitation

    if site.has_joined() and site.membership().invitation_sha256 == Invitation.from_text(text).sha256:
        return
    try:
        _join(site, text)
    except WardroundError as error:
        if not site.has_joined():
            raise
        log.warning("The invitation was not used, so the site keeps its key. %s", error)


def _retry_withdrawals(site: "SiteState", log: logging.Logger) -> None:
    from wardround_client.coordinator import tell_withdrawals

    try:
        for news in tell_withdrawals(site) if site.untold_withdrawals() else ():
            log.info("%s", news)
    except (WardroundError, OSError) as error:
        log.warning("The coordinator has not been told of a withdrawal yet. %s", error)


def _domain_status(site: "SiteState", offered: "Offered") -> dict[str, Any]:
    terms = offered.terms
    with site.ledger() as ledger:
        spent = ledger.spent(ledger.kin(terms.digest)) if terms else None
    return {
        "study": offered.study,
        "domain": offered.name,
        "approved": terms is not None,
        "training_cases": terms and sum(terms.classes.values()),
        "columns_spent": spent,
        "budget": terms and terms.policy.budget,
        "folder": str(offered.folder),
    }


def _domain_name(site: "SiteState", study: str, folder: Path, given: str | None) -> str:
    from wardround_cli.simulation.data_folder import as_name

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
