"""`wardround evaluate`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import wardround
from tests.evaluation.commands import run
from tests.rounds.federation import write_site
from wardround.model.version import read_manifest
from wardround.protocol.results import OperatingPoint


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """Another hospital's folder: two pictures a patient, a class too small to teach, a strange picture, a lost one."""
    folder = tmp_path_factory.mktemp("outside") / "west"
    write_site(folder, {"red": -3, "green": 5, "blue": 15, "grey": 15}, looks={"grey": "blue"})
    rows = [line.split(",") for line in (folder / "labels.csv").read_text().splitlines()[1:]]
    Image.fromarray(np.tile(np.uint8([[0, 255]]), (32, 16))).save(folder / "=cmd().png")
    rows += [["=cmd().png", "blue"], ["lost.png", "red"]]
    lines = [f"{row[0]},{row[1]},{n // 2:03},{'FfM'[n % 3]},{30 + n}" for n, row in enumerate(rows)]
    (folder / "labels.csv").write_text("\n".join(["path,label,patient,Sex,age", *lines]))
    return folder


@pytest.fixture
def evaluate(simulated, tmp_path):
    def evaluate(*arguments, model=simulated["model"], status=0):
        return run("evaluate", *arguments, "--model", model, "--state", tmp_path / "state", status=status)

    return evaluate


@pytest.fixture(scope="module")
def predicted(simulated, outside):
    """Each readable row, with what `predict` answers."""
    model, rows = wardround.load(simulated["model"]), list(csv.DictReader((outside / "labels.csv").open()))[:-1]
    return [(row, model.predict(outside / row["path"])) for row in rows]


def probability(prediction, label):
    return next(score.probability for score in prediction.classes if score.label == label)


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_the_figures_are_scikit_learns_of_what_predict_answers(evaluate, outside, predicted):
    result = json.loads(evaluate(outside, "--by", "sex", "--by", "age", "--json").out)
    truths, answers = [row["label"] for row, _ in predicted], [each.label or "none" for _, each in predicted]
    labels = result["confusion"]["labels"]
    areas = [
        metrics.roc_auc_score(np.array(truths) == label, [probability(each, label) for _, each in predicted])
        for label in labels
    ]
    assert (result["cases"], result["patients"], result["left_out"]) == (53, 27, 1)
    assert 50 < result["accuracy"] == pytest.approx(100 * metrics.accuracy_score(truths, answers))
    assert 90 > result["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(truths, answers))
    assert result["auc"] == pytest.approx(np.mean(areas), abs=1e-3)
    assert (
        result["confusion"]["counts"]
        == metrics.confusion_matrix(truths, answers, labels=[*labels, "none"])[:-1].tolist()
    )
    assert 0 < result["unfamiliar"] == pytest.approx(100 * answers.count("none") / 53)
    covered = [row["label"] in each.label_set for row, each in predicted]
    assert result["label_set_coverage"] == pytest.approx(100 * np.mean(covered))
    assert {name: group["cases"] for name, group in result["by"]["sex"].items()} == {"F": 36, "M": 17}
    assert list(result["by"]["age"]) == ["under 48", "48 to under 65", "65 and over"]

    files = {Path(file).name: Path(file) for file in result["files"]}
    assert set(files) == {"cases.csv", "figures.json", "roc.svg", "calibration.svg"}
    assert all(file.stat().st_mode & 0o077 == 0 for file in files.values())
    sheet = list(csv.DictReader(files["cases.csv"].open(encoding="utf-8-sig")))
    outcomes = [row["outcome"] for row in sheet]
    assert outcomes == sorted(outcomes, key=["wrong", "unfamiliar", "right"].index)
    mistakes = [float(row["probability"]) for row in sheet if row["outcome"] == "wrong"]
    assert len(mistakes) > 5 and mistakes == sorted(mistakes, reverse=True)
    assert {"path": "'=cmd().png", "patient": "'026", "by sex": "F"}.items() <= sheet[
        len(mistakes) + outcomes.count("unfamiliar") - 1
    ].items()


def test_a_positive_class_is_judged_at_its_operating_point(evaluate, simulated, outside, predicted, tmp_path):
    model = shutil.copytree(simulated["model"], tmp_path / "model")
    manifest, blue = read_manifest(model), simulated["labels"].index("blue")
    points = (OperatingPoint(label_id=blue, sensitivity=0.95, threshold=0.05, patients=20),)
    trust = manifest.trust.model_copy(update={"operating_points": points})
    (model / "manifest.json").write_text(manifest.model_copy(update={"trust": trust}).model_dump_json())
    likeliest = json.loads(evaluate(outside, "--positive", "Blue", "--json").out)
    flagged = json.loads(evaluate(outside, "--positive", "blue", "--by", "sex", "--json", model=model).out)
    blues = [each for row, each in predicted if row["label"] == "blue"]
    assert likeliest["sensitivity"] == pytest.approx(100 * np.mean([each.label == "blue" for each in blues]))
    found = [probability(each, "blue") >= 0.05 and not each.unfamiliar for each in blues]
    assert likeliest["sensitivity"] < flagged["sensitivity"] == pytest.approx(100 * np.mean(found))
    assert flagged["auc"] == likeliest["classes"]["blue"]["auc"]
    said = evaluate(outside, "--positive", "blue", "--by", "sex", "--to", tmp_path / "out", model=model).out
    assert "where its operating point flags it" in said and f"{flagged['by']['sex']['M']['sensitivity']:.1f}%" in said
    assert "The operating point of blue" in (tmp_path / "out" / "roc.svg").read_text()
    assert "blue, by sex" in (tmp_path / "out" / "roc-by-1.svg").read_text()


def test_the_test_rows_give_simulates_figures_and_training_rows_a_warning(evaluate, data, simulated):
    result = json.loads(evaluate(data / "a", data / "b", "--split", "test", "--json").out)
    assert (result["cases"], result["warnings"]) == (simulated["test_cases"], [])
    for figure in "accuracy", "balanced_accuracy":
        assert result[figure] == pytest.approx(simulated[figure])
    everything = evaluate(data / "b", "--json")
    assert "If the model has learnt from them" in everything.err
    assert json.loads(everything.out)["by"]["split"]["test"] == result["by"]["folder"][str(data / "b")]


def test_a_wrong_question_is_refused_by_name_and_nothing_is_overwritten(evaluate, data, outside, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "cases.csv").write_text("mine")
    write_site(tmp_path / "odd", {"red": 0, "pink": 0}, looks={"pink": "red"})
    refusals = {
        "It knows green, red, blue, grey": [outside, "--positive", "pink"],
        'a column "scanner". The sheet has "path"': [outside, "--by", "scanner"],
        "not empty": [outside, "--to", tmp_path / "full"],
        "would be read as cases": [outside, "--to", outside / "results"],
        "no usable case in the split val": [outside, "--split", "val"],
        'no label "pink"': [tmp_path / "odd"],
        "Cannot open the folder": [tmp_path / "absent"],
    }
    for words, arguments in refusals.items():
        assert words in evaluate(*arguments, status=2).err
    assert (tmp_path / "full" / "cases.csv").read_text() == "mine"
    assert not list((tmp_path / "state").glob("evaluations/*"))
