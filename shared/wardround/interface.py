"""For programmers: `wardround.load(folder).predict(path)`. Nothing heavy is imported until it is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wardround.errors import InputError
from wardround.files import StrPath

if TYPE_CHECKING:
    from pydicom import Dataset

    from wardround.prediction.result import Result
    from wardround.protocol.results import Prediction
    from wardround.protocol.study import Study

Inputs = StrPath | Mapping[str, StrPath]


def load(folder: StrPath) -> "Model":
    """The model version that `wardround model download` saved in `folder`."""
    return Model(folder)


class Model:
    """One version of a study's model. Any number of threads may use it at once."""

    def __init__(self, folder: StrPath) -> None:
        from wardround.model.predictor import Predictor

        self._predictor = Predictor(Path(folder).expanduser())
        manifest = self._predictor.manifest
        self._state = manifest.study
        self.study: str = manifest.study.settings.name
        self.version: int = manifest.version
        self.inputs: tuple[str, ...] = manifest.study.settings.inputs
        self.takes_mask: bool = manifest.study.settings.mask
        self.labels: tuple[str, ...] = tuple(self._state.labels[each.label_id].name for each in manifest.trust.support)

    def __repr__(self) -> str:
        return f"<wardround.Model: {self.study} version {self.version}>"

    def predict(self, inputs: Inputs, *, mask: StrPath | None = None, heat_map: bool = False) -> "Prediction":
        """`inputs` is one case: a file, a zip or a series' folder, or one of those for each named input."""
        sources = sources_of(self._state.settings, inputs)
        return self._predictor.predict(sources, None if mask is None else Path(mask), heat_map)

    def predict_many(self, cases: StrPath, *, jobs: int | None = None) -> list["Result"]:
        """A result for each case of a folder or a sheet, in order. A case that fails has an `error`."""
        from wardround.prediction.batch import predict_many
        from wardround.prediction.classifiers import Offline

        return predict_many(Offline(self._predictor), Path(cases).expanduser(), jobs)

    def fhir_report(self, prediction: "Prediction", inputs: Inputs | None = None) -> dict[str, Any]:
        """A FHIR R4 DiagnosticReport. With the DICOM `inputs` of `prediction`, it names their patient."""
        from wardround.reports.fhir import diagnostic_report

        return diagnostic_report(prediction, self._state.labels, [] if inputs is None else self._origin(inputs))

    def dicom_report(self, prediction: "Prediction", inputs: Inputs) -> "Dataset":
        """A structured report in the examination of the DICOM `inputs` of `prediction`."""
        from wardround.reports.structured import structured_report

        return structured_report(prediction, self._state.labels, self._origin(inputs))

    def _origin(self, inputs: Inputs) -> list["Dataset"]:
        from wardround.reports.origin import read_origin

        return read_origin(self._state.settings, sources_of(self._state.settings, inputs))


def sources_of(study: "Study", inputs: Inputs) -> dict[str, Path]:
    """A case's path for each input of `study`."""
    named = inputs.items() if isinstance(inputs, Mapping) else [(study.inputs[0], inputs)]
    if sorted(name.lower() for name, _ in named) != sorted(study.inputs):
        example = ", ".join(f'"{name}": PATH' for name in study.inputs)
        cause = f"The study {study.name} takes the input(s) {', '.join(study.inputs)}."
        raise InputError("wrong_inputs", cause, f"Give a case as {{{example}}}.")
    return {name.lower(): Path(path) for name, path in named}
