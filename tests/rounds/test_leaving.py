"""A domain is withdrawn or sent again, and the study is rebuilt."""

import shutil

import numpy as np
import pytest

from tests.rounds.federation import favouring_merges, offline, simulation_of, write_site, write_study
from wardround.errors import RoundError
from wardround.model.predictor import Predictor
from wardround.model.version import read_weights
from wardround_server.rounds.rebuild import rebuild
from wardround_server.rounds.run import run_round
from wardround_server.rounds.stored import read_contributions, write_contributions


@pytest.fixture(scope="module")
def data(tmp_path_factory, tiny_backbone):
    folder = tmp_path_factory.mktemp("data")
    write_site(folder / "a", {"red": 60, "green": 60})
    write_site(folder / "b", {"red": 12, "green": 12})
    write_site(folder / "c", {"red": 10, "blue": 10})
    write_study(folder, tiny_backbone)
    return folder


@pytest.fixture(scope="module")
def last(simulation):
    """The third version. Sites favour each newer adapter, so that it holds every B."""
    version = list(simulation.run(favouring_merges(simulation.sites)))[-1]
    assert [each.merged for each in read_contributions(version.folder)] == [True] * 3
    return version


def with_b_changed(version, folder):
    """A copy of the version as it would be had site b sent something else."""
    a, b, c = read_contributions(shutil.copytree(version.folder, folder))
    b = b.model_copy(update={"summary": a.summary, "factors": a.factors})
    write_contributions(folder, {each.domain: each for each in (a, b, c)})
    return folder


@pytest.mark.parametrize("others_offline", [False, True])
def test_a_withdrawal_leaves_nothing_of_the_domain(data, simulation, last, tmp_path, others_offline):
    sites, study = (
        offline(simulation.sites, lambda task: others_offline or task.domain.name == "b"),
        last.manifest.study,
    )
    manifest = run_round(study, 4, [], sites, last.folder, tmp_path / "4", leaving=["b/b"])
    assert (manifest.verdict.accepted, [result.domain.name for result in manifest.domains]) == (True, ["a", "c"])
    assert not np.array_equal(
        read_weights(tmp_path / "4", manifest)[0].b, read_weights(last.folder, last.manifest)[0].b
    )
    other = run_round(study, 4, [], sites, with_b_changed(last, tmp_path / "3"), tmp_path / "other", leaving=["b/b"])
    assert other.weights_sha256 == manifest.weights_sha256
    assert Predictor(tmp_path / "4").predict({"path": data / "c" / "c-blue-12.png"}).label == "blue"


def test_the_last_domains_cannot_leave_a_model_behind(simulation, last, tmp_path):
    with pytest.raises(RoundError) as refusal:
        run_round(last.manifest.study, 4, [], simulation.sites, last.folder, tmp_path / "4", ["a/a", "b/b", "c/c"])
    assert refusal.value.code == "too_few_classes"


def test_a_domain_sent_again_keeps_nothing_of_its_earlier_release(data, last, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    write_site(tmp_path / "data" / "b", {"red": 7, "green": 7})
    changed = simulation_of(tmp_path / "data", tmp_path / "state", "trusting")
    study, again = last.manifest.study, changed.arrivals[1].ref
    manifest = run_round(study, 4, [again], changed.sites, last.folder, tmp_path / "4")
    assert [(result.domain.name, result.cases) for result in manifest.domains[1:]] == [("c", 20), ("b", 14)]
    assert manifest.verdict.comparison.patients >= 10
    other = run_round(study, 4, [again], changed.sites, with_b_changed(last, tmp_path / "3"), tmp_path / "other")
    assert other.weights_sha256 == manifest.weights_sha256


def test_a_rebuild_equals_a_federation_that_the_site_never_joined(data, simulation, last, tmp_path):
    shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("b"))
    never = list(simulation_of(tmp_path / "data", tmp_path / "state", "trusting").run())[-1].manifest
    history = [[simulation.arrivals[index].ref] for index in (0, 2)]
    rebuilt = rebuild(last.manifest.study, 5, history, simulation.sites, tmp_path / "models" / "5")
    assert (rebuilt.weights_sha256, rebuilt.version, rebuilt.parent) == (never.weights_sha256, 5, None)
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["5"]


def test_a_rebuild_names_a_site_that_drops_out(simulation, last, tmp_path):
    history = [[arrival.ref] for arrival in simulation.arrivals]
    sites = offline(simulation.sites, lambda task: (task.domain.name, task.request.step) == ("a", "compare"))
    with pytest.raises(RoundError, match=r"Site a .* is offline"):
        rebuild(last.manifest.study, 5, history, sites, tmp_path / "5")
