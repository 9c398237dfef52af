"""Histograms of probabilities, their noise, and the thresholds that they give."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from wardround.errors import InputError
from wardround.evaluation.pooling import score_counts
from wardround.learning.exposure import SecretNoise
from wardround.learning.histograms import bins_of, exact_histogram, noisy_waves, smoothed_histogram, threshold_for
from wardround.protocol.counts import MIN_CASES, Count
from wardround.protocol.subgroups import OTHER, Grouping
from wardround.protocol.tallies import Histogram, Tally
from wardround_client.consent.account import Account
from wardround_client.work import sums
from wardround_client.work.allowances import Allowance


def probabilities(random, centre, cases):
    return torch.tensor(random.normal(centre, 2, cases)).sigmoid()


def exact(values):
    return exact_histogram(bins_of(values), torch.arange(len(values)))


def smoothed(values, key):
    waves = noisy_waves(bins_of(values), torch.arange(len(values)), 0.05, SecretNoise(key))
    assert waves.deviation > 0 and waves.exposure <= 0.05
    return smoothed_histogram(waves, len(values), len(values))


@pytest.mark.parametrize(("make", "tolerance"), [(lambda values, key: exact(values), 0.001), (smoothed, 0.01)])
def test_sites_that_score_unalike_pool_to_the_exact_auc(make, tolerance):
    random = np.random.default_rng(0)
    sites = [(probabilities(random, shift + 1, 60), probabilities(random, shift - 1, 150)) for shift in (-2, 0, 1)]
    tallies = [
        Tally(positives={0: make(own, bytes([place]))}, negatives={0: make(others, bytes([place, 1]))})
        for place, (own, others) in enumerate(sites)
    ]
    positives, negatives = (torch.cat(side) for side in zip(*sites, strict=True))
    truth = roc_auc_score([1] * len(positives) + [0] * len(negatives), torch.cat([positives, negatives]))
    assert score_counts(tallies, 0).auc.value == pytest.approx(truth, abs=tolerance)


def test_copies_of_a_patients_cases_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    own, others = probabilities(random, 1, 30), probabilities(random, -1, 30)

    def auc(copies):
        sides = [
            exact_histogram(bins_of(each.repeat(copies)), torch.arange(30).repeat(copies)) for each in (own, others)
        ]
        return dict(score_counts([Tally(positives={0: sides[0]}, negatives={0: sides[1]})], 0).auc)

    assert auc(10) == pytest.approx(auc(1))
    assert Count(right=200, cases=300, patients=30).rate.low == pytest.approx(Count(right=20, cases=30).rate.low)


@pytest.mark.parametrize("patients", [19, 30, 100])
def test_a_threshold_reaches_its_sensitivity_on_average(patients):
    random = np.random.default_rng(patients)
    thresholds = [threshold_for(0.95, [exact(probabilities(random, 1, patients))]) for _ in range(200)]
    fresh = probabilities(random, 1, 20_000)
    assert 0.945 < np.mean([float((fresh >= each).double().mean()) for each in thresholds]) < 0.98


def test_too_few_patients_give_no_threshold():
    assert threshold_for(0.95, [exact(torch.full((18,), 0.9))]) is None


def test_a_histogram_that_does_not_add_up_is_refused():
    with pytest.raises(ValueError, match="add up"):
        Histogram(cases=10, patients=10, worth=10, counts={3: 1e9})


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6))
def test_the_total_never_gives_a_thin_subgroup_away(sizes):
    shown = sums.not_thin(torch.arange(sum(sizes)), torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)))
    kept_back = sum(size for group, size in enumerate(sizes) if group not in shown)
    assert all(sizes[group] >= MIN_CASES for group in shown)
    assert not shown or kept_back == 0 or kept_back >= MIN_CASES
    assert (kept_back == 0) == (min(sizes) >= MIN_CASES)


def test_endless_questions_stay_within_the_limit_and_a_repeated_one_is_free(tmp_path):
    allowance, patients = Allowance(Account(tmp_path, "domain"), "test", 0.2), torch.arange(40)
    random = np.random.default_rng(0)

    def ask(values):
        return sums.histogram(allowance, values, patients), sums.counts(allowance, values > 0.5, patients, patients % 2)

    first = probabilities(random, 0, 40)
    curve, counts = ask(first)
    spent = allowance.account.spent("test")
    assert curve.is_smoothed and len(counts) == 2 and spent > 0
    assert ask(first) == (curve, counts) and allowance.account.spent("test") == spent
    answers = [ask(probabilities(random, 0, 40)) for _ in range(12)]
    assert answers[-1] == (None, {}) and allowance.account.spent("test") <= 0.2


def test_a_cell_finds_its_subgroup():
    sex, age = Grouping(column="sex", values=["F", "M"]), Grouping(column="age", cuts=[50, 70])
    assert [sex.names[sex.place(cell)] for cell in (" f", "M", "Jane Roe", "")] == ["F", "M", OTHER, OTHER]
    assert Grouping(column="grade", values=[1, 2]).place("2") == 1
    bands = [age.names[age.place(cell)] for cell in ("49,5", "50", "70", "nan", "old")]
    assert bands == ["under 50", "50 to under 70", "70 and over", OTHER, OTHER]


def test_a_comma_that_could_mark_thousands_is_refused_where_the_subgroup_depends_on_it():
    weight = Grouping(column="weight", cuts=[0.5, 2.5])
    assert [weight.place(cell) for cell in ("0,750", "1,03", "3,250")] == [1, 1, 2]
    with pytest.raises(InputError, match=r"could mean 1\.003 or 1003"):
        weight.place("1,003")


@pytest.mark.parametrize(
    "fields", ["sex", {}, {"values": ["F", "f"]}, {"cuts": [70, 50]}, {"values": ["F"], "cuts": [1]}]
)
def test_subgroups_must_be_named_and_distinct(fields):
    with pytest.raises(ValueError):
        Grouping.model_validate(fields if isinstance(fields, str) else {"column": "sex"} | fields)
