"""For programmers: `wardround.load(folder).predict(path)`. Nothing heavy is imported until it is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wardround.errors import InputError
from wardround.files import StrPath

if TYPE_CHECKING:
    import numpy as np
    from pydicom import Dataset

    from wardround.imaging.series_rules import SeriesRule
    from wardround.prediction.result import Result
    from wardround.protocol.results import Prediction
    from wardround.protocol.study import Study

Inputs = StrPath | Mapping[str, StrPath]
Picks = Mapping[str, object]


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

    def predict(
        self, inputs: Inputs, *, mask: StrPath | None = None, heat_map: bool = False, pick: Picks | None = None
    ) -> "Prediction":
        """`inputs` is one case: a file, a zip or a series' folder, or one of those for each named input.

        `pick` holds series rules, such as {"b_value": 800}, {"t2.description": "tse"} or {"segment": "GTV"}.
        """
        sources = sources_of(self._state.settings, inputs)
        return self._predictor.predict(
            sources, None if mask is None else Path(mask), heat_map, rules_of(self._state.settings, pick)
        )

    def prepare(self, inputs: Inputs, *, mask: StrPath | None = None, pick: Picks | None = None) -> "np.ndarray":
        """One case's pixels as an exported model takes them: uint8 [1, inputs, views, 3, size, size]."""
        from wardround.imaging.prepare import prepare_case

        study = self._state.settings
        mask_path = None if mask is None else Path(mask)
        return prepare_case(study, sources_of(study, inputs), mask_path, rules_of(study, pick)).pixels[None]

    def predict_many(self, cases: StrPath, *, jobs: int | None = None, pick: Picks | None = None) -> list["Result"]:
        """A result for each case of a folder or a sheet, in order. A case that fails has an `error`."""
        from wardround.prediction.batch import predict_many
        from wardround.prediction.classifiers import Offline

        return predict_many(Offline(self._predictor), Path(cases).expanduser(), pick or {}, jobs)

    def fhir_report(
        self, prediction: "Prediction", inputs: Inputs | None = None, *, pick: Picks | None = None
    ) -> dict[str, Any]:
        """A FHIR R4 DiagnosticReport. With the DICOM `inputs` of `prediction`, it names their patient."""
        from wardround.reports.fhir import diagnostic_report

        return diagnostic_report(prediction, self._state.labels, [] if inputs is None else self._origin(inputs, pick))

    def dicom_report(self, prediction: "Prediction", inputs: Inputs, *, pick: Picks | None = None) -> "Dataset":
        """A structured report in the examination of the DICOM `inputs` of `prediction`."""
        from wardround.reports.structured import structured_report

        return structured_report(prediction, self._state.labels, self._origin(inputs, pick))

    def _origin(self, inputs: Inputs, pick: Picks | None) -> list["Dataset"]:
        from wardround.reports.origin import read_origin

        study = self._state.settings
        return read_origin(study, sources_of(study, inputs), rules_of(study, pick))


def sources_of(study: "Study", inputs: Inputs) -> dict[str, Path]:
    """A case's path for each input of `study`."""
    named = inputs.items() if isinstance(inputs, Mapping) else [(study.inputs[0], inputs)]
    if sorted(name.lower() for name, _ in named) != sorted(study.inputs):
        example = ", ".join(f'"{name}": PATH' for name in study.inputs)
        cause = f"The study {study.name} takes the input(s) {', '.join(study.inputs)}."
        raise InputError("wrong_inputs", cause, f"Give a case as {{{example}}}.")
    return {name.lower(): Path(path) for name, path in named}


def rules_of(study: "Study", pick: Picks | None) -> dict[str, "SeriesRule"]:
    from wardround.imaging.series_rules import with_picks

    return with_picks({}, study.inputs, pick or {})
