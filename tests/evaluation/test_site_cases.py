"""`wardround site cases`."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pytest

import wardround
from tests.site.hospital import Coordinator, Hospital, summarise
from wardround.model.version import read_manifest


@pytest.fixture
def hospital(data, simulated, tmp_path):
    coordinator = Coordinator()
    coordinator.published = Path(simulated["model"])
    coordinator.studies["colours"] = read_manifest(coordinator.published).study
    hospital = Hospital(tmp_path, coordinator)
    hospital.folder = shutil.copytree(data / "b", tmp_path / "b")
    shutil.copy(data / "a" / "a-red-0.png", hospital.folder)
    with (hospital.folder / "labels.csv").open("a") as sheet:
        sheet.write("\na-red-0.png,red,Rare,train\nlost.png,blue,=Lost,train\nb-blue-0.png,blue,Twin,train")
    hospital.run("join", coordinator.invitation())
    hospital.run("add", hospital.folder, "--study", "colours")
    yield hospital
    coordinator.stop()


def test_every_row_is_listed_with_its_use_and_the_published_answer(hospital, simulated, tmp_path):
    sent = len(hospital.coordinator.received)
    listed = hospital.json("cases", "--csv", tmp_path / "cases.csv")
    cases, model = listed["cases"], wardround.load(simulated["model"])
    assert [case["row"] for case in cases] == list(range(2, 68))
    assert Counter(case["use"] for case in cases) == {"teaches": 48, "test": 15, "left out": 3}
    assert [case["patient"] for case in cases[-3:]] == ["Rare", "=Lost", "Twin"]
    for case, words in zip(cases[-3:], ["has 1 training patients", "no file lost.png", "The same image"], strict=True):
        assert words in case["why"]
    for case in cases[:-3:5]:
        prediction = model.predict(hospital.folder / case["path"])
        assert (case["answer"], case["version"]) == (prediction.label, prediction.model_version)
        assert case["probability"] == pytest.approx(prediction.label and prediction.classes[0].probability, abs=1e-3)
    assert "not approved" in listed["notes"][0]
    assert list(csv.DictReader((tmp_path / "cases.csv").open(encoding="utf-8-sig")))[-2]["patient"] == "'=Lost"
    assert "is not overwritten" in hospital.run("cases", "--csv", tmp_path / "cases.csv", status=2).text
    assert len(hospital.coordinator.received) == sent


def test_a_patient_was_used_once_something_left_and_the_ledger_remembers_it(hospital):
    def asked(patient):
        return hospital.json("cases", "--patient", patient, "--no-answers")

    hospital.approve()
    assert not asked("b-blue-1")["was_used"]
    hospital.ask(summarise(), name="b", study=hospital.coordinator.studies["colours"])
    assert [asked(each)["was_used"] for each in (" B-Blue-1", "twin", "rare", "=lost", "nobody")] == [1, 1, 0, 0, 0]
    assert [(case["use"], case["path"]) for case in asked("b-blue-20")["cases"]] == [("test", "b-blue-20.png")]
    hospital.coordinator.published = None
    assert "listed without answers" in hospital.run("cases").text
    hospital.run("withdraw", "--yes")
    said = hospital.run("cases", "--patient", "b-blue-1").text
    assert "WAS used" in said and "since been withdrawn" in said
