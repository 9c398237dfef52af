"""`format-1` is a model version as the first release stored it. Every later release must open it: never remake it."""

import json
from pathlib import Path

import pytest

from tests.rounds.federation import simulation_of, write_site, write_study
from wardround.model.predictor import Predictor
from wardround_server.rounds.run import run_round

STORED = Path(__file__).parent / "format-1"


@pytest.fixture(autouse=True)
def its_backbone(monkeypatch):
    monkeypatch.setenv("WARDROUND_BACKBONE", str(STORED / "backbone"))


def test_it_predicts_what_it_did():
    then = json.loads((STORED / "prediction.json").read_text())["classes"]
    now = Predictor(STORED / "model").predict({"path": STORED / "red.png"}).classes
    assert [score.model_dump() for score in now] == [pytest.approx(score, abs=1e-3) for score in then]


def test_a_round_builds_on_its_contributions(tmp_path):
    write_site(tmp_path / "data" / "a", {"red": 8, "green": 8})
    write_site(tmp_path / "data" / "b", {"green": 8, "blue": 8})
    write_study(tmp_path / "data", "tiny")
    simulation = simulation_of(tmp_path / "data", tmp_path / "state")
    arrival = simulation.arrivals[1]

    class OnlyTheArrival:
        def ask(self, tasks):
            return [simulation.sites.worker.perform(task, lambda _: None) for task in tasks]

    (tmp_path / "data" / "a" / "labels.csv").unlink()
    run_round(arrival.study, 2, [arrival.ref], OnlyTheArrival(), STORED / "model", tmp_path / "2")
    prediction = Predictor(tmp_path / "2").predict({"path": STORED / "red.png"})
    assert (prediction.label, len(prediction.classes)) == ("red", 3)
