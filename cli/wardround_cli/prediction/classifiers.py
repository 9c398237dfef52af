"""What answers: a downloaded version on this machine, or a coordinator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from wardround.errors import InputError
from wardround.imaging.upload import for_upload
from wardround.protocol.labels import Label
from wardround.protocol.results import Prediction
from wardround.protocol.study import Study
from wardround.protocol.views import StudyView
from wardround.rest.access import connect
from wardround.rest.client import Client


class Classifier(Protocol):
    """`labels` has those of every answer so far. Any number of threads may call `predict`."""

    study: Study
    labels: Sequence[Label]

    def predict(self, sources: Mapping[str, Path], mask: Path | None, heat_map: bool) -> Prediction: ...


class _Offline:
    def __init__(self, folder: Path) -> None:
        from wardround.model.predictor import Predictor

        self._predictor = Predictor(folder)
        self.study = self._predictor.manifest.study.settings
        self.labels: Sequence[Label] = self._predictor.manifest.study.labels

    def predict(self, sources: Mapping[str, Path], mask: Path | None, heat_map: bool) -> Prediction:
        return self._predictor.predict(sources, mask, heat_map)


class _Online:
    def __init__(self, client: Client, name: str | None) -> None:
        found = client.study(name) if name else _only_study(client)
        self._client = client
        self.study = found.settings
        self.labels: Sequence[Label] = found.labels

    def predict(self, sources: Mapping[str, Path], mask: Path | None, heat_map: bool) -> Prediction:
        upload = for_upload(self.study, sources, mask)
        prediction = self._client.predict_upload(self.study.name, upload, heat_map=heat_map)
        # A version with a new class may be published in the middle of a run.
        if {score.label for score in prediction.classes} - {label.name for label in self.labels}:
            self.labels = self._client.labels(self.study.name)
        return prediction


@contextmanager
def offline(folder: Path, name: str | None) -> Iterator[Classifier]:
    classifier = _Offline(folder)
    if name not in (None, classifier.study.name):
        cause = f"{folder} holds a model of the study {classifier.study.name}, not of {name}."
        raise InputError("study_not_found", cause, "Name that study's folder with --model.")
    yield classifier


@contextmanager
def online(name: str | None, url: str | None, token: str | None, ca_file: Path | None) -> Iterator[Classifier]:
    with connect(url, token, ca_file) as client:
        yield _Online(client, name)


def _only_study(client: Client) -> StudyView:
    studies = client.studies()
    if not studies:
        raise InputError("study_not_found", "The coordinator has no study yet.", "Ask it to create one.")
    if len(studies) > 1:
        cause = f"The coordinator has several studies: {', '.join(study.name for study in studies)}."
        raise InputError("study_ambiguous", cause, "Name one with --study.")
    return studies[0]
