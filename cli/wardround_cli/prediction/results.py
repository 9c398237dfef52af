"""What became of one case, and how it is shown."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wardround.errors import WardroundError
from wardround.protocol.results import Prediction
from wardround.reports.wording import UNFAMILIAR, percent
from wardround_cli.prediction.sources import Case
from wardround_cli.terminal import note, say

NOT_TRIED = "not_tried"
_CLASSES_SHOWN = 3


@dataclass
class Result:
    """It has a `prediction` and an `error` when a report failed. `stored_uid` is the report's in the PACS."""

    case: Case
    prediction: Prediction | None = None
    error: WardroundError | None = None
    files: list[Path] = field(default_factory=list)
    stored_uid: str | None = None

    @property
    def status(self) -> str:
        if self.prediction:
            return "unfamiliar" if self.prediction.unfamiliar else "answered"
        return NOT_TRIED if self.error and self.error.code == NOT_TRIED else "failed"

    def as_json(self) -> dict[str, Any]:
        answer = self.prediction.model_dump(mode="json") if self.prediction else {}
        error = vars(self.error) if self.error else None
        more = {"files": list(map(str, self.files)), "stored_uid": self.stored_uid, "error": error}
        return {"path": self.case.name, **answer, **{name: value for name, value in more.items() if value}}


def print_answer(result: Result) -> None:
    if not (prediction := result.prediction):
        return
    model = f"{prediction.study} version {prediction.model_version}"
    if prediction.label is None:
        say(f"{result.case.name}: {UNFAMILIAR} ({model})")
    else:
        shown = prediction.classes[: max(_CLASSES_SHOWN, len(prediction.label_set))]
        likeliest = ", ".join(f"{score.label} {percent(score.probability)}" for score in shown)
        say(f"{result.case.name}: {prediction.label} ({likeliest}; {model})")
        say(f"  Label set: {_label_set(prediction)}")
    stored = [result.stored_uid] if result.stored_uid else []
    details = {"Warning": prediction.warnings, "Note": prediction.notes, "Saved": result.files, "Stored": stored}
    for heading, lines in details.items():
        for line in lines:
            say(f"  {heading}: {line}")


def print_failure(result: Result) -> None:
    if result.error and result.status != NOT_TRIED:
        note(f"{result.case.name}: {'not all was saved' if result.prediction else 'no answer'}. {result.error}")


def _label_set(prediction: Prediction) -> str:
    return ", ".join(
        f"{score.label} ({score.patients:,} patients at {score.sites} site{'s' * (score.sites != 1)})"
        for score in prediction.classes
        if score.label in prediction.label_set
    )
