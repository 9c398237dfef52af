"""`wardround.load`, and what starting a command may cost."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wardround as library
from tests.imaging.writers import PATIENT, dicom_image, write_dicom
from tests.reports.samples import examined, finding


def test_a_path_in_any_form_gets_a_typed_answer(model, pictures):
    loaded = library.load(str(model))
    assert (loaded.study, loaded.version, loaded.labels, loaded.inputs) == ("colours", 1, ("red", "green"), ("path",))
    answer = loaded.predict(pictures[0])
    assert isinstance(answer, library.Prediction) and (answer.label, answer.heat_map) == ("red", None)
    assert loaded.predict(Path(pictures[0])) == loaded.predict({"Path": pictures[0]}) == answer
    assert np.max(loaded.predict(pictures[0], heat_map=True).heat_map[0].heat) == 1


def test_a_folder_or_a_sheet_gets_typed_results_here_or_from_a_coordinator(model, network, pictures, caplog):
    Path("in/3.png").write_text("no image")
    Path("in/notes.txt").write_text("no image")
    Path("cases.csv").write_text("\n".join(["file", *pictures]))
    with library.connect() as coordinator:
        runs = [library.load(model).predict_many("in"), coordinator.predict_many("colours", "cases.csv", jobs=2)]
    for results in runs:
        assert [result.path for result in results] == pictures and isinstance(results[0], library.Result)
        assert [result.prediction.label for result in results[:3]] == ["red", "green", "red"]
        assert (results[3].status, results[3].error.code) == ("failed", "not_an_image")
    assert "notes.txt" in caplog.text and len(network.uploads) == 11


def test_reports_come_from_the_same_interface(model, pictures):
    path = write_dicom(Path("a.dcm"), examined(dicom_image(np.asarray(Image.open(pictures[1])), photometric="RGB")))
    loaded = library.load(model)
    answer = loaded.predict(path)
    assert finding(loaded.dicom_report(answer, path)).meaning == "green"
    assert loaded.fhir_report(answer, path)["subject"]["identifier"]["value"] == PATIENT
    assert "subject" not in loaded.fhir_report(answer)


def test_mistakes_have_a_code_and_a_remedy(model, pictures):
    def code(call):
        with pytest.raises(library.InputError) as raised:
            call()
        return raised.value.code

    loaded = library.load(model)
    assert code(lambda: library.load("in")) == "model_unusable"
    assert code(lambda: loaded.predict("absent.png")) == "image_missing"
    assert code(lambda: loaded.predict({"t1": pictures[0]})) == "wrong_inputs"
    assert code(lambda: loaded.predict(pictures[0], mask=pictures[1])) == "mask_unused"


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("wardround", {"numpy", "pydantic", "torch"}),
        ("wardround_cli.main", {"numpy", "pydicom", "torch"}),
        ("wardround_cli.answers", {"highdicom", "monai", "torch"}),
    ],
)
def test_nothing_heavy_is_imported_before_it_is_needed(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "wardround" in imported and not unwanted.intersection(imported)
