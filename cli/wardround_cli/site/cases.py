"""`wardround site cases`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround_cli.site.options import (
    DEFAULT_STATE,
    DecimalComma,
    OneDomain,
    OneStudy,
    State,
    is_chosen,
    joined_site,
    nothing_offered,
)
from wardround_cli.terminal import AsJson, Columns, note, print_json, print_rows, say

if TYPE_CHECKING:
    from wardround_client.local.case_list import ListedCase, Participation

_PARTS = {"teaches": "to teach", "judges": "to judge rounds", "test": "to test"}


def cases(
    study: OneStudy = None,
    name: OneDomain = None,
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this patient, and whether they were ever used.")
    ] = None,
    answers: Annotated[bool, typer.Option(help="Fetch the published version, and give its answers.")] = True,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the list in this new file.")] = None,
    decimal_comma: DecimalComma = False,
    state: State = DEFAULT_STATE,
    as_json: AsJson = False,
) -> None:
    """List each offered row: used or why not, its split, and the published version's answer. Nothing is sent."""
    from wardround.prediction.table import require_new, save_sheet
    from wardround_cli.bars import Bars
    from wardround_client.local.case_list import CaseList

    site = joined_site(state)
    offers = [each for each in site.offers() if any(is_chosen((each.study, own), study, name) for own in each.names)]
    if not offers and patient is None:
        raise nothing_offered(study, name)
    if csv:
        require_new(csv.expanduser())
    with Bars("Cases") as bars:
        found = CaseList(
            site, patient, answers, lambda own, now: bars.advance_domain(own, now.activity, now.done, now.total)
        )
        for offered in offers:
            found.read(offered)
    for line in found.notes:
        note(line)
    rows = [asdict(case) for case in found.cases]
    approvals = [] if patient is None else found.approvals()
    if csv and rows:
        save_sheet(csv.expanduser(), rows, decimal_comma)
        note(f"Saved {len(rows):,} row(s) in {csv}.")
    if as_json:
        was_used = any(each.was_sent for each in approvals)
        about = {} if patient is None else {"was_used": was_used, "approvals": list(map(asdict, approvals))}
        print_json({**about, "cases": rows, "notes": found.notes})
        return
    if not (csv and rows):
        _print_cases(found.cases)
    if patient is not None:
        _print_approvals(patient, approvals)


def _print_cases(listed: list["ListedCase"]) -> None:
    columns: Columns[ListedCase] = {
        "Domain": lambda case: f"{case.study}/{case.domain}",
        "Row": lambda case: case.row,
        "Path": lambda case: case.path,
        "Patient": lambda case: case.patient,
        "Label": lambda case: case.label,
        "Use": lambda case: case.use,
        "Answer, or why not": _answer,
    }
    print_rows(listed, columns, as_json=False, if_none="No offered folder has such a row.")


def _answer(case: "ListedCase") -> str | None:
    if case.version is None:
        return case.why
    answer = "unfamiliar" if case.unfamiliar else f"{case.answer}, {case.probability:.0%}"
    return f"{answer} (version {case.version})"


def _print_approvals(patient: str, approvals: list["Participation"]) -> None:
    was_used = any(each.was_sent for each in approvals)
    say(f"The patient {patient} WAS used." if was_used else f"Nothing about a patient {patient} has left this site.")
    for each in approvals:
        sent = "Answers were sent." if each.was_sent else "Nothing was sent."
        since = "" if each.is_in_force else " That approval has since been withdrawn or replaced."
        say(f"  Approved {_PARTS[each.use]} in {each.study}, with {each.domain}. {sent}{since}")
