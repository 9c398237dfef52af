import json
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks import adapter_loss, figures, privacy, trust
from benchmarks.accuracy import ALONE, measure
from benchmarks.baselines import CEILING
from benchmarks.figures import Answers
from benchmarks.predictions import OURS, OWN_MODELS
from benchmarks.tables import plot, tables
from benchmarks.variants import VARIANTS
from tests.rounds.federation import write_site, write_study
from wardround.model.vit.network import Network
from wardround_cli.simulation import report
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_client.consent.policy import Policy
from wardround_server.rounds import gate

TRUSTING = Policy(level="trusting")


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
    assert figures.forgetting(truth, [Answers.always_given(then), Answers.always_given(last)]) == 50


def test_an_unfamiliar_answer_is_wrong():
    truth = figures.Truth(labels=np.array([0, 0, 0, 1]), domains=np.zeros(4, int), patients=np.arange(4))
    answers = Answers(np.eye(2)[truth.labels], unfamiliar=np.array([False, False, False, True]))
    results = figures.figures(truth, [answers])
    assert (results["accuracy"], results["balanced_accuracy"], results["unfamiliar_percent"]) == (75, 50, 25)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_backbone):
    """Blue and grey look alike, so no method can be right on more than about four cases in five."""
    folder = tmp_path_factory.mktemp("benchmark")
    write_site(folder / "data" / "a", {"red": 45, "green": 45})
    write_site(folder / "data" / "b", {"green": 15, "blue": 15, "grey": 15}, looks={"grey": "blue"})
    write_study(folder / "data", tiny_backbone)
    return folder


@pytest.fixture(scope="module")
def data(folder):
    return read_data_folder(folder / "data", None)


@pytest.fixture(scope="module")
def results(folder, data):
    """Every merge is used, or no change to the training would show."""
    with patch.object(gate, "is_better", return_value=True):
        return measure(data, folder / "state", TRUSTING, attacks=2, variants=VARIANTS)


def test_the_benchmark_agrees_with_simulate(folder, data, results):
    simulated = report.figures(list(Simulation(data, folder / "state", TRUSTING).run())[-1].manifest.domains)
    assert results["methods"][OURS]["accuracy"] == pytest.approx(simulated["accuracy"])
    assert results["methods"][OURS]["balanced_accuracy"] == pytest.approx(simulated["balanced_accuracy"])


@pytest.mark.parametrize("method", ["Frozen class means", "RanPAC's head", CEILING, ALONE, OWN_MODELS, *VARIANTS])
def test_every_method_gets_the_plain_classes_right(results, method):
    recalls = dict(zip(results["labels"], results["methods"][method]["recalls"], strict=True))
    assert (recalls["red"], recalls["green"]) == (100, 100)


def test_each_variant_changes_the_predictions(results):
    errors = {name: results["methods"][name]["calibration_error"] for name in (OURS, *VARIANTS) if name != "paper"}
    # So narrow a backbone computes in floats anyway.
    assert errors.pop("floats") == pytest.approx(errors[OURS], abs=1e-5)
    assert len(set(errors.values())) == len(errors)


def test_the_membership_test_sees_a_trusting_study_leak(results):
    assert results["membership"]["worst_auc"] > 0.75


def test_the_loss_test_catches_a_b_that_suits_only_its_own_patients(folder, data, results, monkeypatch):
    def embedded(site, factors, indices):
        """Each of the others looks like a case of another class."""
        train, others = site.splits["train"], site.splits["val"] + site.splits["test"]
        cases = site.sample(site.frozen(), "train", "val", "test")
        points = cases.embeddings.clone()
        for row in range(len(train), len(points)):
            points[row] = cases.embeddings[cases.labels != cases.labels[row]][0]
        return points[torch.tensor(train + others).argsort()[indices]]

    assert results["membership"]["adapter_auc"] == pytest.approx(0.5, abs=0.2)
    monkeypatch.setattr(adapter_loss, "_embedded", embedded)
    simulation = Simulation(data, folder / "state", TRUSTING)
    assert adapter_loss.adapter_auc(simulation, list(simulation.run())[-1]) > 0.7


def test_results_come_as_tables_and_a_plot(results, tmp_path):
    assert "| Majority class | 40.0 (" in tables(results)
    plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_folds_under_noise_test_every_patient_and_embed_nothing_again(folder, data, results, monkeypatch):
    monkeypatch.delattr(Network, "embed")
    folded = measure(data, folder / "state", folds=2, repeats=2, skip=["membership"])
    ours = folded["methods"][OURS]
    assert ours["runs"] == 2
    assert ours["spread"]["accuracy"] > 0
    # Of all 160 patients, 70 are green.
    assert folded["methods"]["Majority class"]["accuracy"] == pytest.approx(100 * 70 / 160)
    assert folded["methods"][CEILING]["recalls"][:2] == [100, 100]
    assert ours["accuracy_by_round"][0] > 90
    assert " ± " in tables(folded)


def test_folds_train_from_pixels_where_the_policy_lets_them(folder, data):
    folded = measure(data, folder / "state", TRUSTING, folds=2, repeats=1, skip=["membership", "baselines"])
    assert all(folded["ranks"].values())
    assert min(folded["methods"][OURS]["recalls"][:2]) > 90


def test_the_curve_runs_from_strict_to_an_epsilon_that_no_site_can_meet(folder, monkeypatch, capsys, tmp_path):
    options = ["--state", folder / "state", "--repeats", 1, "--attacks", 2, "--json", "--plot", tmp_path / "curve.png"]
    monkeypatch.setattr("sys.argv", [str(each) for each in ("privacy", folder / "data", *options)])
    monkeypatch.setattr(privacy, "LOOSER_LIMITS", (0.95,))
    monkeypatch.setattr(privacy, "EPSILONS", (0.1, 8))
    privacy.main()
    points = {each["name"]: each for each in json.loads(capsys.readouterr().out)}
    assert list(points) == ["strict", "standard", "limit 0.95", "trusting", "epsilon 0.1", "epsilon 8"]
    assert points["epsilon 0.1"]["methods"][OURS]["accuracy"] == 0
    assert points["epsilon 8"]["limit"] == pytest.approx(0.88, abs=0.005)
    assert points["strict"]["membership"]["worst_auc"] < points["trusting"]["membership"]["worst_auc"]
    assert "| epsilon 0.1 | 0.51 | - | - | 0.0 |" in privacy.curve_table(list(points.values()))
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_trust_counts_unfamiliar_cases_by_site(folder, data, monkeypatch, capsys):
    model = list(Simulation(data, folder / "state", TRUSTING).run())[-1].folder
    arguments = ("trust", model, folder / "data", folder / "data", "--state", folder / "state")
    monkeypatch.setattr("sys.argv", [str(each) for each in arguments])
    trust.main()
    # Only the first site has red pictures, 5 to test, and only the second has blue ones, 10 to test.
    printed = capsys.readouterr().out
    assert re.search(r"\| a \| 0 of 10 \(0.0%\) \| [56] of 10 ", printed)
    assert re.search(r"\| b \| 0 of 15 \(0.0%\) \| 1[01] of 15 ", printed)
