"""What the `wardround site` commands share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError

if TYPE_CHECKING:
    from wardround_client.state import SiteState

DEFAULT_STATE = Path("~/.local/share/wardround/site")

State = Annotated[Path, typer.Option(envvar="WARDROUND_SITE_STATE", help="The site's key, offers and cache.")]
OneStudy = Annotated[str | None, typer.Option(show_default="all", help="Only this study.")]
OneDomain = Annotated[str | None, typer.Option(show_default="all", help="Only this domain.")]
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
