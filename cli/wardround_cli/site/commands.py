"""`wardround site`: what a hospital runs."""

import logging
import sys
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround_cli.site import consent
from wardround_cli.site.options import (
    DEFAULT_STATE,
    OneDomain,
    OneStudy,
    State,
    is_chosen,
    joined_site,
    read_domain,
    say_what_is_used,
)
from wardround_cli.terminal import AsJson, Columns, plain, print_json, print_rows, print_table, say

if TYPE_CHECKING:
    from wardround.protocol.tasks import StudyState
    from wardround_client.consent.sent_messages import SentField, SentMessage
    from wardround_client.dataset.domain import Domain
    from wardround_client.state import Offered, SiteState

_LONGEST_VALUE = 24

JoinFirst = Annotated[
    str, typer.Option(envvar="WARDROUND_INVITATION", help="Join with this first, unless that has been done.")
]

app = typer.Typer(help="Take part as a hospital.", no_args_is_help=True)


@app.command()
def join(
    invitation: Annotated[list[str], typer.Argument(metavar="INVITATION", help="From the coordinator.")],
    state: State = DEFAULT_STATE,
) -> None:
    """Enrol with an invitation. The site's key is made here and never leaves."""
    from wardround.protocol.enrolment import Invitation
    from wardround_client import coordinator
    from wardround_client.state import SiteState

    coordinator.join(SiteState(state), Invitation.from_text("".join(invitation)), say)
    say("Next: `wardround site add DIR --study STUDY`, `wardround site approve`, and `wardround site run`.")


@app.command()
def add(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A labelled folder.")],
    study: Annotated[str, typer.Option(help="The study's name.")],
    name: Annotated[str | None, typer.Option(show_default="the folder's", help="The domain's name.")] = None,
    validate_only: Annotated[
        bool | None,
        typer.Option(
            "--validate-only/--teach",
            show_default="as last offered, and else teach",
            help="Teach nothing: all cases test the study's versions, as external validation.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="DOMAIN", help="Add its new patients, such as corrected cases, to this domain."),
    ] = None,
    invitation: JoinFirst = "",
    state: State = DEFAULT_STATE,
) -> None:
    """Offer a folder to a study. Until you approve its terms, the coordinator learns only the domain's name."""
    from wardround_client import coordinator

    site = _join_first(state, invitation)
    pinned = coordinator.fetch_study(site, study)
    study = pinned.settings.name
    if to is not None and validate_only:
        raise typer.BadParameter("An addition teaches, so leave --to out.", param_hint="--validate-only")
    if to is not None:
        _add_to(site, pinned, to, folder, name)
        return
    name = coordinator.domain_name(site, study, folder, name)
    policy = site.policy_for(site.offered(study, name))
    if validate_only is not None:
        policy = policy.changed(validates=validate_only)
    domain = read_domain(site, name, folder, pinned.settings, pinned.labels, policy)
    _print_classes(domain, pinned)
    offered = coordinator.offer(site, study, name, folder, domain, say)
    say(f"Offered {site.membership().site}/{name} to the study {study}{', only to validate' * policy.validates}.")
    if offered.terms:
        say("Its cases are unchanged, so its approval stands.")
    else:
        say("Only its name was sent. Next, read the terms with `wardround site approve`.")


def _add_to(site: "SiteState", study: "StudyState", to: str, folder: Path, name: str | None) -> None:
    from wardround_cli.bars import Bars
    from wardround_client.additions import add_to

    if name is not None:
        raise typer.BadParameter("An addition is named after its domain, so leave this out.", param_hint="--name")
    with Bars("Data") as bars:
        offered, domain = add_to(site, study, to, folder, partial(bars.advance_domain, to, "reading"), say)
    say_what_is_used(offered.name, domain)
    _print_classes(domain, study)
    say(f"Offered these patients to {offered.study} as {offered.name}. {to} and its approval stay as they are.")
    say("They should be all the checked cases, right and wrong: mistakes alone can make the model worse.")
    say("Only that name was sent. Next, read the terms with `wardround site approve`.")


app.command()(consent.approve)


@app.command()
def run(
    invitation: JoinFirst = "",
    state: State = DEFAULT_STATE,
) -> None:
    """Connect to the coordinator and work on the approved domains, until stopped."""
    from wardround.processes import exit_on_signal

    with ExitStack() as stack:
        exit_on_signal(stack.close, interrupted=False)
        from wardround_client.running import running

        logger = _start_log()
        site = _join_first(state, invitation)
        membership = site.membership()
        logger.info("%s starts, with %d domain(s), for %s.", membership.site, len(site.offers()), membership.url)
        stack.enter_context(running(site))
        threading.Event().wait()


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


@app.command()
def log(study: OneStudy = None, name: OneDomain = None, state: State = DEFAULT_STATE, as_json: AsJson = False) -> None:
    """List everything that has left this site. Each entry was on the disk before its message was sent."""
    with joined_site(state).ledger() as ledger:
        sent = [each for each in ledger.departures() if is_chosen((each.study, each.domain), study, name)]
    columns: Columns[SentMessage] = {
        "when (UTC)": lambda message: f"{message.at:%Y-%m-%d %H:%M:%S}",
        "study": lambda message: message.study,
        "round": lambda message: message.round,
        "domain": lambda message: message.domain,
        "step": lambda message: message.step + (f" x{message.times}" if message.times > 1 else ""),
        "fields": lambda message: " ".join(map(_field, message.fields)),
        "bytes": lambda message: f"{message.bytes:,}",
        "sha256": lambda message: message.sha256[:12],
    }
    print_rows(sent, columns, as_json, "Nothing has been sent.")


app.command()(consent.withdraw)


@app.command()
def doctor(
    invitation: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INVITATION]", help="To test the way before joining. It is not spent."),
    ] = None,
    state: State = DEFAULT_STATE,
    as_json: AsJson = False,
) -> None:
    """Find out why this site cannot connect or work, and what to do. Exits with 1 if a check fails."""
    from wardround.protocol.enrolment import Invitation
    from wardround_client.doctor import examine
    from wardround_client.state import SiteState

    findings = []
    for each in examine(SiteState(state), Invitation.from_text("".join(invitation)) if invitation else None):
        findings.append(each)
        if not as_json:
            say(f"{'ok' if each.ok else 'FAILED':8}{each.check:13}{each.found}")
        if each.remedy and not as_json:
            say(f"{'':21}{each.remedy}")
    if as_json:
        print_json([asdict(each) for each in findings])
    raise typer.Exit(0 if all(each.ok for each in findings) else 1)


def _join_first(state: Path, invitation: str) -> "SiteState":
    from wardround.protocol.enrolment import Invitation
    from wardround_client import coordinator
    from wardround_client.state import SiteState

    if invitation.strip():
        coordinator.join_once(SiteState(state), Invitation.from_text(invitation), say)
    return joined_site(state)


def _field(field: "SentField") -> str:
    if field.dtype:
        return f"{field.name}[{'x'.join(map(str, field.shape))}]"
    value = f"{field.value:.3g}" if isinstance(field.value, float) else str(field.value)
    is_shown = isinstance(field.value, str | int | float) and len(value) <= _LONGEST_VALUE
    return f"{field.name}={value}" if is_shown else field.name


def _domain_status(site: "SiteState", offered: "Offered") -> dict[str, Any]:
    terms = offered.terms
    approval = terms.approval if terms else None
    with site.ledger() as ledger:
        spent = ledger.spent(ledger.overlapping(terms.digest)) if terms else None
    return {
        "study": offered.study,
        "domain": offered.name,
        "approved": terms is not None,
        "approved_by": approval and approval.by,
        "approved_at": approval and approval.at.isoformat(timespec="seconds"),
        "training_cases": terms and (0 if terms.policy.validates else sum(terms.classes.values())),
        "validates": site.policy_for(offered).validates,
        "policy": terms and terms.policy.level,
        "epsilon": terms and terms.policy.epsilon,
        "answers_given": spent,
        "budget": terms and terms.policy.budget,
        "folder": str(offered.folder),
    }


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
    logger = logging.getLogger("wardround_client")
    logger.setLevel(logging.INFO)
    return logger
