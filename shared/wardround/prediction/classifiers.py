"""What answers: a downloaded version on this machine, or a coordinator."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from wardround.cases.sources import CaseFiles
from wardround.errors import InputError
from wardround.imaging.upload import for_upload
from wardround.protocol.labels import Label
from wardround.protocol.results import Prediction
from wardround.protocol.study import Study
from wardround.protocol.views import StudyView
from wardround.rest.client import Client

if TYPE_CHECKING:
    from wardround.model.predictor import Predictor


class Classifier(Protocol):
    """Answers for one study. `labels` has those of every answer so far. Any number of threads may call `predict`."""

    study: Study
    labels: Sequence[Label]

    def predict(self, case: CaseFiles, sources: Mapping[str, Path], heat_map: bool) -> Prediction: ...


class Offline:
    """A downloaded version. `name` is the study that the caller expects it to be of."""

    def __init__(self, predictor: "Predictor", name: str | None = None) -> None:
        self._predictor = predictor
        self.study = predictor.manifest.study.settings
        self.labels: Sequence[Label] = predictor.manifest.study.labels
        if name not in (None, self.study.name):
            cause = f"The model is of the study {self.study.name}, not of {name}."
            raise InputError("study_not_found", cause, "Name that study's folder with --model.")

    def predict(self, case: CaseFiles, sources: Mapping[str, Path], heat_map: bool) -> Prediction:
        return self._predictor.predict(sources, case.mask, heat_map, case.rules)


class Online:
    """A coordinator's published version. Without a `name`, the coordinator must have one study."""

    def __init__(self, client: Client, name: str | None) -> None:
        found = client.study(name) if name else _only_study(client)
        self._client = client
        self.study = found.settings
        self.labels: Sequence[Label] = found.labels

    def predict(self, case: CaseFiles, sources: Mapping[str, Path], heat_map: bool) -> Prediction:
        upload = for_upload(self.study, sources, case.mask, case.rules)
        prediction = self._client.predict_upload(self.study.name, upload, heat_map=heat_map)
        # A version with a new class may be published in the middle of a run.
        if {score.label for score in prediction.classes} - {label.name for label in self.labels}:
            self.labels = self._client.labels(self.study.name)
        return prediction


def _only_study(client: Client) -> StudyView:
    studies = client.studies()
    if not studies:
        raise InputError("study_not_found", "The coordinator has no study yet.", "Ask it to create one.")
    if len(studies) > 1:
        cause = f"The coordinator has several studies: {', '.join(study.name for study in studies)}."
        raise InputError("study_ambiguous", cause, "Name one with --study.")
    return studies[0]
