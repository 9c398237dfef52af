"""Three domains: the second brings new classes, and the third none."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.drdn.tiny import write_study
from tests.imaging import writers
from tests.rounds.federation import COLOURS, Altered, offline, write_site
from wardround.errors import Cancelled, RoundError
from wardround.evaluation.confusion import accuracy
from wardround.model.predictor import Predictor
from wardround.model.version import read_model, read_weights
from wardround.protocol.replies import Comparison, Summary, TrainedNetwork
from wardround.protocol.results import Aims
from wardround.protocol.tasks import TrainNetwork
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import open_domain
from wardround_client.work import checkpoints
from wardround_client.work import drdn as teaching
from wardround_server.console.report import Report
from wardround_server.rounds.evaluation import evaluate
from wardround_server.rounds.run import run_round
from wardround_server.rounds.thresholds import fit_again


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


def write_stripes(path, colour):
    stripes = 60 * np.sin(np.arange(32) / 2)[:, None, None] * np.ones((32, 3))
    Image.fromarray((COLOURS[colour] + stripes).astype(np.uint8)).save(path)


def recording(sites, requests):
    return Altered(sites, lambda task, reply: requests.append(task.request) or reply)


def test_a_network_is_evaluated_too_and_a_validating_domain_is_protected(simulation, versions, data, tmp_path):
    taught, later = simulation.arrivals[0], simulation.arrivals[2]
    folder = shutil.copytree(versions[0].folder, tmp_path / "version")
    manifest = fit_again(taught.study, 4, Aims(sensitivities={0: 0.5}), simulation.sites, folder)
    [internal] = evaluate(taught.study, 5, [taught.ref], simulation.sites, folder).domains
    assert internal.sent.gain is None and internal.sent.overall.flagged[0].cases == 5

    domain = open_domain(
        data / "c", later.study.settings, later.study.labels, tmp_path / "cache", None, 0, validates=True
    )
    sites = replace(simulation.sites_in(tmp_path / "site"), policy=Policy(validates=True))
    ref = later.ref.model_copy(update={"digest": domain.digest})
    evaluated = evaluate(later.study, 6, [ref], sites, folder).domains
    assert evaluated[0].sent.policy == "standard"
    report = Report(manifest, [internal, *evaluated], later.study.labels)
    assert report.external.recalls["blue"].right == 0, "a class that came after the version counts as wrong"


def test_a_round_with_new_classes_is_a_task_and_one_without_trains_only_the_backbone(simulation, versions):
    first, second, third = map(weights_of, versions)
    assert [each.task_sizes.tolist() for each in (first, second, third)] == [[2], [2, 2], [2, 2]]
    assert np.array_equal(first.tokens, second.tokens[:1]) and np.array_equal(first.heads, second.heads[:2])
    assert np.array_equal(second.tokens, third.tokens) and np.array_equal(second.heads, third.heads)
    assert not np.array_equal(second.backbone, third.backbone)
    assert all(each.manifest.verdict.accepted for each in versions)
    assert versions[2].manifest.verdict.comparison.patients >= 10
    assert accuracy(sum(simulation.answers(versions[2], simulation.arrivals).values())) >= 90


def test_the_served_files_hold_no_decoder_and_predict_what_the_sites_scored(data, versions, tmp_path):
    for name in ("manifest.json", "model.safetensors"):
        shutil.copy(versions[0].folder / name, tmp_path)
    network = {"backbone", "tokens", "heads", "classes", "task_sizes"}
    classifier = {"label_ids", "counts", "centre", "projection", "prototypes", "scale", "log_prior"}
    regions = {"centres", "radii", "whitenings"}
    assert set(safetensors.numpy.load_file(tmp_path / "model.safetensors")) == network | classifier | regions
    predictor, names, confusion = Predictor(tmp_path), ["green", "red", None], np.zeros((2, 3), int)
    for true, index in np.ndindex(2, 5):
        prediction = predictor.predict({"path": data / "a" / f"a-{names[true]}-{50 + index}.png"})
        confusion[true, names.index(prediction.label)] += 1
    assert np.array_equal(confusion, predictor.manifest.domains[0].answers)
    assert predictor.predict({"path": data / "a" / "a-red-0.png"}).warnings == ()
    assert predictor.predict({"path": data / "b" / "b-blue-0.png"}).unfamiliar


def test_a_small_domain_has_a_region_and_a_strange_picture_has_none(data, versions, tmp_path):
    """The stripes have the colour of a class, on average."""
    predictor = Predictor(versions[1].folder)
    prediction = predictor.predict({"path": data / "b" / "b-blue-12.png"})
    assert (prediction.label, prediction.warnings) == ("blue", ())
    write_stripes(tmp_path / "stripes.png", "blue")
    assert predictor.predict({"path": tmp_path / "stripes.png"}).unfamiliar


def test_a_site_counts_its_unfamiliar_test_cases_as_wrong(tmp_path):
    write_site(tmp_path / "data" / "a", {"red": 20, "green": 20})
    write_stripes(tmp_path / "data" / "a" / "a-red-20.png", "red")
    write_study(tmp_path / "data")
    (version,) = Simulation(read_data_folder(tmp_path / "data", None), tmp_path / "state").run()
    assert version.manifest.domains[0].answers.tolist() == [[5, 0, 0], [0, 4, 1]]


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
    assert len(manifest.trust.support) == 4
    then, now = (
        read_model(*each)[2] for each in ((versions[0].folder, versions[0].manifest), (tmp_path / "2", manifest))
    )
    assert np.array_equal(now.whitenings[:1], then.whitenings), "its region outlives the network"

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


@pytest.mark.parametrize(
    "spoil",
    [
        lambda appearance: None,
        lambda appearance: appearance.model_copy(update={"centre": appearance.centre[1:]}),
        lambda appearance: appearance.model_copy(update={"whitening": appearance.whitening * 1e30}),
    ],
)
def test_an_appearance_that_no_site_could_have_fails_the_round(simulation, versions, tmp_path, spoil):
    def alter(task, reply):
        return reply.model_copy(update={"appearance": spoil(reply.appearance)}) if isinstance(reply, Summary) else reply

    with pytest.raises(RoundError) as refusal:
        second_round(simulation, versions, Altered(simulation.sites, alter), tmp_path / "2")
    assert refusal.value.code == "contribution_invalid"


@pytest.mark.parametrize("is_offline", [True, False])
@pytest.mark.parametrize("looks", [{}, {"red": "green", "green": "red"}])
def test_where_nobody_can_judge_only_an_arrival_whose_labels_agree_gets_in(tmp_path, looks, is_offline):
    """The earlier site is too small to hold patients out, and the arrival has most of each class."""
    write_site(tmp_path / "data" / "a", {"red": 12, "green": 12})
    write_site(tmp_path / "data" / "b", {"red": 20, "green": 20}, looks)
    write_study(tmp_path / "data", epochs=12)
    simulation = Simulation(read_data_folder(tmp_path / "data", None), tmp_path / "state")
    sites = offline(simulation.sites, lambda task: is_offline and (task.round, task.domain.name) == (2, "a"))
    verdict = list(simulation.run(sites))[1].manifest.verdict
    assert (verdict.accepted, verdict.comparison) == (not looks, None)
    assert ("No earlier site could judge it" in verdict.reason) == verdict.accepted


def test_forgetting_at_a_site_with_no_held_out_patients_is_told_from_its_statistics(tmp_path):
    write_site(tmp_path / "data" / "a", {"red": 12, "green": 12})
    write_site(tmp_path / "data" / "b", {"blue": 12, "grey": 12})
    write_study(tmp_path / "data", epochs=12, prototypes=False)
    simulation = Simulation(read_data_folder(tmp_path / "data", None), tmp_path / "state")

    def forget(task, reply):
        if task.round == 1 or not isinstance(reply, TrainedNetwork):
            return reply
        noise = np.random.default_rng(0).normal(0, 1, reply.weights.backbone.shape).astype(np.float32)
        return reply.model_copy(update={"weights": reply.weights.model_copy(update={"backbone": noise})})

    verdict = list(simulation.run(Altered(simulation.sites, forget)))[1].manifest.verdict
    assert not verdict.accepted and "It would do harm at a/a" in verdict.reason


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
