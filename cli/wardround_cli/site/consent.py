"""`wardround site approve` and `wardround site withdraw`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround.errors import InputError, WardroundError
from wardround_cli.site.options import (
    DEFAULT_STATE,
    OneDomain,
    OneStudy,
    State,
    Yes,
    agrees,
    is_chosen,
    joined_site,
    nothing_offered,
    read_domain,
)
from wardround_cli.terminal import POLICY_HELP, Level, print_error, say

if TYPE_CHECKING:
    from wardround_client.consent.policy import Policy
    from wardround_client.consent.proposal import Accepted, Proposal
    from wardround_client.state import Offered, SiteState

_POLICY = "Policy (what is not given stays as it was last approved)"


def approve(
    study: OneStudy = None,
    name: OneDomain = None,
    yes: Yes = False,
    by: Annotated[
        str | None, typer.Option(metavar="NAME", show_default="the login name", help="Who approves. It stays here.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the terms as one web page, approved or not.")
    ] = None,
    accept_subtraction: Annotated[
        bool, typer.Option("--accept-subtraction", help="Allow cases that differ from earlier ones by few patients.")
    ] = False,
    accept_exposure: Annotated[
        bool, typer.Option("--accept-exposure", help="Allow a further release of patients, past the policy's limit.")
    ] = False,
    accept_epsilon: Annotated[
        float, typer.Option(metavar="TOTAL", show_default=False, help="Allow a further private release of patients.")
    ] = 0,
    accept_whole_network: Annotated[
        bool, typer.Option("--accept-whole-network", help="Allow a DRDN study, which sends all that it has learnt.")
    ] = False,
    policy: Annotated[Level | None, typer.Option(help=POLICY_HELP, rich_help_panel=_POLICY)] = None,
    refreshes: Annotated[
        bool | None, typer.Option(help="Whether to answer in later rounds too.", rich_help_panel=_POLICY)
    ] = None,
    budget: Annotated[
        int | None, typer.Option(help="Questions that the cases may answer in all.", rich_help_panel=_POLICY)
    ] = None,
    new_labels: Annotated[
        int | None, typer.Option(help="Labels that the study may gain.", rich_help_panel=_POLICY)
    ] = None,
    basis_width: Annotated[
        int | None, typer.Option(help="The most directions to measure the cases along.", rich_help_panel=_POLICY)
    ] = None,
    epsilon: Annotated[
        str | None,
        typer.Option(metavar="NUMBER|off", help="Differential privacy, 0.1 to 50.", rich_help_panel=_POLICY),
    ] = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Read a study's terms, and approve them. Until then nothing is computed for it, and only a name is sent."""
    from wardround_client.consent.page import save_page
    from wardround_client.consent.proposal import Accepted, as_it_stands
    from wardround_client.consent.wording import in_words
    from wardround_client.running import is_running

    site = joined_site(state)
    given = {"refreshes": refreshes, "budget": budget, "new_labels": new_labels, "basis_width": basis_width}
    changes: dict[str, object] = {field: value for field, value in given.items() if value is not None}
    if policy:
        changes["level"] = policy.value
    if epsilon is not None:
        changes["epsilon"] = None if epsilon.strip().lower() == "off" else epsilon
    offers = [each for each in site.offers() if is_chosen((each.study, each.name), study, name)]
    if not offers:
        raise nothing_offered(study, name)
    policies = [site.policy_for(each).changed(**changes) for each in offers]
    accepted = Accepted(accept_subtraction, accept_exposure, accept_epsilon, accept_whole_network)
    errors, proposals = [], []
    for offered, chosen in zip(offers, policies, strict=True):
        try:
            proposals.append(_propose(site, offered, chosen))
            _approve_one(site, proposals[-1], accepted, yes, by)
        except WardroundError as error:
            errors.append(error)
            print_error(error)
    if save and proposals:
        save_page(save.expanduser(), [in_words(as_it_stands(site, each), site.membership()) for each in proposals])
        say(f"The terms are saved in {save}.")
    if errors:
        raise typer.Exit(2 if isinstance(errors[0], InputError) else 1)
    if not is_running(site):
        say("Rounds need `wardround site run`, which is not running yet.")


def withdraw(study: OneStudy = None, name: OneDomain = None, yes: Yes = False, state: State = DEFAULT_STATE) -> None:
    """Take domains back: this site stops answering for them at once, and the coordinator removes them."""
    from wardround_client import coordinator

    site = joined_site(state)
    offers = [each for each in site.offers() if any(is_chosen((each.study, own), study, name) for own in each.names)]
    if not offers and not any(is_chosen(each, study, name) for each in site.untold_withdrawals()):
        raise nothing_offered(study, name)
    for each in offers:
        say(f"To withdraw: {each.name} from {each.study}. Its folder, {each.folder}, is not touched.")
    if offers and not agrees("Withdraw?", yes):
        raise WardroundError("declined", "Nothing was withdrawn.", "Choose domains with --study and --name.")
    coordinator.withdraw(site, offers, say)


def _propose(site: "SiteState", offered: "Offered", policy: "Policy") -> "Proposal":
    from wardround_client import coordinator
    from wardround_client.consent.proposal import propose

    study = coordinator.fetch_study(site, offered.study)
    domain = read_domain(site, offered.name, offered.folder, study.settings, study.labels, policy)
    return propose(site, offered, study, domain, policy)


def _approve_one(site: "SiteState", proposal: "Proposal", accepted: "Accepted", yes: bool, by: str | None) -> None:
    from wardround_cli.site.terms import print_terms
    from wardround_client import coordinator
    from wardround_client.consent.proposal import require_accepted
    from wardround_client.consent.wording import in_words

    study, name = proposal.offered.study, proposal.offered.name
    print_terms(in_words(proposal, site.membership()))
    if proposal.is_in_force:
        coordinator.send_offer(site, study, name, proposal.terms)
        return say(f"{name} is already approved for {study} on these terms.")
    require_accepted(proposal, accepted)
    if not agrees("Approve these terms?", yes):
        raise WardroundError("declined", f"These terms for {name} were not approved.", "Nothing has changed.")
    coordinator.approve(site, proposal, accepted, by)
    return say(f"Approved {name} for {study}. `wardround site withdraw` takes it back.")
