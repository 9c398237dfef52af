"""From the domains' releases to a classifier, against hand calculations and plain NumPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.method.patients import FEATURES, LIMIT, draw, share_right, statistics_of, summary_of
from wardround.evaluation.confusion import accuracy, balanced_accuracy
from wardround.learning.agreement import Agreement, Separation
from wardround.learning.estimate import MAX_BASIS_WIDTH, Estimate
from wardround.learning.familiarity import familiar_regions, is_unfamiliar
from wardround.learning.statistics import Sample, folds_of, leading_mixes
from wardround.protocol.tasks import Statistics


def test_a_patient_with_many_cases_counts_once_in_a_mean():
    points = torch.tensor([[0.0], [2], [4], [10], [7], [9]])
    summary = summary_of(Sample(points, torch.tensor([0, 0, 0, 0, 2, 2]), torch.tensor([0, 0, 0, 1, 0, 2])), 4)
    assert (summary.cases.tolist(), summary.patients.tolist()) == ([4, 0, 2, 0], [2, 0, 2, 0])
    assert summary.means.flatten().tolist() == pytest.approx([6, 0, 8, 0])


def test_the_axes_are_the_leading_part_of_the_covariance():
    sample = draw([300, 300], seed=0)
    covariance = np.mean([np.cov(sample.embeddings[sample.labels == label].numpy().T) for label in (0, 1)], axis=0)
    summary = summary_of(sample, 2)
    assert np.square(summary.axes).sum(axis=1) == pytest.approx(np.linalg.eigvalsh(covariance)[::-1][:64], rel=1e-3)
    assert summary.within == pytest.approx(covariance.trace(), rel=1e-3)


@pytest.mark.parametrize("rows", [20, 500])
def test_a_few_mixes_of_many_rows_keep_their_main_axes(rows):
    factor = torch.randn(rows, 300, generator=torch.Generator().manual_seed(rows)) / torch.arange(5, 305)
    mixes = leading_mixes(factor, axes=10)
    torch.testing.assert_close(mixes @ mixes.T, torch.eye(min(rows, 30)))
    kept, whole = (torch.linalg.svdvals(each)[:10] for each in (mixes @ factor, factor))
    torch.testing.assert_close(kept, whole, rtol=1e-3, atol=0)


def test_folds_keep_a_patient_together_and_share_out_each_class():
    labels, patients = torch.tensor([0] * 20 + [1] * 10), torch.arange(30) // 2
    folds = folds_of(Sample(torch.zeros(30, 1), labels, patients), 5)
    assert torch.equal(folds[::2], folds[1::2])
    assert [folds[labels == label].bincount().tolist() for label in (0, 1)] == [[4] * 5, [2] * 5]


def test_the_cosines_rank_as_the_whitened_distances_do():
    estimate, new = Estimate(statistics_of([draw([80, 30, 50], seed=0)], 3)), draw([200] * 3, seed=1)
    offsets = ((new.embeddings - estimate.centre) @ estimate.span.T)[:, None] - estimate.means
    nearest = (offsets @ torch.linalg.inv(estimate.total) * offsets).sum(dim=2).argmin(dim=1)
    head = estimate.head(prior_weight=0.5)
    assert (head.cosines(new.embeddings).argmax(dim=1) == nearest).float().mean() > 0.98
    assert head.log_prior.tolist() == pytest.approx([math.log(count / 160) / 2 for count in (80, 30, 50)])


def test_whitening_beats_plain_class_means():
    taught, new = draw([150] * 3, seed=0, apart=0.14), draw([500] * 3, seed=1, apart=0.14)
    summary = summary_of(taught, 3)
    plain = (torch.cdist(new.embeddings, torch.tensor(summary.means)).argmin(dim=1) == new.labels).float().mean()
    assert share_right([Statistics(summary=summary)], new) > plain + 0.05


def test_a_noisy_release_weighs_little_beside_an_exact_one():
    exact, new = statistics_of([draw([60, 60], seed=0)], 2), draw([500, 500], seed=2)
    noisy = Statistics(summary=summary_of(draw([60, 60], seed=1), 2, limit=1e-4))
    assert share_right([*exact, noisy], new) == pytest.approx(share_right(exact, new), abs=0.01)


def test_noise_does_not_pass_for_distance_between_classes():
    alike = draw([30, 30], seed=0, apart=0)
    summary = summary_of(alike, 2, LIMIT)
    means = Estimate([Statistics(summary=summary)]).means
    assert (means[0] - means[1]).norm() < 0.25 * np.linalg.norm(summary.means[0] - summary.means[1])


def test_the_projection_adds_to_what_the_summary_gives():
    gains = []
    for seed in range(4):
        sent = statistics_of([draw([100, 100, 12, 12], 10 * seed + site) for site in range(3)], 4, LIMIT, seed)
        new = draw([300] * 4, seed=99)
        gains.append(share_right(sent, new) - share_right([Statistics(summary=each.summary) for each in sent], new))
    assert np.mean(gains) > 0.01


def test_a_class_with_four_patients_at_each_of_ten_sites_is_learnt_under_noise():
    sent = statistics_of([draw([30, 30, 4], site, apart=1.5) for site in range(10)], 3, LIMIT)
    assert share_right(sent, draw([0, 0, 300], seed=99, apart=1.5)) > 0.8


def test_many_domains_are_asked_along_a_narrow_basis_and_lose_nothing_by_it():
    samples, new = [draw([25] * 8, site, apart=0.8) for site in range(12)], draw([100] * 8, seed=99, apart=0.8)
    sent = statistics_of(samples, 8, LIMIT)
    assert len(sent[-1].projection.basis) == MAX_BASIS_WIDTH
    assert share_right(sent, new) >= share_right(sent[:6], new) > 0.8


def test_a_projection_keeps_nothing_of_a_release_that_is_gone():
    first, second = statistics_of([draw([40, 40, 40], site) for site in range(2)], 3, LIMIT)
    left = Estimate([second]).restricted(second.projection)
    own = torch.tensor(second.summary.means[1:] - second.summary.means[0]).double()
    assert (len(second.projection.basis), len(left.basis), len(first.projection.basis)) == (5, 2, 2)
    assert torch.linalg.matrix_rank(torch.cat([own, torch.tensor(left.basis).double()]), rtol=1e-4) == 2


@given(st.integers(0, 1000), st.integers(2, 5), st.sampled_from([math.inf, LIMIT]))
def test_f_tells_true_labels_from_random_ones_with_noise_too(seed, classes, limit):
    def separation(seed, looks=None):
        return Separation.of(summary_of(draw([60] * classes, seed, 0.8, looks), classes, limit, seed))

    others = [separation(seed + 1)]
    assert not separation(seed).looks_random(others)
    assert separation(seed, looks=[0] * classes).looks_random(others)


@pytest.mark.parametrize("limit", [math.inf, LIMIT])
@pytest.mark.parametrize(
    ("looks", "is_reversed"), [([0, 1, 2, 3], False), ([1, 0, 2, 3], True), ([1, 2, 3, 0], True), ([4, 5, 6, 7], False)]
)
def test_swapped_and_rotated_labels_show_in_the_means_and_other_looks_do_not(looks, is_reversed, limit):
    earlier = Estimate(statistics_of([draw([80] * 4, seed=0, apart=1)], 4, limit))
    agreement = Agreement.of(Statistics(summary=summary_of(draw([80] * 4, 1, 1, looks), 4, limit, seed=5)), earlier)
    assert (agreement.reversed_pair() is not None) == is_reversed
    assert agreement.is_confirmed() or looks != [0, 1, 2, 3]


def test_a_small_arrivals_projection_shows_its_agreement_more_precisely_than_its_summary():
    first, arrival = statistics_of([draw([80] * 2, seed=0, apart=1), draw([12] * 2, seed=1, apart=1)], 2, LIMIT)
    by_both, by_summary = (
        Agreement.of(each, Estimate([first])) for each in (arrival, Statistics(summary=arrival.summary))
    )
    assert by_both.is_confirmed() and by_both.errors < 0.9 * by_summary.errors


@pytest.mark.parametrize("limit", [math.inf, LIMIT])
def test_a_small_domain_with_a_look_of_its_own_is_familiar_and_other_things_are_not(limit):
    def elsewhere(sample):
        return Sample(
            sample.embeddings * torch.tensor([1, 1, 1, -1]).repeat(FEATURES // 4), sample.labels, sample.patients
        )

    large, small = draw([1500, 1500], seed=0), elsewhere(draw([15, 15], seed=1))
    familiar, new = familiar_regions([summary_of(each, 2, limit) for each in (large, small)], 1), draw([300, 300], 2)
    assert is_unfamiliar(new.embeddings, familiar).float().mean() < 0.02
    assert is_unfamiliar(elsewhere(new).embeddings, familiar).float().mean() < 0.02
    assert is_unfamiliar(-new.embeddings, familiar).all()


def test_balanced_accuracy_skips_classes_with_no_case_and_an_unfamiliar_one_is_wrong():
    answers = np.array([[3, 0, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]])
    assert (accuracy(answers), balanced_accuracy(answers)) == (60, 37.5)


def test_a_small_site_with_other_classes_leaves_the_first_sites_classes_in_the_running():
    shares = []
    for seed in range(12):
        sites = [draw([16, 16, 8, 0, 0], seed, apart=0.2), draw([0, 0, 8, 16, 16], seed + 50, apart=0.2)]
        head = Estimate(statistics_of(sites, 5, LIMIT, seed)).head(0)
        answers = head.classify(draw([100] * 5, seed + 100, apart=0.2).embeddings)
        shares.append(float((answers < 2).float().mean()))
    assert sum(shares) / len(shares) > 0.33, "two classes of five"
