"""What answers: a downloaded version on this machine, or a coordinator."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from wardround.errors import InputError, WardroundError
from wardround.imaging.upload import for_upload
from wardround.protocol.labels import Label
from wardround.protocol.results import Prediction
from wardround.protocol.study import Study
from wardround_cli.api import Api, Unreachable
from wardround_cli.coordinator.connection import connect, route

# A prediction changes nothing, so one whose connection drops is safe to send again.
_PAUSES_S = (1, 2, 4)

Message = TypeVar("Message", bound=BaseModel)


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
    def __init__(self, api: Api, name: str | None) -> None:
        found = api.get(route("studies", name)) if name else _only_study(api)
        self._api = api
        self.study = _understood(Study, found["settings"])
        self.labels: Sequence[Label] = [_understood(Label, label) for label in found["labels"]]

    def predict(self, sources: Mapping[str, Path], mask: Path | None, heat_map: bool) -> Prediction:
        upload = for_upload(self.study, sources, mask)
        answer = self._ask("POST", "predictions", files=upload.files, params={"heat_map": True} if heat_map else {})
        prediction = _understood(Prediction, {**answer, "notes": [*upload.notes, *answer["notes"]]})
        # A version with a new class may be published in the middle of a run.
        if {score.label for score in prediction.classes} - {label.name for label in self.labels}:
            self.labels = [_understood(Label, label) for label in self._ask("GET", "labels")]
        return prediction

    def _ask(self, method: str, what: str, **options: Any) -> Any:
        path = route("studies", self.study.name, what)
        for pause_s in _PAUSES_S:
            try:
                return self._api.request(method, path, **options)
            except Unreachable:
                time.sleep(pause_s)
        return self._api.request(method, path, **options)


@contextmanager
def offline(folder: Path, name: str | None) -> Iterator[Classifier]:
    classifier = _Offline(folder)
    if name not in (None, classifier.study.name):
        cause = f"{folder} holds a model of the study {classifier.study.name}, not of {name}."
        raise InputError("study_not_found", cause, "Name that study's folder with --model.")
    yield classifier


@contextmanager
def online(name: str | None, url: str | None, token: str | None, ca_file: Path | None) -> Iterator[Classifier]:
    with connect(url, token, ca_file) as api:
        yield _Online(api, name)


def _only_study(api: Api) -> dict[str, Any]:
    studies = api.get(route("studies"))
    if not studies:
        raise InputError("study_not_found", "The coordinator has no study yet.", "Ask it to create one.")
    if len(studies) > 1:
        cause = f"The coordinator has several studies: {', '.join(study['name'] for study in studies)}."
        raise InputError("study_ambiguous", cause, "Name one with --study.")
    return studies[0]


def _understood(kind: type[Message], content: object) -> Message:
    try:
        return kind.model_validate(content)
    except ValidationError:
        cause = f"The coordinator sent a {kind.__name__.lower()} that this release cannot read."
        raise WardroundError("protocol_mismatch", cause, "Install the coordinator's release.") from None
