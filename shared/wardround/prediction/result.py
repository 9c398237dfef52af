"""What became of one case."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from wardround.cases.sources import CaseFiles
from wardround.errors import WardroundError
from wardround.protocol.results import Prediction

NOT_TRIED = "not_tried"


@dataclass
class Result:
    """One case's answer, or the reason why it has none.

    It has a `prediction` and an `error` when a report failed. `stored_uid` is the report's in the PACS.
    """

    case: CaseFiles
    prediction: Prediction | None = None
    error: WardroundError | None = None
    files: list[Path] = field(default_factory=list)
    stored_uid: str | None = None

    @property
    def path(self) -> str:
        """The case, as it was given or found."""
        return self.case.name

    @property
    def status(self) -> Literal["answered", "unfamiliar", "failed", "not_tried"]:
        if self.prediction:
            return "unfamiliar" if self.prediction.unfamiliar else "answered"
        return "not_tried" if self.error and self.error.code == NOT_TRIED else "failed"

    def as_json(self) -> dict[str, Any]:
        answer = self.prediction.model_dump(mode="json") if self.prediction else {}
        error = vars(self.error) if self.error else None
        more = {"files": list(map(str, self.files)), "stored_uid": self.stored_uid, "error": error}
        return {"path": self.path, **answer, **{name: value for name, value in more.items() if value}}
