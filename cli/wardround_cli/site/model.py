"""`wardround site model`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from wardround.errors import InputError
from wardround_cli.site.options import DEFAULT_STATE, State, is_chosen, joined_site, nothing_offered
from wardround_cli.terminal import AsJson, print_json, print_table, say


def model(
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")],
    study: Annotated[str | None, typer.Option(help="The study, if this site has offered to several.")] = None,
    name: Annotated[str | None, typer.Option(help="The domain, if this site has offered several.")] = None,
    state: State = DEFAULT_STATE,
    as_json: AsJson = False,
) -> None:
    """Make this hospital's own model, of the published version and its exact statistics. It must stay here."""
    site = joined_site(state)
    offers = [each for each in site.offers() if is_chosen((each.study, each.name), study, name)]
    if not offers:
        raise nothing_offered(study, name)
    if len(offers) > 1:
        choices = ", or ".join(f"--study {each.study} --name {each.name}" for each in offers)
        raise InputError("domain_ambiguous", "A model is made for one domain.", f"Choose it with {choices}.")

    from wardround_cli.bars import Bars
    from wardround_client.own_model import make_own_model

    offered, folder = offers[0], to.expanduser().absolute()
    with Bars("Model") as bars:
        manifest = make_own_model(
            site, offered, folder, lambda now: bars.advance_domain(offered.name, now.activity, now.done, now.total)
        )
    own = manifest.own
    assert own
    if as_json:
        return print_json({"model": str(folder), "version": manifest.version, **own.model_dump()})
    say(f"Made a model of version {manifest.version} of {offered.study} and the cases of {own.domain}.")
    if own.contenders:
        say(f"On this site's {own.test_cases:,} test cases:")
        rows = [[each.title, f"{each.accuracy:.1f}%", f"{each.balanced_accuracy:.1f}%"] for each in own.contenders]
        print_table(["Model", "Accuracy", "Balanced"], rows)
    else:
        say("The folder has no test cases, so the model could not be compared with the published one.")
    for warning in own.warnings:
        say(warning)
    return say(f"Use it with `wardround predict` or `wardround serve`, and --model {shlex.quote(str(folder))}")
