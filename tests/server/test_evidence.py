"""Thresholds, evaluation rounds and the report, at a coordinator with two teaching sites and one that validates."""

import csv
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from sklearn.metrics import roc_auc_score

import wardround as library
from tests.operations.databases import copy_state
from tests.server.harness import STUDY, InProcessLink, coordinator, every_row, problem, study_settings
from wardround.protocol.domains import DomainRef
from wardround.protocol.tasks import Adapter, StudyState
from wardround.reports.fhir import diagnostic_report
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import open_domain
from wardround_client.work.worker import Worker

SPLITS = ["train"] * 12 + ["val"] * 10 + ["test"] * 12
POLICIES = {"north": Policy(level="trusting"), "south": Policy(), "east": Policy(level="trusting", validates=True)}


def write_site(folder, seed):
    """Reds and greens that overlap, so that no figure is 100%."""
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for index, split in enumerate(SPLITS * 2):
        label = "red" if index < len(SPLITS) else "green"
        tint = random.normal(20 if label == "red" else -20, 20)
        pixels = random.normal((128 + tint, 128 - tint, 128), 5, (32, 32, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.png")
        sex = "Jane Roe" if index == len(SPLITS) - 1 else "FM"[index % 2]
        rows.append({"path": f"{index}.png", "label": label, "patient": f"p{index}", "split": split, "Sex": sex})
    with (folder / "labels.csv").open("w", newline="") as file:
        sheet = csv.DictWriter(file, rows[0])
        sheet.writeheader()
        sheet.writerows(rows)
    return rows


def offer(client, site, folder):
    state = StudyState(**{field: client.ok("GET", STUDY)[field] for field in StudyState.model_fields})
    cache, policy = client.link.site_states / site / "cache", POLICIES[site]
    domain = open_domain(
        folder, state.settings, state.labels, cache, None, policy.exact_minimum, validates=policy.validates
    )
    client.link.folders["colours", site, "main"] = folder
    client.ok("PUT", f"{STUDY}/domains/main", domain.offer("main").model_dump(mode="json"), client.enrol(site))


def ended(client, route, body=None):
    return client.ended(client.ok("POST", f"{STUDY}/{route}", body)["number"])


@pytest.fixture(scope="module")
def study(own_machine, tmp_path_factory, tiny_backbone):
    """North taught version 1. Version 2 flags red, and was evaluated at north and east. South has yet to arrive."""
    root = tmp_path_factory.mktemp("evidence")
    link = InProcessLink(root / "sites")
    link.policies = POLICIES
    more = {"recipe": {"epochs": 0}, "subgroups": [{"column": "sex", "values": ["F", "M"]}]}
    with coordinator(root / "state", link) as client:
        client.ok("POST", "/v1/studies", study_settings(tiny_backbone, **more))
        rows = {site: write_site(root / site, seed) for seed, site in enumerate(POLICIES)}
        for site in POLICIES:
            offer(client, site, root / site)
        assert ended(client, "rounds", {"domains": ["north/main"]})["state"] == "succeeded"
        assert ended(client, "thresholds", {"sensitivities": {"RED": 0.9}})["version"] == 2
        assert ended(client, "models/2/evaluation")["domains"] == ["north/main"], "an offer gives no right to the model"
        assert ended(client, "models/2/evaluation", {"domains": ["east/main"]})["state"] == "succeeded"
        model = library.load(client.service.study("colours")[1])
    tested = {"north": [row for row in rows["north"] if row["split"] == "test"], "east": rows["east"]}
    answers = {site: [(row, model.predict(root / site / row["path"])) for row in tested[site]] for site in tested}
    return SimpleNamespace(root=root, link=link, answers=answers)


@pytest.fixture
def hub(study, tmp_path):
    copy_state(study.root / "state", tmp_path / "hub")
    with coordinator(tmp_path / "hub", study.link) as client:
        yield client
    study.link.offline.clear()


def red(prediction):
    return next(each.probability for each in prediction.classes if each.label == "red")


def test_the_federations_figures_are_those_of_its_single_answers(study, hub):
    evaluation = hub.ok("GET", f"{STUDY}/models/2/evaluation")
    for site, side in ("north", "internal"), ("east", "external"):
        groups = {each["name"]: each for each in evaluation[side]["subgroups"]["sex"]}
        for sexes, figures in ({"F", "M", "Jane Roe"}, evaluation[side]["pooled"]), ({"F"}, groups["F"]):
            cases = [(row["label"], answer) for row, answer in study.answers[site] if row["Sex"] in sexes]
            exact = roc_auc_score([label == "red" for label, _ in cases], [red(answer) for _, answer in cases])
            assert figures["auc"]["value"] == pytest.approx(exact, abs=0.01 if len(cases) > 12 else 0.015), (
                "a tie in 36 pairs"
            )
            assert figures["accuracy"]["right"] == sum(answer.label == label for label, answer in cases)
            [flag] = figures["flags"]
            flagged = [(label, answer.flags[0].flagged) for label, answer in cases]
            assert flag["sensitivity"]["right"] == flagged.count(("red", True))
            assert flag["specificity"]["right"] == flagged.count(("green", False))
            assert flag["positive_predictive_value"]["cases"] == [each for _, each in flagged].count(True)
        assert (groups["other or unknown"]["cases"], groups["other or unknown"]["accuracy"]) == (1, None)
        covered = sum(row["label"] in answer.label_set for row, answer in study.answers[site])
        assert evaluation[side]["coverage"]["right"] == covered
    assert 0.7 < evaluation["external"]["pooled"]["auc"]["value"] < 1
    assert evaluation["external"]["pooled"]["cases"] == 68, "every row is a test case, whatever its split"
    assert "Jane Roe" not in every_row(hub)


def test_a_lone_site_gains_nothing_over_itself(hub):
    [gain] = hub.ok("GET", f"{STUDY}/models/2/evaluation")["gains"]
    assert (gain["domain"], gain["cases"], gain["better"], gain["worse"]) == ("north/main", 24, 0, 0)
    assert gain["gain"]["low"] < 0 < gain["gain"]["high"]


@pytest.mark.parametrize("site", ["north", "south"])
def test_against_a_version_with_an_adapter_only_a_site_that_could_have_trained_does_so_alone(study, tmp_path, site):
    task = next(each for each in study.link.tasks if each.request.step == "evaluate")
    frozen, settings = task.request.weights, task.study.settings
    weights = Adapter(a=np.full_like(frozen.a, 0.01), b=np.full_like(frozen.b, 0.01))
    classifier = task.request.classifier.model_copy(update={"adapter": weights.digest})
    trains = settings.model_copy(update={"recipe": settings.recipe.model_copy(update={"epochs": 1})})
    digest = open_domain(study.root / site, settings, task.study.labels, tmp_path / "cache").digest
    changes = {
        "study": task.study.model_copy(update={"settings": trains}),
        "domain": DomainRef(site=site, name="main", digest=digest),
        "request": task.request.model_copy(update={"weights": weights, "classifier": classifier}),
    }
    progress, worker = [], Worker(tmp_path, lambda *_: study.root / site)
    assert worker.answer(task.model_copy(update=changes), progress.append, POLICIES[site]).gain.better.cases == 24
    assert any(each.activity == "training" for each in progress) == (site == "north")


def test_the_threshold_comes_from_held_out_patients_and_leaves_the_classifier_as_it_was(study, hub):
    before, after = hub.version(1), hub.version(2)
    assert (after["weights_sha256"], after["accuracy"]) == (before["weights_sha256"], before["accuracy"])
    [point] = after["trust"]["operating_points"]
    model = library.load(hub.service.study("colours")[1])
    held_out = [red(model.predict(study.root / "north" / f"{index}.png")) for index in range(12, 22)]
    assert point["patients"] == 10 and min(held_out) - 0.03 < point["threshold"] <= min(held_out)


def test_answers_and_reports_say_whether_a_case_is_flagged(study, hub):
    labels = hub.service.study("colours")[0].labels
    by_flag = {answer.flags[0].flagged: answer for _, answer in study.answers["east"]}
    flagged, cleared = (diagnostic_report(by_flag[each], labels) for each in (True, False))
    assert "Flagged for red, at a threshold that aims at 90% sensitivity" in flagged["conclusion"]
    assert flagged["contained"][1]["component"][0]["valueCodeableConcept"]["text"] == "red"
    assert "Not flagged for red" in cleared["conclusion"] and "component" not in cleared["contained"][1]


def test_the_csv_names_the_flags_and_goes_on_from_one_that_had_no_such_column(study, hub, tmp_path, wardround):
    predict = "predict", "--model", hub.service.study("colours")[1], "--csv", tmp_path / "answers.csv", "--resume"
    (first, _), (second, _) = (
        next(pair for pair in study.answers["east"] if pair[1].flags[0].flagged is flagged) for flagged in (False, True)
    )
    assert "Not flagged for red" in wardround(*predict[:3], study.root / "east" / first["path"]).out
    wardround(*predict, study.root / "east" / first["path"])
    lines = [line.split(",") for line in (tmp_path / "answers.csv").read_text("utf-8-sig").splitlines()]
    place = lines[0].index("flagged")
    (tmp_path / "answers.csv").write_text(
        "".join(",".join(each[:place] + each[place + 1 :]) + "\r\n" for each in lines)
    )
    wardround(*predict, study.root / "east" / first["path"], study.root / "east" / second["path"])
    rows = csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines())
    assert [row["flagged"] for row in rows] == ["", "red"]


def test_a_sensitivity_may_be_typed_as_people_write_it(hub, command_at):
    command = command_at(hub)
    for typed in "80", "0.8", "80,0 %":
        command("model", "flag", "colours", "green", "--sensitivity", typed, "--no-watch")
    assert [entry["detail"]["sensitivities"] for entry in hub.audited("round.queue")[-3:]] == [{"green": 0.8}] * 3
    for typed in "100", "nan", "high":
        assert "50 to 99.9" in command("model", "flag", "colours", "green", "--sensitivity", typed, status=2).err


def test_the_api_the_commands_and_the_report_cite_one_figure(hub, command_at):
    accuracy = hub.version(2)["accuracy"]
    assert hub.ok("GET", f"{STUDY}/models/2/evaluation")["internal"]["pooled"]["accuracy"] == accuracy
    value, low, high = (f"{accuracy[name]:.1%}" for name in ("value", "low", "high"))
    command = command_at(hub)
    shown = command("model", "show", "colours").out
    assert f"{value} ({low} to {high}) on 24 test cases" in shown and re.search(
        "sex: other or unknown +1 +not given", shown
    )
    assert json.loads(command("model", "show", "colours", "--json").out)["accuracy"] == accuracy
    page = BeautifulSoup(hub.get(f"{STUDY}/models/2/card").text, "html.parser")
    assert f"{value} (95% interval {low} to {high}) on 24 test cases" in " ".join(page.text.split())
    tables = {each["aria-label"] for each in page("table")}
    assert tables >= {"Cohort by site", "External AUC by site", "Operating point for red", "External subgroups"}
    assert "Validate at east/main" in hub.get("/console/studies/colours/versions/2").text
    assert len(page.select("#discrimination svg")) == 2 and not page.select("[src], [href], script")


def test_later_versions_keep_their_aims_and_a_protected_site_smooths_what_it_sends(hub):
    assert ended(hub, "thresholds", {"sets_by_class": True})["state"] == "succeeded"
    number = ended(hub, "rounds", {"domains": ["south/main"]})["version"]
    trust = hub.version(number)["trust"]
    assert trust["operating_points"][0]["sensitivity"] == 0.9 and all(trust["class_thresholds"].values())
    hub.link.offline.add("east")
    assert "east (domain main) is offline" in ended(hub, f"models/{number}/evaluation")["note"]
    evaluation = hub.ok("GET", f"{STUDY}/models/{number}/evaluation")
    smoothed = {each["name"]: each["classes"][0]["is_smoothed"] for each in evaluation["internal"]["domains"]}
    assert smoothed == {"north/main": False, "south/main": True} and evaluation["external"] is None
    number = ended(hub, "thresholds", {"sensitivities": {"red": None}, "sets_by_class": False})["version"]
    assert (hub.version(number)["trust"]["operating_points"], hub.version(number)["trust"]["class_thresholds"]) == (
        [],
        None,
    )


def test_what_cannot_be_done_says_why(hub):
    refused = {
        "domain_only_validates": hub.post(f"{STUDY}/rounds", json={"domains": ["east/main"]}),
        "domain_not_evaluated": hub.post(f"{STUDY}/models/2/evaluation", json={"domains": ["south/main"]}),
    }
    assert [problem(response, 409)["code"] for response in refused.values()] == list(refused)
    assert (
        "red, green" in problem(hub.post(f"{STUDY}/thresholds", json={"sensitivities": {"blue": 0.9}}), 422)["remedy"]
    )
    error = ended(hub, "thresholds", {"sensitivities": {"green": 0.95}})["error"]
    assert "takes 19 held-out patients" in error["cause"] and "90% or less" in error["remedy"]
    hub.link.offline.update(POLICIES)
    assert ended(hub, "models/1/evaluation")["error"]["code"] == "site_offline"
    assert hub.kept() == [1, 2] and hub.published() == 2


def test_a_withdrawal_or_a_purge_leaves_nothing_of_an_evaluation(hub):
    assert hub.states()["east/main"] == "validates" and hub.withdraw("east") is None
    evaluation = hub.ok("GET", f"{STUDY}/models/2/evaluation")
    assert evaluation["external"] is None and list(evaluation["cohorts"]) == ["north/main"]
    hub.ok("POST", f"{STUDY}/models/1/publish")
    assert "'positives'" in every_row(hub)
    hub.ok("POST", f"{STUDY}/models/2/purge")
    assert "'positives'" not in every_row(hub)
