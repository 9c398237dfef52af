"""The noise, against calculations by hand and against a test that tries to recognise the patients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import kstest, norm

from tests.method.patients import FEATURES, LIMIT, draw, noise, summary_of
from wardround.learning.blurring import count_exposure, noisy_count, whole_table
from wardround.learning.exposure import COVER, DELTA, Influence, Protection, auc_at, measured_rows, noisy_sum
from wardround.learning.private_releases import project_privately, summarise_privately
from wardround.learning.releases import project
from wardround.learning.statistics import Sample, group_means


def test_the_noise_is_gaussian_and_follows_its_key_alone():
    source = noise("a")
    first, second = source.normal(5000), source.normal(5000)
    assert kstest(first.numpy(), "norm").pvalue > 0.01
    assert torch.equal(first, noise("a").normal(5000))
    assert max(abs(np.corrcoef(first, other)[0, 1]) for other in (second, noise("b").normal(5000))) < 0.05


@given(st.integers(0, 100), st.floats(0.1, 10))
def test_the_leverages_give_the_exposure_of_leaving_each_patient_out(seed, variance):
    vectors = np.random.default_rng(seed).normal(size=(7, 10))
    others = [np.delete(vectors, row, axis=0) for row in range(7)]
    expected = [
        g @ np.linalg.solve(COVER * o.T @ o + variance * np.eye(10), g) for g, o in zip(vectors, others, strict=True)
    ]
    assert Influence(torch.tensor(vectors @ vectors.T)).exposures(variance, 7).tolist() == pytest.approx(expected)


def test_patients_who_are_nothing_alike_need_the_noise_of_the_worst_case():
    assert Influence(4 * torch.eye(5)).least_variance(0.5, 5, share=1) == pytest.approx(4 / 0.5, rel=1e-4)
    assert auc_at(Protection.at_auc(0.67).limit) == pytest.approx(0.67)


def test_a_sum_of_few_numbers_over_many_patients_needs_no_noise():
    vectors = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    summed = noisy_sum(vectors, 0.01, noise(0))
    assert summed.total.tolist() == pytest.approx(vectors.sum(dim=0).tolist(), abs=0.05)
    assert summed.exposure == pytest.approx(2 / COVER / 2000, rel=0.05)


def test_a_large_domain_is_measured_on_a_sample_that_keeps_its_rare_classes():
    labels = torch.tensor([0] * 50_000 + [2] * 4)
    assert labels[measured_rows(labels)].bincount().tolist() == [800, 0, 4]


def recognised(size, limit, repeats=60):
    """The AUC of a tester who knows the population, from a class's summary and projection together."""
    population = draw([4000, 0], seed=0).embeddings
    centre, covariance = population.mean(dim=0).double(), population.T.cov().double()
    basis = torch.linalg.qr(torch.randn(FEATURES, 12, generator=torch.Generator().manual_seed(0))).Q.T * 14
    seen, wins = torch.cat([torch.eye(FEATURES), basis]).double(), []
    for seed in range(1, repeats + 1):
        members, strangers = draw([size, 40], seed), draw([size, 0], -seed)
        summary = summary_of(members, 2, limit, seed)
        released, variances = summary.means[0], [summary.deviations[0] ** 2] * FEATURES
        projection = project(members, 2, basis, min(limit, 1e6), noise(-seed))
        released, variances = [*released, *projection.means[0]], variances + [projection.deviations[0] ** 2] * 12
        error = 2 * seen @ covariance @ seen.T / size + torch.diag(torch.tensor(variances) + 1e-9)
        expected = seen @ draw([size, 0], 1000 + seed).embeddings.double().mean(dim=0)
        weights = seen.T @ torch.linalg.solve(error, torch.tensor(released) - expected)
        inside, outside = ((each.embeddings[:size] - centre) @ weights for each in (members, strangers))
        wins.append(float((inside[:, None] > outside).float().mean()))
    return np.mean(wins)


@pytest.mark.parametrize("size", [4, 15, 60])
def test_the_noise_keeps_a_class_of_any_size_under_the_limit_and_is_not_much_more_than_that_takes(size):
    assert 0.58 < recognised(size, LIMIT) < 0.70


def test_without_noise_the_same_test_recognises_a_small_class():
    assert recognised(15, math.inf, repeats=10) > 0.9


def test_the_stated_noise_is_added_and_grows_as_a_class_shrinks():
    sample = draw([5, 20, 200], seed=0)
    summary = summary_of(sample, 3, LIMIT)
    errors = summary.means - group_means(sample.embeddings, sample.labels, 3).numpy()
    assert errors.std(axis=1) == pytest.approx(summary.deviations, rel=0.15)
    assert summary.deviations[0] > 3 * summary.deviations[1] > 30 * summary.deviations[2] > 0


def test_an_outlier_moves_a_protected_mean_little_more_than_anyone():
    sample = draw([40, 40], seed=0)
    moved = sample.embeddings.clone()
    moved[0] = -moved[0]
    first, second = (
        summary_of(each, 2, 1e4).means[0] for each in (sample, Sample(moved, sample.labels, sample.patients))
    )
    assert np.linalg.norm(first - second) < 0.5 * 2 / 40


def test_only_a_domain_that_is_large_enough_sends_noisy_axes():
    small, large = (summary_of(draw([size, size], seed=0), 2, LIMIT) for size in (15, 600))
    assert (len(small.axes), len(large.axes) >= 3, large.axes_deviation > 0) == (0, True, True)


@pytest.mark.parametrize("patients", [10, 40, 400])
def test_exact_axes_never_give_the_whole_covariance(patients):
    sample = draw([patients // 2] * 2, seed=0)
    assert 0 < len(summary_of(sample, 2).axes) <= (patients - 2) / 2


@pytest.mark.parametrize("epsilon", [1.0, 4.0, 8.0])
def test_an_epsilon_gives_the_shift_at_which_two_gaussians_differ_by_delta(epsilon):
    shift = math.sqrt(Protection.at_epsilon(epsilon).limit)
    start = epsilon / shift + shift / 2
    excess, _ = quad(lambda x: norm.pdf(x - shift) - math.exp(epsilon) * norm.pdf(x), start, start + 20, epsabs=1e-12)
    assert excess == pytest.approx(DELTA, rel=1e-3)


class Recorded:
    """Adds no noise, so that what a patient changes can be seen."""

    def normal(self, *shape):
        return torch.zeros(shape).double()


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(0, 100))
def test_one_patient_moves_the_private_releases_by_at_most_what_the_noise_covers(their_labels, seed):
    without, centre = draw([40, 40, 40], seed=0), torch.full((FEATURES,), 0.06)
    outlier = F.normalize(torch.randn(FEATURES, generator=torch.Generator().manual_seed(seed)) - 1, dim=0)
    with_them = Sample(
        torch.cat([without.embeddings, outlier.expand(len(their_labels), -1)]),
        torch.cat([without.labels, torch.tensor(their_labels)]),
        torch.cat([without.patients, torch.full((len(their_labels),), 120)]),
    )
    basis = 30 * torch.eye(FEATURES)[:6]
    first, second = (summarise_privately(each, 3, 1, centre, 4.0, 3, Recorded()) for each in (without, with_them))
    sums = [(each.means - centre.numpy()) * each.patients[:, None] for each in (first, second)]
    on_means = np.square(sums[0] - sums[1]).sum() / (first.deviations[0] * 40) ** 2
    # The second release is made given the first, as an adaptive composition assumes.
    near, far = (project_privately(each, first, basis, centre, Recorded()) for each in (without, with_them))
    on_projection = np.square((near.means - far.means) / near.deviations[:, None]).sum()
    limit = Protection.at_epsilon(4.0).limit
    assert 0.25 * limit < on_means + on_projection <= 0.87 * limit * 1.001


def test_a_private_class_of_two_is_not_released():
    summary = summarise_privately(draw([400, 2, 0], seed=0), 3, 1, None, 4.0, 3, noise(0))
    assert (summary.patients[1:].tolist(), summary.means[1:].any(), summary.epsilon) == ([0, 0], False, 4)


def test_a_count_is_exact_while_that_is_affordable_and_then_spends_its_allowance():
    assert count_exposure(30, 100) == pytest.approx(1 / COVER / 100)
    cheap, dear = (noisy_count(30, 100, allowance, noise(0)) for allowance in (0.01, 0.001))
    assert (int(cheap.total), cheap.deviation) == (30, 0)
    assert (dear.exposure, dear.deviation > 10) == (pytest.approx(0.001), True)


@given(
    st.lists(st.integers(0, 30), min_size=2, max_size=6).filter(any),
    st.floats(0, 1),
    st.floats(0, 50),
    st.integers(0, 99),
)
def test_a_blurred_table_keeps_its_totals(cases, share_right, deviation, seed):
    cases, right = torch.tensor(cases), round(share_right * sum(cases))
    noisy = deviation * noise(seed).normal(len(cases), len(cases) + 1)
    table = whole_table(noisy, torch.full((len(cases),), deviation), cases, right)
    assert (table.sum(dim=1).tolist(), int(table.trace()), int(table.min()) >= 0) == (cases.tolist(), right, True)


def test_a_table_with_no_noise_stays_as_it_is():
    table = torch.tensor([[5, 2, 1], [0, 9, 0]])
    assert torch.equal(whole_table(table.double(), torch.zeros(2), table.sum(dim=1), 14), table)
