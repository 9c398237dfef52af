"""`format-1` is a DRDN version as the first release stored it. Every later release must open it: never remake it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.rounds.federation import simulation_of, write_site
from wardround.model.predictor import Predictor
from wardround.model.version import read_manifest, read_weights
from wardround_server.rounds.run import run_round

STORED = Path(__file__).parent / "format-1"


def test_it_predicts_what_it_did():
    then = json.loads((STORED / "prediction.json").read_text())["classes"]
    now = Predictor(STORED / "model").predict({"path": STORED / "red.png"}).classes
    assert [score.model_dump() for score in now] == [pytest.approx(score, abs=1e-3) for score in then]


def test_one_that_tells_the_unfamiliar_by_its_embeddings_still_warns_that_it_misses_many(tmp_path):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["trust"]["max_distance"] = 1.0
    (folder / "manifest.json").write_text(json.dumps(manifest))
    prediction = Predictor(folder).predict({"path": STORED / "red.png"})
    assert prediction.label == "red" and any("misses many images" in each for each in prediction.warnings)


def test_a_round_goes_on_from_its_network_and_decoder(tmp_path):
    study = read_manifest(STORED / "model").study
    write_site(tmp_path / "data" / "c", {"red": 6, "blue": 6})
    labels = [label.name for label in study.labels]
    (tmp_path / "data" / "study.toml").write_text(
        f"name='colours'\nkind='image'\nsize_px=32\nmethod='drdn'\nlabels={labels}"
    )
    simulation = simulation_of(tmp_path / "data", tmp_path / "state")

    class OnlyTheArrival:
        def ask(self, tasks):
            return [simulation.sites.worker.perform(task, lambda _: None) for task in tasks]

    manifest = run_round(study, 3, [simulation.arrivals[0].ref], OnlyTheArrival(), STORED / "model", tmp_path / "3")
    assert read_weights(tmp_path / "3", manifest)[0].task_sizes.tolist() == [2, 1]
    prediction = Predictor(tmp_path / "3").predict({"path": STORED / "red.png"})
    assert prediction.label == "red"
    assert any("cannot tell" in each for each in prediction.warnings), "the absent sites never sent an appearance"
