"""`wardround site doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from wardround_cli.site.options import DEFAULT_STATE, State
from wardround_cli.terminal import AsJson, print_json, say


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
    from wardround_cli.site.diagnosis.connection import check_connection
    from wardround_cli.site.diagnosis.machine import check_machine
    from wardround_client.state import SiteState

    site = SiteState(state)
    coordinator = Invitation.from_text("".join(invitation)) if invitation else site.membership()
    findings = []
    for checks in check_connection(coordinator), check_machine(site):
        for each in checks:
            findings.append(each)
            if not as_json:
                say(f"{'ok' if each.ok else 'FAILED':8}{each.check:13}{each.found}")
            if each.remedy and not as_json:
                say(f"{'':21}{each.remedy}")
    if as_json:
        print_json([asdict(each) for each in findings])
    raise typer.Exit(0 if all(each.ok for each in findings) else 1)
