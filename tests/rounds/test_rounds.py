import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.rounds.federation import Altered, offline, simulation_of, write_site, write_study
from wardround.errors import InputError, MismatchError, RoundError
from wardround.model.predictor import Predictor
from wardround.model.version import read_weights
from wardround.protocol.replies import Failure, Scores
from wardround.protocol.tasks import Summarise, Task
from wardround.protocol.versions import Versions
from wardround_cli.main import app
from wardround_cli.simulation.report import figures
from wardround_server.rounds.stored import read_contributions


@pytest.fixture(scope="module")
def data(tmp_path_factory, tiny_backbone):
    folder = tmp_path_factory.mktemp("data")
    write_site(folder / "a", {"red": 80, "green": 80})
    write_site(folder / "b", {"green": 12, "blue": 12, "grey": 2})
    write_site(folder / "c", {"red": 10, "blue": 10})
    write_study(folder, tiny_backbone)
    return folder


@pytest.fixture(scope="module")
def versions(simulation):
    return list(simulation.run())


def weights_of(versions):
    return [version.manifest.weights_sha256 for version in versions]


def test_the_classes_grow_and_a_class_of_two_patients_is_left_out_and_counted(data, versions):
    known = [Predictor(each.folder).predict({"path": data / "b" / "b-blue-14.png"}) for each in versions]
    assert [len(prediction.classes) for prediction in known] == [2, 3, 3]
    assert known[-1].label == "blue"
    assert sum(score.probability for score in known[-1].classes) == pytest.approx(1)
    assert [result.left_out for result in versions[-1].manifest.domains] == [0, 2, 0]


def test_test_cases_of_a_class_with_no_prototype_count_as_wrong(versions):
    domains = versions[-1].manifest.domains
    unfamiliar = sum(sum(each.unfamiliar) for each in domains)
    assert unfamiliar <= 1 and figures(domains)["test_cases"] == 35
    assert figures(domains)["accuracy"] == pytest.approx(100 * (30 - unfamiliar) / 35)
    assert 70 < figures(domains)["balanced_accuracy"] <= 75


def test_the_same_data_gives_the_same_model(data, versions, tmp_path):
    assert weights_of(simulation_of(data, tmp_path, "trusting").run()) == weights_of(versions)


def test_the_scores_of_test_rows_steer_nothing(simulation, versions):
    def reverse(task, reply):
        return reply.model_copy(update={"answers": reply.answers[::-1]}) if isinstance(reply, Scores) else reply

    altered = list(simulation.run(Altered(simulation.sites, reverse), "reversed"))
    assert altered[-1].manifest.domains != versions[-1].manifest.domains
    assert weights_of(altered) == weights_of(versions)


def test_a_finished_round_is_not_run_again(simulation, versions):
    assert list(simulation.run(offline(simulation.sites, lambda task: True))) == versions


def test_a_small_arrival_trains_at_once_only_if_it_brings_a_new_class(versions):
    assert [each.factors is not None for each in read_contributions(versions[-1].folder)] == [True, True, False]
    assert "only 20 cases have come since the last training" in versions[-1].manifest.verdict.training


@pytest.mark.parametrize(
    ("gain", "squared_gain", "is_used", "words"),
    [
        (-0.1, 1, False, "no more probability:"),
        (0.1, 1, True, "though that may be chance:"),
        (3, 1, True, "probability:"),
    ],
)
def test_an_adapter_is_used_if_it_helps_and_the_round_says_how_surely(simulation, gain, squared_gain, is_used, words):
    def judged(task, reply):
        judgement = {"gain": gain, "squared_gain": squared_gain}
        return reply.model_copy(update=judgement) if reply.step == "comparison" else reply

    version = next(simulation.run(Altered(simulation.sites, judged), name=f"gain {gain}"))
    assert read_weights(version.folder, version.manifest)[0].b.any() == is_used
    assert words in version.manifest.verdict.training


def test_an_earlier_site_that_is_offline_blocks_nothing_and_catches_up(data, simulation, versions):
    sites = offline(simulation.sites, lambda task: task.round == 2 and task.domain.name == "a")
    first, without, after = simulation.run(sites, "offline")
    assert [result.absent for result in without.manifest.domains] == ["site_offline", None]
    assert "Site a (domain a) is offline" in without.manifest.verdict.reason
    assert (without.manifest.verdict.accepted, without.manifest.verdict.candidate) == (True, "statistics")
    assert (
        read_weights(without.folder, without.manifest)[0].digest == read_weights(first.folder, first.manifest)[0].digest
    )
    assert Predictor(without.folder).predict({"path": data / "a" / "a-red-82.png"}).label == "red"
    assert (
        "Nobody trained an adapter, because most of some class is at sites that are offline"
        in without.manifest.verdict.training
    )
    assert [each.factors is not None for each in read_contributions(after.folder)] == [True] * 3


@pytest.mark.parametrize("step", ["summarise", "compare", "calibrate", "cover", "score"])
def test_an_earlier_site_may_drop_out_at_any_step(data, simulation, step):
    sites = offline(simulation.sites, lambda task: (task.round, task.domain.name, task.request.step) == (3, "a", step))
    last = list(simulation.run(sites, step))[-1]
    assert last.manifest.domains[0].absent == "site_offline"
    assert Predictor(last.folder).predict({"path": data / "a" / "a-green-82.png"}).label == "green"


def test_an_arriving_site_that_is_offline_stops_the_round_by_name(simulation):
    with pytest.raises(RoundError, match=r"Site b .* is offline.*wardround site run"):
        list(simulation.run(offline(simulation.sites, lambda task: task.domain.name == "b"), "absent"))
    assert [path.name for path in (simulation.folder / "absent").iterdir()] == ["1"]


def test_a_new_class_that_looks_like_an_old_one_is_reported_but_not_held_against_the_round(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 80, "green": 80})
    write_site(tmp_path / "data" / "b", {"blue": 200}, looks={"blue": "red"})
    write_study(tmp_path / "data", tiny_backbone, epochs=0)
    verdict = list(simulation_of(tmp_path / "data", tmp_path / "state", "trusting").run())[-1].manifest.verdict
    assert (verdict.accepted, verdict.comparison.worse) == (True, 0)
    assert verdict.comparison.taken_for_new >= 5


def test_a_first_site_with_one_class_waits_for_the_next(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 20})
    write_site(tmp_path / "data" / "b", {"green": 20})
    write_study(tmp_path / "data", tiny_backbone)
    (version,) = simulation_of(tmp_path / "data", tmp_path / "state").run()
    assert [result.domain.name for result in version.manifest.domains] == ["a", "b"]


def test_one_class_is_no_classifier(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 12})
    write_study(tmp_path / "data", tiny_backbone)
    with pytest.raises(RoundError, match="needs two"):
        list(simulation_of(tmp_path / "data", tmp_path / "state").run())


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("protocol_mismatch", lambda task: {"versions": Versions(protocol=0)}),
        ("preprocessing_mismatch", lambda task: {"versions": Versions(preprocessing=0)}),
        ("backbone_mismatch", lambda task: {"study": task.study.model_copy(update={"backbone_sha256": "0" * 64})}),
        ("domain_changed", lambda task: {"domain": task.domain.model_copy(update={"digest": "0" * 64})}),
        ("domain_not_offered", lambda task: {"domain": task.domain.model_copy(update={"name": "other"})}),
        ("data_unusable", lambda task: {"study": task.study.model_copy(update={"labels": task.study.labels[:1]})}),
    ],
)
def test_a_worker_refuses_a_mismatch_by_name(simulation, versions, code, change):
    first, (adapter, _) = simulation.arrivals[0], read_weights(versions[0].folder, versions[0].manifest)
    task = Task(study=first.study, round=1, domain=first.ref, request=Summarise(weights=adapter))
    assert simulation.sites.worker.perform(task.model_copy(update=change(task)), print) == Failure(code=code)


def test_a_damaged_or_newer_model_is_refused(versions, tmp_path):
    folder = shutil.copytree(versions[0].folder, tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match="missing or damaged"):
        Predictor(folder)
    (folder / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(MismatchError, match="format 99"):
        Predictor(folder)


def test_simulate_prints_json_and_follows_its_seed(data, versions, tmp_path):
    def simulate(*options):
        result = CliRunner().invoke(
            app, ["simulate", str(data), "--state", str(tmp_path), "--json", "--policy", "trusting", *options]
        )
        return json.loads(result.stdout)

    plain, other = simulate(), simulate("--seed", "1", "--one-site")
    assert plain["accuracy"] == figures(versions[-1].manifest.domains)["accuracy"]
    assert [list(each["domains"]) for each in plain["rounds"]] == [["a"], ["a", "b"], ["a", "b", "c"]]
    manifest = Predictor(Path(other["model"])).manifest
    assert {result.domain.site for result in manifest.domains} == {"site"}
    assert manifest.study.settings.seed == 1
