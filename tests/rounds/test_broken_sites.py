"""One site of three goes wrong. The published model must stay as good as it was."""

import numpy as np
import pytest

from tests.rounds.federation import Altered, simulation_of, write_site, write_study
from wardround.errors import RoundError
from wardround.model.version import read_weights
from wardround_cli.simulation.report import figures

# Each changes one field of one step's reply, past pydantic, as a faulty site might.
FAULTS = {
    "NaN means": ("summary", "means", lambda means: means * np.nan),
    "too few features": ("summary", "means", lambda means: means[:, :5]),
    "means longer than any embedding": ("summary", "means", lambda means: 2 * means),
    "a billion cases": ("summary", "cases", lambda counts: counts * 10**9),
    "negative counts": ("summary", "patients", lambda counts: -counts),
    "axes near the largest float": ("summary", "axes", lambda axes: np.full_like(axes, 3e38)),
    "noise near the largest float": ("summary", "deviations", lambda each: np.full_like(each, 3e38)),
    "a huge variance": ("summary", "within", lambda variance: 1e9),
    "no variance": ("summary", "within", lambda variance: 1e-300),
    "a huge curve": ("curve", "sums", lambda sums: sums + np.float32(1e9)),
    "a huge gain": ("comparison", "gain", lambda gain: 1e30),
    "a huge B": ("factors", "u_columns", lambda u: np.full_like(u, 100)),
    "an infinite B": ("factors", "v_rows", lambda v: np.full_like(v, np.inf)),
}


@pytest.fixture(scope="module")
def simulation(tmp_path_factory, tiny_backbone):
    folder = tmp_path_factory.mktemp("data")
    write_site(folder / "a", {"red": 60, "green": 60})
    write_site(folder / "b", {"red": 30, "green": 30})
    write_site(folder / "c", {"red": 10, "blue": 10})
    write_study(folder, tiny_backbone)
    return simulation_of(folder, tmp_path_factory.mktemp("state"), "trusting")


def faulty(simulation, round_, step, field, change):
    def alter(task, reply):
        if (task.round, task.domain.name, reply.step) != (round_, "b", step):
            return reply
        return reply.model_copy(update={field: change(getattr(reply, field))})

    return Altered(simulation.sites, alter)


@pytest.mark.parametrize("fault", FAULTS)
def test_an_impossible_reply_ends_its_round_by_name_and_makes_no_version(simulation, fault):
    with pytest.raises(RoundError, match="Site b") as refusal:
        list(simulation.run(faulty(simulation, 2, *FAULTS[fault]), fault))
    assert refusal.value.code == "contribution_invalid"
    assert [path.name for path in (simulation.folder / fault).iterdir()] == ["1"]


@pytest.mark.parametrize("field", ["basis", "means", "deviations", "scatter"])
def test_nor_is_an_impossible_projection_used(tmp_path, tiny_backbone, field):
    for name in "ab":
        write_site(tmp_path / "data" / name, {"red": 10, "green": 10})
    write_study(tmp_path / "data", tiny_backbone)
    protected = simulation_of(tmp_path / "data", tmp_path / "state")
    with pytest.raises(RoundError, match="Site b"):
        list(protected.run(faulty(protected, 2, "projection", field, lambda each: np.full_like(each, 3e38))))


def test_an_earlier_site_that_breaks_later_counts_as_absent(simulation):
    last = list(simulation.run(faulty(simulation, 3, *FAULTS["NaN means"]), "later"))[-1].manifest
    assert [result.absent for result in last.domains] == [None, "contribution_invalid", None]
    assert figures(last.domains)["accuracy"] == 100


def test_a_ruinous_b_within_the_bound_is_not_published(simulation):
    def noise(u):
        return np.random.default_rng(0).normal(0, 0.05, u.shape).astype(np.float16)

    first, second, _ = simulation.run(faulty(simulation, 2, "factors", "u_columns", noise), "ruinous")
    assert second.manifest.verdict.candidate == "statistics"
    for result in (*first.manifest.domains, *second.manifest.domains):
        assert np.trace(result.confusion) == np.sum(result.confusion) >= 8


def test_nobody_trains_a_b_that_nobody_could_judge(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 10, "green": 10})
    write_study(tmp_path / "data", tiny_backbone)
    [version] = simulation_of(tmp_path / "data", tmp_path / "state", "trusting").run()
    assert not read_weights(version.folder, version.manifest)[0].b.any()
    assert version.manifest.domains[0].mean_rank is None
    assert "only 4 patients could judge it" in version.manifest.verdict.training


def test_shuffled_labels_are_held_back_even_with_no_held_out_patients(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 15, "green": 15})
    write_site(tmp_path / "data" / "b", {"red": 30, "green": 30, "blue": 30})
    write_study(tmp_path / "data", tiny_backbone)
    head, *rows = (line.split(",") for line in (tmp_path / "data" / "b" / "labels.csv").read_text().splitlines())
    labels = np.random.default_rng(0).permutation([row[1] for row in rows])
    shuffled = [head, *([row[0], label, *row[2:]] for row, label in zip(rows, labels, strict=True))]
    (tmp_path / "data" / "b" / "labels.csv").write_text("\n".join(map(",".join, shuffled)))
    _, second = simulation_of(tmp_path / "data", tmp_path / "state").run()
    assert not second.manifest.verdict.accepted
    assert "The labels of b/b look random" in second.manifest.verdict.reason
