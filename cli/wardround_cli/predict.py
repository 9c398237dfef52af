"""`wardround predict`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardround.errors import InputError
from wardround.rest.access import connect
from wardround_cli.coordinator.connection import CaFile, Token, Url
from wardround_cli.inspect import Pick, picks_of
from wardround_cli.terminal import AsJson, note

if TYPE_CHECKING:
    from wardround.prediction.classifiers import Classifier


def _output(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, **settings, rich_help_panel="Output (no file is ever overwritten)")


def _pacs(*names: str, **settings: Any) -> Any:
    panel = "PACS (sign in with WARDROUND_PACS_USER and _PASSWORD, or WARDROUND_PACS_TOKEN)"
    return typer.Option(*names, **settings, rich_help_panel=panel)


def predict(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Images, volumes, zips, folders, or pacs:STUDY_UID/SERIES_UID. Named inputs: INPUT=PATH.",
            show_default=False,
        ),
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(help="CSV or xlsx with a row for each case: a column for each input, and mask.")
    ] = None,
    study: Annotated[str | None, typer.Option(help="Needed when the coordinator has several.")] = None,
    mask: Annotated[list[Path] | None, typer.Option(help="One for each case, in the same order.")] = None,
    pick: Pick = None,
    model: Annotated[Path | None, typer.Option(help="Predict offline, with this downloaded version.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=32, show_default="8 images or 2 volumes", help="Cases at once.")
    ] = None,
    as_json: AsJson = False,
    csv: Annotated[Path | None, _output(metavar="FILE", help="Write a row for each case.")] = None,
    resume: Annotated[bool, _output("--resume", help="Keep the answers in the CSV, and do the rest.")] = False,
    decimal_comma: Annotated[bool, _output("--decimal-comma", help="Write 0,75 and semicolons in the CSV.")] = False,
    heat_maps: Annotated[Path | None, _output(metavar="DIR", help="Save a picture of what drove each answer.")] = None,
    fhir: Annotated[Path | None, _output(metavar="DIR", help="Save FHIR R4 DiagnosticReports.")] = None,
    dicom_sr: Annotated[Path | None, _output(metavar="DIR", help="Save DICOM structured reports.")] = None,
    store: Annotated[bool, _pacs("--store", help="Store each structured report in the PACS.")] = False,
    pacs_url: Annotated[str | None, _pacs(envvar="WARDROUND_PACS_URL", help="Its DICOMweb address.")] = None,
    pacs_ca_file: Annotated[Path | None, _pacs(envvar="WARDROUND_PACS_CA_FILE", help="Its authority (PEM).")] = None,
    url: Url = None,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Classify cases. Only pixels and geometry are uploaded: no file name and no identifying header."""
    if bool(paths) == bool(sheet) or (sheet and mask):
        cause = "The cases are given both in a sheet and in the command." if sheet else "No case is given."
        raise InputError("input_missing", cause, "Give either paths or --sheet.")
    if (resume or decimal_comma) and not csv:
        raise InputError("csv_missing", "--resume and --decimal-comma go with --csv.", "Give that too.")

    from wardround.cases.pacs import Pacs
    from wardround.cases.search import cases_from_arguments, cases_from_sheet
    from wardround.prediction.batch import Batch
    from wardround.prediction.outputs import Outputs
    from wardround.prediction.table import ResultTable
    from wardround_cli.answers import show_batch

    with _classifier(model, study, url, token, ca_file) as classifier:
        settings = classifier.study
        if sheet:
            found = cases_from_sheet(settings, sheet, picks_of(pick))
        else:
            found = cases_from_arguments(settings, paths or [], mask or [], picks_of(pick))
        for line in found.notes:
            note(line)
        pacs = Pacs(pacs_url, pacs_ca_file) if store or any(case.is_remote for case in found.cases) else None
        table = ResultTable(csv, settings.name, classifier.labels, resume, decimal_comma) if csv else None
        batch = Batch(classifier, pacs, Outputs(heat_maps, fhir, dicom_sr, pacs if store else None), jobs)
        status = show_batch(batch, found.cases, table, as_json)
    raise typer.Exit(status)


@contextmanager
def _classifier(
    model: Path | None, study: str | None, url: str | None, token: str | None, ca_file: Path | None
) -> Iterator["Classifier"]:
    from wardround.prediction.classifiers import Offline, Online

    if model:
        from wardround.model.predictor import Predictor

        yield Offline(Predictor(model), study)
    else:
        with connect(url, token, ca_file) as client:
            yield Online(client, study)
