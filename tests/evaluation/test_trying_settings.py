"""`simulate --folds`, and `simulate` of several study files."""

import json

import pytest

from benchmarks import sample_size
from tests.evaluation.commands import run
from wardround_cli.simulation import trials

SPLITS = "train", "test"


@pytest.fixture
def other(data, tmp_path):
    """Other pixels, and so another order of cases."""
    file = tmp_path / "other.toml"
    file.write_text((data / "study.toml").read_text().replace("size_px = 32", "size_px = 16"))
    return file


def test_two_studies_are_compared_on_the_test_rows_as_each_alone_would_be(data, state, simulated, other):
    options = ["--study", data / "study.toml", "--study", other, "--state", state, "--policy", "trusting"]
    first, second = json.loads(run("simulate", data, *options, "--json").out)["studies"]
    assert (first["accuracy"], first["model"]) == (pytest.approx(simulated["accuracy"]), simulated["model"])
    assert (first["cases"], first["gain"]) == (simulated["test_cases"], None)
    assert second["gain"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert f"{second['accuracy']:.1f}%" in run("simulate", data, *options).out


def test_folds_test_each_patient_once_a_repeat_untaught_and_alike_in_every_study(data, state, other, monkeypatch):
    runs, replayed = [], trials.replayed_answers

    def watched(sites, *settings):
        cases = [(site.name, case) for site in sites for case in site.cases]
        runs.append({split: {(n, case.patient) for n, case in cases if case.split == split} for split in SPLITS})
        return replayed(sites, *settings)

    monkeypatch.setattr(trials, "replayed_answers", watched)
    options = ["--study", data / "study.toml", "--study", other, "--folds", 2, "--repeats", 2, "--state", state]
    result = json.loads(run("simulate", data, *options, "--json").out)
    assert runs[:4] == runs[4:]
    assert (runs[0]["test"], runs[0]["train"]) == (runs[1]["train"], runs[1]["test"])
    assert not runs[0]["test"] & runs[0]["train"]
    assert (result["cases"], result["patients"], result["model"]) == (105, 105, None)
    assert result["auc"] > 0.75


def test_repeats_need_folds(data, state):
    assert "It goes with --folds" in run("simulate", data, "--repeats", 2, "--state", state, status=2).err


def test_the_curve_of_patients_ends_with_everybody(data, state, monkeypatch, capsys):
    options = [data, "--state", state, "--sizes", 5, 99, "--repeats", 1, "--json"]
    monkeypatch.setattr("sys.argv", ["sample_size", *map(str, options)])
    sample_size.main()
    points = json.loads(capsys.readouterr().out)
    assert [(each["size"], each["patients"]) for each in points] == [(5, 25), (None, 80)]
    assert "| All | 80 |" in sample_size.table(points)
