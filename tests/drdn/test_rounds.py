"""Three domains: the second brings new classes, and the third none."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.drdn.tiny import write_study
from tests.imaging import writers
from tests.rounds.federation import Altered, offline, write_site
from wardround.errors import Cancelled, RoundError
from wardround.learning.accuracy import accuracy
from wardround.model.predictor import Predictor
from wardround.model.version import read_weights
from wardround.protocol.replies import Comparison, TrainedNetwork
from wardround.protocol.tasks import TrainNetwork
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_client.work import checkpoints
from wardround_client.work import drdn as teaching
from wardround_server.rounds.run import run_round


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_site(folder / "a", {"red": 50, "green": 50})
    write_site(folder / "b", {"blue": 12, "grey": 12})
    write_site(folder / "c", {"red": 8, "blue": 8})
    write_study(folder, epochs=12)
    return folder


@pytest.fixture(scope="module")
def simulation(data, tmp_path_factory):
    return Simulation(read_data_folder(data, None), tmp_path_factory.mktemp("state"), one_site=True)


@pytest.fixture(scope="module")
def versions(simulation):
    return list(simulation.run())


def weights_of(version):
    return read_weights(version.folder, version.manifest)[0]


def second_round(simulation, versions, sites, folder):
    arrival = simulation.arrivals[1]
    return run_round(arrival.study, 2, [arrival.ref], sites, versions[0].folder, folder)


def recording(sites, requests):
    return Altered(sites, lambda task, reply: requests.append(task.request) or reply)


def test_a_round_with_new_classes_is_a_task_and_one_without_trains_only_the_backbone(simulation, versions):
    first, second, third = map(weights_of, versions)
    assert [each.task_sizes.tolist() for each in (first, second, third)] == [[2], [2, 2], [2, 2]]
    assert np.array_equal(first.tokens, second.tokens[:1]) and np.array_equal(first.heads, second.heads[:2])
    assert np.array_equal(second.tokens, third.tokens) and np.array_equal(second.heads, third.heads)
    assert not np.array_equal(second.backbone, third.backbone)
    assert all(each.manifest.verdict.accepted for each in versions)
    assert versions[2].manifest.verdict.comparison.patients >= 10
    assert accuracy(simulation.confusion(versions[2])) >= 90


def test_the_served_files_hold_no_decoder_and_predict_what_the_sites_scored(data, versions, tmp_path):
    for name in ("manifest.json", "model.safetensors"):
        shutil.copy(versions[0].folder / name, tmp_path)
    network = {"backbone", "tokens", "heads", "classes", "task_sizes"}
    classifier = {"label_ids", "counts", "centre", "projection", "prototypes", "scale", "log_prior", "class_means"}
    assert set(safetensors.numpy.load_file(tmp_path / "model.safetensors")) == network | classifier
    predictor, names, confusion = Predictor(tmp_path), ["green", "red"], np.zeros((2, 2), int)
    for true, index in np.ndindex(2, 5):
        prediction = predictor.predict({"path": data / "a" / f"a-{names[true]}-{50 + index}.png"})
        confusion[true, names.index(prediction.classes[0].label)] += 1
    assert np.array_equal(confusion, predictor.manifest.domains[0].confusion)
    assert predictor.manifest.domains[0].right_alone is None
    assert ["misses many images" in each for each in prediction.warnings] == [True]
    assert predictor.predict({"path": data / "b" / "b-blue-0.png"}).unfamiliar


def test_without_held_out_patients_for_a_class_the_model_says_that_it_cannot_tell_the_unfamiliar(data, versions):
    prediction = Predictor(versions[1].folder).predict({"path": data / "b" / "b-blue-0.png"})
    assert (prediction.label, ["cannot tell" in each for each in prediction.warnings]) == ("blue", [True])


@pytest.mark.parametrize(("site", "replayed"), [("site", ["a"]), ("elsewhere", [])])
def test_a_site_replays_only_its_own_domains(simulation, versions, tmp_path, site, replayed):
    arrival, requests = simulation.arrivals[1], []
    ref = arrival.ref.model_copy(update={"site": site})
    run_round(arrival.study, 2, [ref], recording(simulation.sites, requests), versions[0].folder, tmp_path / "2")
    [request] = [each for each in requests if isinstance(each, TrainNetwork)]
    assert [each.name for each in request.replay] == replayed


@pytest.mark.parametrize("max_bytes", [0, 1 << 30])
def test_a_lesson_is_the_domains_training_cases_and_equal_shares_of_the_buffer(simulation, monkeypatch, max_bytes):
    monkeypatch.setattr(teaching, "_MAX_BYTES_IN_MEMORY", max_bytes)
    a, b = (simulation.sites.worker.embeddings(each.study, each.ref, 0, print) for each in simulation.arrivals[:2])
    lessons = teaching.gather_lessons(b, [a])
    assert lessons.labels.bincount().tolist() == [6, 6, 12, 12]
    assert lessons.labels[lessons.balanced].bincount().tolist() == [3, 3, 3, 3]
    trained = {
        pixels.tobytes(): each.domain.cases[index].label
        for each in (a, b)
        for index in each.splits["train"]
        for pixels in each.domain.pixels([index])
    }
    assert [trained[each.numpy().tobytes()] for each in lessons.read(range(36))] == lessons.labels.tolist()
    assert len(teaching.gather_lessons(b, []).balanced) == 0


def test_domains_that_arrive_together_make_one_task(simulation, tmp_path):
    arrivals = [each.ref for each in simulation.arrivals[:0:-1]]
    manifest = run_round(simulation.arrivals[-1].study, 1, arrivals, simulation.sites, None, tmp_path / "1")
    weights, _ = read_weights(tmp_path / "1", manifest)
    assert (weights.task_sizes.tolist(), weights.classes.tolist()) == ([3], [1, 2, 3])


def test_a_cancelled_training_resumes_from_its_checkpoint(data, versions, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHORTEST_INTERVAL_S", 0)
    monkeypatch.setattr(checkpoints, "_TIME_SHARE_FOR_SAVING", 1e9)
    steps = []

    def cancel_once(name, progress):
        if (name, progress.activity) == ("b", "training"):
            steps.append(progress.done)
            if steps == [0, 1, 2]:
                raise Cancelled

    again = Simulation(read_data_folder(data, None), tmp_path, one_site=True, on_progress=cancel_once)
    with pytest.raises(Cancelled):
        second_round(again, versions, again.sites, tmp_path / "2")
    manifest = second_round(again, versions, again.sites, tmp_path / "2")
    assert (steps[:5], manifest.weights_sha256) == ([0, 1, 2, 2, 3], versions[1].manifest.weights_sha256)


def test_a_network_that_an_offline_site_could_not_judge_is_held_back(data, simulation, versions, tmp_path):
    requests = []
    sites = recording(offline(simulation.sites, lambda task: task.domain.name == "a"), requests)
    manifest = second_round(simulation, versions, sites, tmp_path / "2")
    assert (manifest.verdict.accepted, manifest.verdict.candidate) == (False, "heads")
    assert "did not answer" in manifest.verdict.reason and "is offline" in manifest.verdict.reason
    assert [each.replay for each in requests if isinstance(each, TrainNetwork)] == [()]
    assert (manifest.trust.max_distance, len(manifest.trust.support)) == (None, 4)

    last = simulation.arrivals[2]
    caught_up = run_round(last.study, 3, [last.ref], simulation.sites, tmp_path / "2", tmp_path / "3")
    assert [each.absent for each in caught_up.domains] == [None] * 3


def test_an_offline_site_whose_classes_others_hold_blocks_nothing(simulation, versions, tmp_path):
    sites, again = offline(simulation.sites, lambda task: task.domain.name == "c"), simulation.arrivals[1].ref
    manifest = run_round(versions[2].manifest.study, 4, [again], sites, versions[2].folder, tmp_path / "4")
    assert (manifest.verdict.accepted, [each.absent for each in manifest.domains]) == (
        True,
        [None, "site_offline", None],
    )


@pytest.mark.parametrize(("max_forgetting", "accepted"), [(0, False), (0.19, False), (0.2, True)])
def test_the_gate_holds_back_more_forgetting_than_the_study_allows(
    simulation, versions, tmp_path, max_forgetting, accepted
):
    harm, arrival = Comparison(patients=100, better=0, worse=20, taken_for_new=0), simulation.arrivals[1]
    drdn = arrival.study.settings.drdn.model_copy(update={"max_forgetting": max_forgetting, "epochs": 1})
    study = arrival.study.model_copy(update={"settings": arrival.study.settings.model_copy(update={"drdn": drdn})})
    sites = Altered(simulation.sites, lambda task, reply: harm if isinstance(reply, Comparison) else reply)
    verdict = run_round(study, 2, [arrival.ref], sites, versions[0].folder, tmp_path / "2").verdict
    assert (verdict.accepted, "does clear harm" in verdict.reason) == (accepted, True)


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("backbone", lambda array: array * np.nan),
        ("backbone", lambda array: array * 1e6),
        ("backbone", lambda array: array[1:]),
        ("tokens", lambda array: array + 1),
        ("heads", lambda array: -array),
        ("classes", lambda array: array[::-1]),
        ("classes", lambda array: array + np.array([0, 0, 0, 9])),
        ("classes", lambda array: array.clip(max=2)),
        ("task_sizes", lambda array: np.array([1, 3])),
        ("task_sizes", lambda array: array[0, ...]),
    ],
)
def test_a_network_that_training_cannot_give_fails_the_round(simulation, versions, tmp_path, field, spoil):
    def alter(task, reply):
        if not isinstance(reply, TrainedNetwork):
            return reply
        weights = reply.weights.model_copy(update={field: spoil(getattr(reply.weights, field))})
        return reply.model_copy(update={"weights": weights})

    with pytest.raises(RoundError) as refusal:
        second_round(simulation, versions, Altered(simulation.sites, alter), tmp_path / "2")
    assert refusal.value.code == "contribution_invalid"


def test_no_round_pretends_to_take_a_domain_out_of_a_network(simulation, versions, tmp_path):
    with pytest.raises(RoundError) as refusal:
        run_round(versions[2].manifest.study, 4, [], simulation.sites, versions[2].folder, tmp_path / "4", ["site/b"])
    assert refusal.value.code == "rebuild_needed"


def test_volumes_are_sliced_as_in_the_default_method_and_get_a_heat_map(tmp_path):
    site, rows = tmp_path / "data" / "site", ["path,label,patient,split"]
    site.mkdir(parents=True)
    for index in range(10):
        writers.write_series(site / str(index), writers.classic_series(*writers.phantom(degrees=3 * index, seed=index)))
        rows.append(f"{index},{'ab'[index % 2]},{index},train")
    (site / "labels.csv").write_text("\n".join(rows))
    write_study(site.parent, kind="volume", epochs=1, patch_px=8)
    (version,) = Simulation(read_data_folder(site.parent, None), tmp_path / "state").run()
    views = Predictor(version.folder).predict({"path": site / "0"}, heat_map=True).heat_map
    assert len({(view.plane, view.slice) for view in views}) == 9
    assert (np.shape(views[0].heat), np.max(views[0].heat)) == ((4, 4), 1)
