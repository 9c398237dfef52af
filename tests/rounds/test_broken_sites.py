"""One site of three goes wrong. The published model must stay as good as it was."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from wardround.learning.separation import Separation

from tests.rounds.federation import Altered, simulation_of, write_site, write_study
from wardround.errors import RoundError
from wardround.learning.statistics import Sample, class_means
from wardround.model.version import read_weights
from wardround.model.vit.adapter import DynamicRank, active_factors, expand_factors, max_b_norm
from wardround_cli.simulation.report import figures

# Each changes one field of one step's reply, past pydantic, as a faulty site might.
FAULTS = {
    "NaN means": ("means", "means", lambda means: means * np.nan),
    "too few features": ("means", "means", lambda means: means[:, :5]),
    "means longer than any embedding": ("means", "means", lambda means: 2 * means),
    "a billion cases": ("means", "counts", lambda counts: counts * 10**9),
    "negative counts": ("means", "counts", lambda counts: -counts),
    "no covariance": ("scatter", "scatter", lambda scatter: -scatter),
    "a huge variance": ("scatter", "mean_variance", lambda variance: 1e9),
    "huge losses": ("losses", "sums", lambda sums: sums + np.float32(1e9)),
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
    return simulation_of(folder, tmp_path_factory.mktemp("state"))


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


def test_an_earlier_site_that_breaks_later_counts_as_absent(simulation):
    last = list(simulation.run(faulty(simulation, 3, *FAULTS["NaN means"]), "later"))[-1].manifest
    assert [result.absent for result in last.domains] == [None, "contribution_invalid", None]
    assert figures(last.domains)["accuracy"] == 100


def test_a_ruinous_b_within_the_bound_is_not_published(simulation):
    def noise(u):
        return np.random.default_rng(0).normal(0, 0.13, u.shape).astype(np.float16)

    first, second, _ = simulation.run(faulty(simulation, 2, "factors", "u_columns", noise), "ruinous")
    assert figures(second.manifest.domains)["accuracy"] == figures(first.manifest.domains)["accuracy"] == 100


def test_a_merge_that_nobody_can_judge_is_not_published(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 10, "green": 10})
    write_study(tmp_path / "data", tiny_backbone)
    [version] = simulation_of(tmp_path / "data", tmp_path / "state").run()
    assert not read_weights(version.folder, version.manifest)[0].b.any()
    assert version.manifest.domains[0].mean_rank >= 4, "its B is kept for later"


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


@given(st.integers(0, 1000), st.integers(2, 5))
def test_f_is_fishers_and_tells_true_labels_from_random_ones(seed, classes):
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(classes, 50, generator=generator)

    def separation(shuffled):
        labels = torch.arange(200) % classes
        points = torch.nn.functional.normalize(centres[labels] + 2 * torch.randn(200, 50, generator=generator))
        labels = labels[torch.randperm(200, generator=generator)] if shuffled else labels
        counts, means = class_means(Sample(points, labels, torch.arange(200)), classes)
        between, within = ((means[labels] - each).square().sum() for each in (points.mean(dim=0), points))
        found = Separation.of(counts, means, squared_length=1)
        assert found.f == pytest.approx(float(between / (classes - 1) / (within / (200 - classes))), rel=1e-3)
        return found

    others = [separation(shuffled=False)]
    assert (separation(False).looks_random(others), separation(True).looks_random(others)) == (False, True)


def test_a_site_shrinks_its_own_b_to_the_bound():
    adapter = DynamicRank(depth=1, width=16, max_rank=4, min_rank=4)
    adapter.u.data[0, 0], adapter.u.data[0, 1] = 5.0, 0.125
    norms = torch.linalg.matrix_norm(expand_factors(*active_factors(adapter)))
    assert norms[0].tolist() == pytest.approx([max_b_norm(16), 1, 0, 0], rel=1e-3)
