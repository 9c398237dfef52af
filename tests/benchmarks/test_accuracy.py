import numpy as np
import pytest

from benchmarks import figures, privacy
from benchmarks.accuracy import OURS, measure
from benchmarks.membership import CONTROL, Attempt
from benchmarks.tables import plot, tables
from benchmarks.variants import VARIANTS
from tests.rounds.federation import simulation_of, write_site, write_study
from wardround_cli.simulation import report
from wardround_cli.simulation.data_folder import read_data_folder


def test_auc_counts_ties_half():
    assert figures.auc(np.array([3, 2, 2, 1]), np.array([True, True, False, False])) == 3.5 / 4


def test_calibration_error_is_the_gap_in_each_bin():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    assert figures.calibration_error(np.array([0, 1, 1, 1]), probabilities) == pytest.approx((0.45 + 0.35) / 2)


def test_forgetting_is_among_the_classes_known_then():
    truth = figures.Truth(labels=np.array([0, 1, 2, 2]), domains=np.array([0, 0, 0, 1]), patients=np.arange(4))
    then = np.array([[0.9, 0.1, 0], [0.1, 0.9, 0], [0.5, 0.5, 0]])
    # The first case is now taken for the new class, which is not forgetting. The second is forgotten.
    last = np.array([[0.2, 0.1, 0.7], [0.6, 0.3, 0.1], [0, 0, 1], [1, 0, 0]])
    assert figures.forgetting(truth, [then, last]) == 50


def test_a_score_that_only_knows_the_class_finds_no_member():
    labels, members = np.array([0, 0, 0, 0, 1, 1, 1, 1]), np.array([1, 1, 1, 0, 1, 0, 0, 0], bool)
    assert Attempt("a", "means", -labels, labels, members, np.full(8, 30)).auc() == 0.5


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_backbone):
    """Blue and grey look alike, so no method can be right on more than about four cases in five."""
    folder = tmp_path_factory.mktemp("benchmark")
    write_site(folder / "data" / "a", {"red": 45, "green": 45})
    write_site(folder / "data" / "b", {"green": 15, "blue": 15, "grey": 15}, looks={"grey": "blue"})
    write_study(folder / "data", tiny_backbone)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return measure(read_data_folder(folder / "data", None), folder / "state", VARIANTS)


def test_the_benchmark_agrees_with_simulate(folder, results):
    simulated = report.figures(list(simulation_of(folder / "data", folder / "state").run())[-1].manifest.domains)
    assert results["methods"][OURS]["accuracy"] == pytest.approx(simulated["accuracy"])
    assert results["methods"][OURS]["balanced_accuracy"] == pytest.approx(simulated["balanced_accuracy"])


@pytest.mark.parametrize("method", ["Frozen class means", "RanPAC's head", *VARIANTS])
def test_every_method_gets_the_plain_classes_right(results, method):
    recalls = dict(zip(results["labels"], results["methods"][method]["recalls"], strict=True))
    assert (recalls["red"], recalls["green"]) == (100, 100)


def test_each_variant_changes_the_predictions(results):
    errors = {name: results["methods"][name]["calibration_error"] for name in (OURS, *VARIANTS) if name != "paper"}
    # So narrow a backbone computes in floats anyway.
    assert errors.pop("floats") == pytest.approx(errors[OURS], abs=1e-5)
    # The second site has something to fuse with only if the first round's merge was published.
    assert (errors.pop("no-fusion") != errors[OURS]) == (results["verdicts"][0]["candidate"] == "merged")
    assert len(set(errors.values())) == len(errors)


def test_the_membership_test_catches_an_exact_covariance(results):
    assert all(site[CONTROL] > 0.95 > site["worst"] for site in results["membership"]["auc"].values())


def test_results_come_as_tables_and_a_plot(results, tmp_path):
    assert "| Majority class | 40.0 (" in tables(results)
    plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_privacy_benchmark_runs_where_a_class_is_too_small_to_send(tmp_path, tiny_backbone, monkeypatch, capsys):
    write_site(tmp_path / "data" / "a", {"red": 60, "green": 60, "blue": 3})
    write_study(tmp_path / "data", tiny_backbone)
    monkeypatch.setattr("sys.argv", ["privacy", str(tmp_path / "data"), "--state", str(tmp_path / "state")])
    monkeypatch.setattr(privacy, "EPSILONS", (50.0,))
    privacy.main()
    assert "| Every site | 66.7 / 66.7 | 66.7 / 66.7 |" in capsys.readouterr().out
