"""`wardround site check`: accounts for every row and file of a labelled folder."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError, WardroundError
from wardround.files import write_atomically
from wardround_cli.site.options import DEFAULT_STATE, State
from wardround_cli.terminal import AsJson, note, print_json, print_table, say

if TYPE_CHECKING:
    from wardround.cases.rows import Problem
    from wardround.protocol.study import Study
    from wardround_client.dataset.review import Review
    from wardround_client.state import SiteState

SHOWN_PER_KIND = 10
_SPLITS = ("train", "val", "test")


def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A label sheet and images, or class folders.")],
    study: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|NAME",
            help="A study file, or the name of a study at the coordinator.",
            show_default="study.toml in DIR or its parent",
        ),
    ] = None,
    contact_sheet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to save the PNG. Default: in the state folder.")
    ] = None,
    state: State = DEFAULT_STATE,
    as_json: AsJson = False,
) -> None:
    """Account for every row and file of a labelled folder. Exits with 0 when a round can use it."""
    state = state.expanduser()
    if contact_sheet and contact_sheet.suffix.lower() != ".png":
        raise typer.BadParameter("The name must end in .png.", param_hint="--contact-sheet")
    try:
        found = _review(folder, study, state)
        picture = _save_contact_sheet(found, contact_sheet or state / "checks" / f"{folder.resolve().name}.png")
    except WardroundError as error:
        if as_json:
            print_json({"ok": False, "usable": 0, "classes": {}, "problems": [_as_problem(error)]})
        raise
    if as_json:
        print_json(_summary(found, picture))
    else:
        _print(found, picture)
    if found.refusal:
        raise found.refusal


def _study(folder: Path, given: str | None, site: "SiteState") -> "Study":
    from wardround.protocol.study import read_study
    from wardround_cli.simulation.data_folder import default_study, find_study_file

    if given is None:
        beside = find_study_file(folder, Path(os.path.normpath(folder.absolute())).parent)
        if beside:
            return read_study(beside)
        study, defaults = default_study(folder, folder)
        note(defaults)
        return study
    if os.path.isfile(given) or "/" in given or given.lower().endswith(".toml"):  # noqa: PTH113 (it never raises)
        return read_study(Path(given))
    if not site.has_joined():
        cause = f"There is no file {given}, and {site.root} holds no site that could ask for a study of that name."
        raise InputError("study_missing", cause, "Name a study file, or run `wardround site join` first.")
    from wardround_client.coordinator import fetch_study

    return fetch_study(site, given).as_declared()


def _review(folder: Path, given: str | None, state: Path) -> "Review":
    from wardround_cli.bars import Bars
    from wardround_client.dataset.review import review
    from wardround_client.history import history_of
    from wardround_client.state import SiteState

    site = SiteState(state)
    study = _study(folder, given, site)
    with suppress(OSError):  # The cache says why it cannot be written.
        state.mkdir(mode=0o700, parents=True)
    with Bars("Check") as bars:
        on_progress = partial(bars.advance_domain, folder.resolve().name, "reading")
        return review(folder, study, state / "cache", on_progress, history_of(site))


def _save_contact_sheet(found: "Review", path: Path) -> Path | None:
    from wardround_client.dataset.review import contact_sheet

    if not found.domain.cases:
        return None
    try:
        write_atomically(path, contact_sheet(found.domain, found.names, found.listing.study))
    except OSError as error:
        cause = f"Cannot write {path}: {error.strerror}."
        raise InputError("file_unwritable", cause, "Name another file with --contact-sheet.") from None
    return path


def _summary(found: "Review", picture: Path | None) -> dict[str, Any]:
    cases, sheet, counts = found.domain.cases, found.listing.sheet, found.counts
    return {
        "ok": found.refusal is None,
        "usable": len(cases),
        "left_out": found.domain.left_out,
        "patients": len({case.patient for case in cases}),
        "classes": {name: splits.total() for name, splits in counts.items()},
        "splits": {split: sum(splits[split] for splits in counts.values()) for split in _SPLITS},
        "digest": found.domain.digest,
        "sheet": sheet and sheet.path.name,
        "columns": sheet.columns if sheet else {},
        "contact_sheet": picture and str(picture),
        "problems": [*map(asdict, found.problems), *([_as_problem(found.refusal)] if found.refusal else [])],
    }


def _as_problem(error: WardroundError) -> dict[str, Any]:
    from wardround.cases.rows import Problem

    return asdict(Problem(error.code, None, None, error.cause, error.remedy))


def _print(found: "Review", picture: Path | None) -> None:
    sheet, domain = found.listing.sheet, found.domain
    if sheet:
        columns = ", ".join(f'{role} from "{name}"' for role, name in sheet.columns.items())
        patterns = "".join(f', {role} as "{pattern}"' for role, pattern in sheet.patterns.items())
        say(f"Read {sheet.path.name}: {columns}{patterns}.")
    else:
        say("Read one folder per class.")
    if sheet and "split" not in sheet.columns:
        share = found.listing.settings.test_share
        say(f"It has no split column, so about {share:.0%} of each class's patients are held out for testing.")
    _print_problems(found.problems)
    if domain.cases:
        say("")
        rows = [(name, *(splits[split] for split in _SPLITS)) for name, splits in found.counts.items()]
        print_table(["label", *_SPLITS], rows)
    say("")
    patients = len({case.patient for case in domain.cases})
    say(f"Usable: {len(domain.cases)} cases of {patients} patients. Left out: {domain.left_out}.")
    if picture:
        say(f"What the model will see: {picture}")


def _print_problems(problems: list["Problem"]) -> None:
    for kind, count in Counter(problem.kind for problem in problems).items():
        group = [problem for problem in problems if problem.kind == kind]
        left_out = sum(problem.left_out for problem in group)
        say("")
        say(f"{kind.replace('_', ' ').capitalize()}: {count}" + (f" (left out: {left_out})" if left_out else ""))
        for problem in group[:SHOWN_PER_KIND]:
            say(f"  {problem.located}")
        if count > SHOWN_PER_KIND:
            say(f"  ... and {count - SHOWN_PER_KIND} more; --json lists them all.")
        for remedy in dict.fromkeys(problem.remedy for problem in group[:SHOWN_PER_KIND]):
            say(f"  To do: {remedy}")
