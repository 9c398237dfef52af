"""What the `wardround site` commands share."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError
from wardround_cli.terminal import note, say

if TYPE_CHECKING:
    from wardround.protocol.labels import Label
    from wardround.protocol.study import Study
    from wardround_client.consent.policy import Policy
    from wardround_client.dataset.domain import Domain
    from wardround_client.state import SiteState

DEFAULT_STATE = Path("~/.local/share/wardround/site")
_PROBLEMS_SHOWN = 5

State = Annotated[Path, typer.Option(envvar="WARDROUND_SITE_STATE", help="The site's key, offers and cache.")]
OneStudy = Annotated[str | None, typer.Option(show_default="all", help="Only this study.")]
OneDomain = Annotated[str | None, typer.Option(show_default="all", help="Only this domain.")]
DecimalComma = Annotated[bool, typer.Option("--decimal-comma", help="Write 0,75 and semicolons in the CSV.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


def joined_site(state: Path) -> "SiteState":
    from wardround_client.state import SiteState

    site = SiteState(state)
    site.membership()
    return site


def is_chosen(domain: tuple[str | None, str | None], study: str | None, name: str | None) -> bool:
    return all(wanted is None or wanted.strip() == found for found, wanted in zip(domain, (study, name), strict=True))


def nothing_offered(study: str | None, name: str | None) -> InputError:
    cause = f"This site has offered no domain{f' {name}' if name else ''}{f' to {study}' if study else ''}."
    return InputError("domain_not_offered", cause, "`wardround site status` lists what `wardround site add` offered.")


def agrees(question: str, yes: bool) -> bool:
    if not (yes or sys.stdin.isatty()):
        remedy = "Run this in a terminal, or read the above and give --yes."
        raise InputError("answer_missing", "There is no terminal to ask in, so nothing was changed.", remedy)
    return yes or typer.confirm(question)


def read_domain(
    site: "SiteState", name: str, folder: Path, study: "Study", labels: Sequence["Label"], policy: "Policy"
) -> "Domain":
    """Reads the folder into the site's cache, and says what is used and what is left out."""
    from wardround_cli.bars import Bars
    from wardround_client.dataset.domain import open_domain
    from wardround_client.history import history_of

    history = history_of(site, site.offered(study.name, name))
    with Bars("Data") as bars:
        report = partial(bars.advance_domain, name, "reading")
        domain = open_domain(
            folder.resolve(), study, labels, site.cache, report, policy.exact_minimum, history, policy.validates
        )
    say_what_is_used(name, domain)
    return domain


def say_what_is_used(name: str, domain: "Domain") -> None:
    say(f"{name}: {len(domain.cases):,} cases are used, and {domain.left_out:,} left out.")
    for problem in domain.problems[:_PROBLEMS_SHOWN]:
        note(f"  {problem.located} {problem.remedy}")
    if len(domain.problems) > _PROBLEMS_SHOWN:
        note(f"  `wardround site check` lists all {len(domain.problems):,} problems.")
