"""`wardround evaluate`."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardround_cli.site.options import DEFAULT_STATE, DecimalComma, State
from wardround_cli.terminal import AsJson, in_words, note, print_json, print_table, say

if TYPE_CHECKING:
    from wardround.evaluation.performance import Performance
    from wardround_client.local.evaluation import FolderEvaluation

_PROBLEMS_SHOWN = 5
_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "PPV",
    "negative_predictive_value": "NPV",
    "label_set_coverage": "Label set holds the truth",
    "unfamiliar": "Called unfamiliar",
}
_OF_A_CLASS = ("auc", "sensitivity", "specificity", "positive_predictive_value", "negative_predictive_value")
_OF_A_GROUP = ("accuracy", "balanced_accuracy", "auc")
_OF_A_GROUP_WITH_A_POSITIVE = ("accuracy", "auc", "sensitivity", "specificity")


class Split(StrEnum):
    train = "train"
    val = "val"
    test = "test"


def evaluate(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Labelled folders. Several are pooled.")],
    model: Annotated[Path, typer.Option(help="The folder of a model version.")],
    positive: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The class whose AUC, sensitivity and specificity lead.")
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also by this column of the sheet; repeatable.")
    ] = None,
    split: Annotated[Split | None, typer.Option(show_default="all rows", help="Only the rows of this split.")] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="DIR", show_default="in the state folder", help="A new folder for the plots and cases."),
    ] = None,
    decimal_comma: DecimalComma = False,
    state: State = DEFAULT_STATE,
    as_json: AsJson = False,
) -> None:
    """Judge a model on labelled cases, on this machine: AUC, sensitivity, calibration, and its mistakes."""
    from wardround_cli.bars import Bars
    from wardround_client.local.evaluation import FolderEvaluation, Question
    from wardround_client.local.saving import folder_for, save
    from wardround_client.state import SiteState

    site = SiteState(state)
    question = Question(folders, positive, by or (), split.value if split else None)
    folder = folder_for(question, site, to)
    with Bars("Evaluation") as bars:
        evaluation = FolderEvaluation.make(model.expanduser(), question, site, bars.advance_domain)
    files = save(evaluation, folder, decimal_comma)
    _note_doubts(evaluation)
    if as_json:
        print_json(evaluation.as_json() | {"files": list(map(str, files))})
    else:
        _print(evaluation)
        say("")
        say(f"Saved in {folder}: {', '.join(file.name for file in files)}")


def _note_doubts(evaluation: "FolderEvaluation") -> None:
    for folder in evaluation.folders:
        if folder.problems:
            note(f"{folder.path}: {len(folder.problems):,} row(s) are left out. `wardround site check` lists all.")
        for problem in folder.problems[:_PROBLEMS_SHOWN]:
            note(f"  {problem.located}")
    for doubt in evaluation.doubts:
        note(doubt)


def _print(evaluation: "FolderEvaluation") -> None:
    manifest, overall, positive = evaluation.manifest, evaluation.overall, evaluation.positive
    say(
        f"Version {manifest.version} of {manifest.study.settings.name}, on {overall.cases:,} cases of "
        f"{overall.patients:,} patients. In brackets are 95% intervals, by patient."
    )
    if positive is not None:
        rule = "its operating point flags it" if positive in evaluation.flags else "that is its likeliest class"
        say(f"The positive class is {evaluation.names[positive]}, and a case counts as that where {rule}.")
    rows = [[_TITLES[name], in_words(name, estimate)] for name, estimate in overall.estimates.items()]
    calibration = evaluation.answered.calibration(positive)
    if calibration:
        rows += [["Calibration error", f"{calibration.error:.1%}"], ["Brier score", f"{calibration.brier:.3f}"]]
    say("")
    print_table(["All cases", ""], rows)
    _print_figures("Class, as the likeliest", evaluation.classes, _OF_A_CLASS)
    _print_figures("Operating point", evaluation.operating_points, _OF_A_CLASS[1:])
    for column, groups in evaluation.by.items():
        _print_figures(f"By {column}", groups, _OF_A_GROUP if positive is None else _OF_A_GROUP_WITH_A_POSITIVE)
    labels, counts = evaluation.confusion
    say("")
    rows = [[label, *row] for label, row in zip(labels, counts.tolist(), strict=True) if any(row)]
    print_table(["True, and answered", *labels, "unfamiliar"], rows)


def _print_figures(title: str, figures: Mapping[str, "Performance"], shown: tuple[str, ...]) -> None:
    rows = [
        [name, each.cases, *(in_words(figure, each.estimates[figure]) for figure in shown)]
        for name, each in figures.items()
    ]
    if rows:
        say("")
        print_table([title, "Cases", *(_TITLES[figure] for figure in shown)], rows)
