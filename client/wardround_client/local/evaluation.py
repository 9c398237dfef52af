"""How a model fares on labelled folders: its figures, their plots, and a sheet of the cases."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from wardround.cases.rows import Split
from wardround.errors import InputError
from wardround.evaluation.groups import in_groups
from wardround.evaluation.performance import Answered, Estimates, Performance
from wardround.evaluation.plots import calibration_plot, roc_plot
from wardround.model.predictor import Predictor
from wardround.model.version import read_manifest
from wardround.prediction.table import Cell, sheet_of
from wardround.protocol.labels import label_key
from wardround.protocol.results import Manifest, Prediction
from wardround_client.dataset.domain import Case
from wardround_client.local.folders import LabelledFolder, OnProgress, predictions, read_folder
from wardround_client.state import SiteState

# A plot with more curves than this cannot be read.
_CURVES = 12


@dataclass(frozen=True)
class Question:
    """The cases of some `folders`, or of one `split` of them, and the `columns` by which to tell them apart."""

    folders: Sequence[Path]
    positive: str | None = None
    columns: Sequence[str] = ()
    split: Split | None = None


@dataclass(frozen=True)
class FolderEvaluation:
    """`groups` has, for each column, which of the cases [cases] are in each of its groups."""

    manifest: Manifest
    folders: Sequence[LabelledFolder]
    predictions: Sequence[Prediction]
    positive: int | None
    groups: Mapping[str, Mapping[str, np.ndarray]]

    @classmethod
    def make(cls, model: Path, question: Question, site: SiteState, on_progress: OnProgress) -> Self:
        """Finds every fault of the question before the first case is answered."""
        manifest = read_manifest(model)
        positive = None if question.positive is None else _label_id(manifest, question.positive)
        bands = {each.column: each for each in manifest.study.settings.subgroups}
        columns = list({label_key(name): name for name in (*question.columns, *bands)}.values())
        paths = {path.resolve(): path for path in question.folders}.values()
        folders = [read_folder(path, manifest, site, question.split, columns, on_progress) for path in paths]
        groups = _own_groups(folders)
        for column in columns:
            cells = [cell for folder in folders for cell in folder.domain.column(column, folder.cases)]
            if any(cells):
                groups[column] = in_groups(column, cells, bands.get(column))
            elif label_key(column) in map(label_key, question.columns) and label_key(column) not in groups:
                sheet = folders[0].listing.sheet
                found = f"The sheet has {sheet.titles}." if sheet else "Class folders have no columns."
                cause = f'No case has a value in a column "{column}". {found}'
                raise InputError("column_missing", cause, "Name a column of the label sheet with --by.")
        predictor = Predictor(model)
        answers = [each for folder in folders for each in predictions(predictor, folder, on_progress)]
        return cls(manifest, folders, answers, positive, groups)

    @cached_property
    def names(self) -> list[str]:
        return [label.name for label in self.manifest.study.labels]

    @cached_property
    def cases(self) -> list[tuple[LabelledFolder, Case]]:
        return [(folder, case) for folder in self.folders for case in folder.cases]

    @cached_property
    def answered(self) -> Answered:
        patients: dict[tuple[Path, str], int] = {}
        given = [{score.label: score.probability for score in each.classes} for each in self.predictions]
        return Answered(
            truths=np.array([case.label for _, case in self.cases]),
            patients=np.array([patients.setdefault((f.path, case.patient), len(patients)) for f, case in self.cases]),
            probabilities=np.array([[each.get(name, 0.0) for name in self.names] for each in given]),
            unfamiliar=np.array([each.unfamiliar for each in self.predictions]),
        )

    @cached_property
    def flags(self) -> dict[int, np.ndarray]:
        """By label id, the cases [cases] that its operating point flags."""
        points = [point.label_id for point in self.manifest.trust.operating_points if point.threshold is not None]
        return {label: np.array([self.names[label] in each.flagged for each in self.predictions]) for label in points}

    @property
    def doubts(self) -> list[str]:
        """What would make the figures mislead."""
        doubts = []
        for folder in self.folders:
            if folder.may_have_taught:
                doubts.append(
                    f"{folder.path} has rows outside its test split. If the model has learnt from them, they make "
                    "the figures too good, and those of `--split test` are the ones to cite."
                )
            if not all(case.patient_id for case in folder.cases):
                doubts.append(
                    f"Some cases in {folder.path} have no patient id. If a patient has several, the intervals are "
                    "too narrow."
                )
        tested = {self.names[label] for label in self.answered.classes}
        for name in tested.intersection(self.manifest.not_learnt):
            doubts.append(f"This version has not learnt {name}, so all such cases count as wrong.")
        return doubts

    @cached_property
    def overall(self) -> Performance:
        return self._figures(np.ones(len(self.cases), bool))

    @cached_property
    def by(self) -> dict[str, dict[str, Performance]]:
        return {
            column: {name: self._figures(chosen) for name, chosen in groups.items()}
            for column, groups in self.groups.items()
        }

    @cached_property
    def classes(self) -> dict[str, Performance]:
        """Each against the rest, where the answer is the likeliest class."""
        answers = self.answered.answers
        return {self.names[label]: self._of_class(label, answers == label) for label in self.answered.classes}

    @cached_property
    def operating_points(self) -> dict[str, Performance]:
        return {self.names[label]: self._of_class(label, flagged) for label, flagged in self.flags.items()}

    @cached_property
    def confusion(self) -> tuple[list[str], np.ndarray]:
        """The labels that a case has or got, and [true, answer] among them, with "unfamiliar" as the last answer."""
        counts = self.answered.confusion
        used = np.flatnonzero(counts.sum(axis=1) + counts.sum(axis=0)[:-1]).tolist()
        return [self.names[label] for label in used], counts[np.ix_(used, [*used, -1])]

    def as_json(self) -> dict[str, Any]:
        labels, counts = self.confusion
        calibration = self.answered.calibration(self.positive)
        return {
            "study": self.manifest.study.settings.name,
            "model_version": self.manifest.version,
            "positive": None if self.positive is None else self.names[self.positive],
            **self.overall.as_json(),
            "left_out": sum(problem.left_out for folder in self.folders for problem in folder.problems),
            "calibration": calibration and {"error": 100 * calibration.error, "brier": calibration.brier},
            "classes": _as_json(self.classes),
            "operating_points": _as_json(self.operating_points),
            "confusion": {"labels": labels, "counts": counts.tolist()},
            "warnings": self.doubts,
            "by": {column: _as_json(groups) for column, groups in self.by.items()},
        }

    def plots(self) -> dict[str, str]:
        """SVG, by a file's name."""
        answered = self.answered
        shown = answered.classes if self.positive is None else [self.positive]
        commonest = sorted(shown, key=lambda label: -int((answered.truths == label).sum()))[:_CURVES]
        curves = {self.names[label]: answered.score_counts(label) for label in sorted(commonest)}
        plots = {"roc.svg": roc_plot("ROC, each class against the rest", curves, self._marks(list(curves)))}
        calibration = answered.calibration(self.positive)
        if calibration:
            name = "The answer given" if self.positive is None else self.names[self.positive]
            plots["calibration.svg"] = calibration_plot("Calibration", {name: calibration})
        if self.positive is not None:
            for number, (column, groups) in enumerate(self.groups.items(), start=1):
                largest = sorted(groups, key=lambda name: -int(groups[name].sum()))[:_CURVES]
                curves = {
                    name: answered.where(groups[name]).score_counts(self.positive) for name in groups if name in largest
                }
                plots[f"roc-by-{number}.svg"] = roc_plot(f"{self.names[self.positive]}, by {column}", curves)
        return plots

    def sheet(self, decimal_comma: bool) -> bytes:
        """The mistakes, from the surest down; then the unfamiliar; then the right answers, from the least sure up."""
        answered = self.answered
        confidence = answered.probabilities.max(axis=1)
        surprise = np.where(answered.unfamiliar, 0, np.where(answered.is_right, -confidence, confidence))
        cells: dict[int, dict[str, Cell]] = defaultdict(dict)
        for column, groups in self.groups.items():
            for name, chosen in groups.items():
                for index in np.flatnonzero(chosen).tolist():
                    cells[index][f"by {column}"] = name
        order = np.argsort(-surprise, kind="stable").tolist()
        return sheet_of([self._row(index) | cells[index] for index in order], decimal_comma)

    def _figures(self, chosen: np.ndarray) -> Performance:
        answered = self.answered.where(chosen)
        estimates = answered.headlines(self.positive)
        if self.positive is not None:
            flagged = self.flags.get(self.positive, self.answered.answers == self.positive)
            estimates |= answered.detection(self.positive, flagged[chosen])
        estimates["label_set_coverage"] = answered.share(self._is_covered[chosen])
        estimates["unfamiliar"] = answered.share(answered.unfamiliar)
        return Performance.of(answered, estimates)

    def _of_class(self, label: int, flagged: np.ndarray) -> Performance:
        answered = self.answered
        has_it = answered.truths == label
        estimates: Estimates = {"auc": answered.auc([label]), **answered.detection(label, flagged)}
        estimates["label_set_coverage"] = answered.share(self._is_covered, has_it)
        return Performance.of(answered.where(has_it), estimates)

    @cached_property
    def _is_covered(self) -> np.ndarray:
        pairs = zip(self.cases, self.predictions, strict=True)
        return np.array([self.names[case.label] in prediction.label_set for (_, case), prediction in pairs])

    def _marks(self, names: Sequence[str]) -> dict[str, tuple[float, float]]:
        marks = {}
        for name, figures in self.operating_points.items():
            sensitivity, specificity = figures.estimates["sensitivity"], figures.estimates["specificity"]
            if name in names and sensitivity and specificity:
                marks[f"The operating point of {name}"] = sensitivity.value, specificity.value
        return marks

    def _row(self, index: int) -> dict[str, Cell]:
        (folder, case), prediction = self.cases[index], self.predictions[index]
        label = self.names[case.label]
        outcome = "unfamiliar" if prediction.unfamiliar else "right" if prediction.label == label else "wrong"
        probabilities = zip(self.names, self.answered.probabilities[index].tolist(), strict=True)
        return {
            "outcome": outcome,
            "folder": folder.name,
            "row": case.row,
            "path": case.path,
            "patient": case.patient_id,
            "label": label,
            "answer": prediction.label,
            "probability": None if prediction.unfamiliar else prediction.classes[0].probability,
            "label_set": " | ".join(prediction.label_set),
            "flagged": " | ".join(prediction.flagged),
            **{f"p({name})": probability for name, probability in probabilities},
        }


def _label_id(manifest: Manifest, name: str) -> int:
    learnt = [manifest.study.labels[support.label_id] for support in manifest.trust.support]
    for label in learnt:
        if label_key(name) in label.keys:
            return label.id
    cause = f'The model has not learnt a label "{name}". It knows {", ".join(label.name for label in learnt)}.'
    raise InputError("unknown_label", cause, "Name one of these with --positive.")


def _own_groups(folders: Sequence[LabelledFolder]) -> dict[str, dict[str, np.ndarray]]:
    """Those that need no column: by folder, and by split where training cases would flatter the model."""
    groups = {}
    if len(folders) > 1:
        owners = np.array([str(folder.path) for folder in folders for _ in folder.cases])
        groups["folder"] = {str(folder.path): owners == str(folder.path) for folder in folders}
    if any(folder.may_have_taught for folder in folders):
        splits = [case.split if folder.may_have_taught else "test" for folder in folders for case in folder.cases]
        groups["split"] = in_groups("split", splits)
    return groups


def _as_json(figures: Mapping[str, Performance]) -> dict[str, Any]:
    return {name: each.as_json() for name, each in figures.items()}
