"""Statistics and whitening, against hand calculations and plain NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from wardround.learning.whitening import Pooled, build_basis, build_head, pool_means

from wardround.learning import calibration, metrics, statistics
from wardround.learning.accuracy import accuracy, balanced_accuracy
from wardround.learning.statistics import Sample


def sample(embeddings, labels, patients=None):
    patients = range(len(labels)) if patients is None else patients
    return Sample(*map(torch.as_tensor, (np.float32(embeddings), labels, list(patients))))


def random_sample(cases, features, seed=0):
    random = np.random.default_rng(seed)
    return sample(random.normal(size=(cases, features)) * np.linspace(1, 3, features), np.arange(cases) % 2)


def covariance(of):
    return np.mean([np.cov(of.embeddings[of.labels == label].numpy().T, bias=True) for label in (0, 1)], axis=0)


def two_classes():
    """Means at (3, 1) and (-1, 1), with three times as many cases in the first."""
    means = torch.tensor([[3.0, 1], [0, 0], [-1, 1]])
    return Pooled(torch.tensor([30, 0, 10]), means, between=torch.tensor([[0.0, 4]]), mean_variance=1)


def head_of_two():
    return build_head(two_classes(), torch.eye(2), torch.tensor([[4.0, 0], [0, 9]]), prior_weight=0.5)


def test_a_patient_with_many_cases_counts_once_in_a_mean():
    counts, means = statistics.class_means(sample([[0], [2], [4], [10], [7]], [0, 0, 0, 0, 2], [0, 0, 0, 1, 0]), 4)
    assert counts.tolist() == [4, 0, 1, 0]
    assert means.flatten().tolist() == pytest.approx([6, 0, 7, 0])


@given(st.integers(1, 12), st.integers(0, 100))
def test_the_ridge_solve_is_the_same_with_few_rows_and_many(rows, seed):
    random = np.random.default_rng(seed)
    factor, targets = random.normal(size=(rows, 6)), random.normal(size=(2, 6))
    expected = targets @ np.linalg.inv(factor.T @ factor + 0.3 * np.eye(6))
    solved = statistics.solve_ridge(torch.tensor(factor), torch.tensor(targets), 0.3)
    np.testing.assert_allclose(solved, expected, atol=1e-5)


@pytest.mark.parametrize(("patients", "ridge"), [(1000, 20), (500, 45)])
def test_directions_solve_the_covariance_with_a_ridge_that_rises_as_a_site_shrinks(patients, ridge):
    own, targets, between = random_sample(patients, 4), torch.eye(4)[:2], torch.tensor([[5.0, 5, 0, 0]])
    system = covariance(own) + (between.T @ between).numpy() + ridge * covariance(own).trace() / 4 * np.eye(4)
    np.testing.assert_allclose(statistics.directions(own, targets, between), np.linalg.inv(system)[:2], atol=1e-7)


def test_few_patients_send_no_directions_however_many_cases_they_have():
    many = random_sample(1000, 4)
    few = Sample(many.embeddings, many.labels, many.patients % 399)
    assert statistics.directions(few, torch.eye(4), torch.zeros(0, 4)) is None


def test_a_scatter_leaves_only_in_a_basis_that_is_narrow_for_the_site():
    own = random_sample(20, 8)
    narrow, _ = statistics.scatter(own, torch.eye(8)[:, :4])
    np.testing.assert_allclose(narrow, covariance(own)[:4, :4], atol=1e-5)
    wide, mean_variance = statistics.scatter(own, torch.eye(8)[:, :5])
    assert wide is None
    assert mean_variance == pytest.approx(covariance(own).diagonal()[:5].mean())


def test_pooling_gives_weighted_means_and_the_scatter_between_sites():
    counts = torch.tensor([[30, 0], [10, 40]])
    means = torch.tensor([[[1.0, 0], [0, 0]], [[5, 0], [0, 2]]])
    pooled = pool_means(counts, means, 30, torch.zeros(len(counts)))
    assert pooled.counts.tolist() == [40, 40]
    assert pooled.means.tolist() == [[2, 0], [0, 2]]
    # (30 * 1^2 + 10 * 3^2) / 80 along the first axis.
    torch.testing.assert_close(pooled.between.T @ pooled.between, torch.tensor([[1.5, 0], [0, 0]]))
    assert pooled.mean_variance == pytest.approx((30 - (30 * 1 + 10 * 25 + 40 * 4) / 80) / 2)


@given(st.integers(0, 100))
def test_seven_classes_give_an_orthonormal_basis_of_18_that_holds_the_directions(seed):
    torch.manual_seed(seed)
    pooled = pool_means(torch.randint(5, 50, (3, 7)), torch.randn(3, 7, 40), 60, torch.zeros(3))
    directions = pooled.targets @ torch.randn(40, 40)
    basis = build_basis(pooled, directions)
    torch.testing.assert_close(basis.T @ basis, torch.eye(18), atol=1e-5, rtol=0)
    torch.testing.assert_close(directions @ basis @ basis.T, directions, atol=1e-3, rtol=0)


def test_the_head_compares_by_cosine_after_whitening():
    head = head_of_two().with_scale(3.0)
    # Centred on (1, 1), and divided by 2 and by sqrt(9 + 16), (3, 11) is (1, 2). Lifted, its length is 3.
    case = torch.tensor([[3.0, 11]])
    assert head.label_ids.tolist() == [0, 2]
    assert head.cosines(case)[0].tolist() == pytest.approx([1 / 3, -1 / 3])
    assert head.logits(case)[0].tolist() == pytest.approx([1 + math.log(0.75) / 2, -1 + math.log(0.25) / 2])
    assert head.classify(torch.tensor([[3.0, 11], [-5, 0]])).tolist() == [0, 2]


def test_summed_losses_follow_the_grid():
    sums = calibration.summed_losses(head_of_two(), sample([[3, 11], [3, 11]], [0, 2]))
    odds = math.sqrt(3) * math.exp(2 * 4 / 3)
    assert sums[calibration.SCALES == 4].item() == pytest.approx(math.log(1 + 1 / odds) + math.log(1 + odds))


def test_the_fitted_scale_is_the_one_that_made_the_labels():
    torch.manual_seed(0)
    head, cases = head_of_two().with_scale(4.0), 3 * torch.randn(4000, 2)
    labels = head.label_ids[head.logits(cases).softmax(dim=1).multinomial(1).flatten()]
    sums = [calibration.summed_losses(head, sample(cases[half], labels[half])) for half in torch.arange(4000).chunk(2)]
    assert calibration.fit_scale(torch.stack(sums), expected=10)[0] == pytest.approx(4, rel=0.1)


def test_with_no_held_out_case_the_expected_scale_stands():
    assert calibration.fit_scale(torch.zeros(1, len(calibration.SCALES)), expected=8)[0] == 8


def test_a_comparison_counts_patients_among_the_known_classes():
    previous = head_of_two()
    means = torch.tensor([[3.0, 1], [1, 30], [-1, 1]])
    grown = build_head(Pooled(torch.tensor([10] * 3), means, torch.zeros(0, 2), 1), torch.eye(2), torch.eye(2), 0)
    labels, patients = [0, 0, 0, 0], [0, 0, 1, 2]
    before = sample([[9, 1], [9, 1], [-9, 1], [9, 1]], labels, patients)
    after = sample([[-9, 1], [-9, 1], [9, 1], [9, 40]], labels, patients)
    comparison = metrics.compare(previous, before, grown, after)
    assert (comparison.patients, comparison.worse, comparison.better, comparison.taken_for_new) == (3, 1, 1, 1)


@pytest.mark.parametrize(("worse", "better", "chance"), [(0, 0, 1), (5, 0, 1 / 32), (3, 1, 5 / 16), (0, 9, 1)])
def test_the_sign_test(worse, better, chance):
    assert metrics.sign_test(worse, better) == pytest.approx(chance)


def test_balanced_accuracy_skips_classes_with_no_case():
    confusion = metrics.count_confusion(torch.tensor([0, 0, 0, 0, 2]), torch.tensor([0, 0, 0, 1, 0]), 3).numpy()
    assert confusion.tolist() == [[3, 1, 0], [0, 0, 0], [1, 0, 0]]
    assert (accuracy(confusion), balanced_accuracy(confusion)) == (60, 37.5)
