import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.method.patients import LIMIT, draw, statistics_of
from wardround.learning import judging
from wardround.learning.estimate import Estimate
from wardround.learning.exposure import SecretNoise, noisy_sum
from wardround.learning.judging import Judged
from wardround.protocol.replies import Curve


def drawn(cases, seed, sharpness):
    """Cases whose labels follow their evidence at this sharpness."""
    generator = torch.Generator().manual_seed(seed)
    evidence = 2 * torch.randn(cases, 3, generator=generator)
    labels = (sharpness * evidence).softmax(dim=1).multinomial(1, generator=generator).flatten()
    return Judged(evidence, torch.zeros(3), labels, torch.arange(cases))


def curve(by_patient):
    return Curve(patients=len(by_patient), sums=by_patient.sum(dim=0).numpy())


@pytest.mark.parametrize("sharpness", [0.2, 0.5, 1.5])
def test_the_fitted_sharpness_is_the_one_that_made_the_labels(sharpness):
    curves = [curve(judging.overconfidence(drawn(3000, seed, sharpness))) for seed in range(2)]
    assert judging.fit_sharpness(curves) == pytest.approx(sharpness, rel=0.15)


def test_with_no_judge_or_only_noise_the_usual_sharpness_stands():
    noise = Curve(patients=20, sums=np.random.default_rng(0).normal(0, 1e4, 37).astype(np.float32), deviation=1e4)
    for curves in ([], [noise]):
        assert judging.fit_sharpness(curves) == pytest.approx(judging.USUAL_SHARPNESS, rel=0.1)


def usual_for(apart, limit, measurements):
    statistics = statistics_of([replace(draw([60, 60], 0, apart), measurements=measurements)], 2, limit)
    head = Estimate(statistics).head(0)
    half_distance = float(torch.dist(*head.class_points())) / 2
    return judging.usual_sharpness(head, [each.summary for each in statistics]), half_distance


def test_noisy_measurements_are_believed_less_the_further_apart_they_put_the_classes():
    (near, _), (far, half_distance) = (usual_for(apart, LIMIT, measurements=12) for apart in (0, 3))
    assert far == pytest.approx(judging.USUAL_SHARPNESS / half_distance, rel=1e-3)
    assert far < judging.USUAL_SHARPNESS < near <= 1
    for limit, measurements in (math.inf, 12), (LIMIT, 0):
        assert usual_for(3, limit, measurements)[0] == judging.USUAL_SHARPNESS


@given(st.integers(0, 1000), st.floats(0.3, 1.5))
def test_label_sets_from_summed_curves_hold_the_truth_nine_times_in_ten(seed, sharpness):
    curves = [curve(judging.covered(drawn(1500, seed + site, sharpness), 1)) for site in (1, 2)]
    new = drawn(6000, seed + 3, sharpness)
    truth = new.logits(1).softmax(dim=1)[torch.arange(6000), new.labels]
    assert (truth >= judging.min_probability(curves, 3)).float().mean() == pytest.approx(0.9, abs=0.025)


def test_the_threshold_by_hand():
    reached = Curve(patients=99, sums=np.float32([80] * 5 + [99] * 35))
    # The 90th of 99 is the 10th of the 19 between 1.0 and 1.2.
    assert judging.min_probability([reached], 3) == pytest.approx(math.exp(-(1 + 0.2 * 10 / 19)))


@pytest.mark.parametrize("patients", [0, 8])
def test_too_few_patients_rule_no_class_out(patients):
    assert judging.min_probability([Curve(patients=patients, sums=np.full(40, patients, np.float32))], 3) == 0


def told(by_patient, outline, allowance, seed):
    summed = noisy_sum(outline.numbers(by_patient), allowance, SecretNoise(bytes([seed])))
    return Curve(patients=len(by_patient), sums=outline.curve(summed.total).float().numpy(), deviation=summed.deviation)


@given(st.integers(0, 1000), st.sampled_from([judging.OVERCONFIDENCE_OUTLINE, judging.COVERAGE_OUTLINE]))
def test_an_outline_keeps_a_curve_at_its_knots(seed, outline):
    original = torch.randn(outline.knots[-1] + 1, generator=torch.Generator().manual_seed(seed)).double()
    redrawn = outline.curve(outline.numbers(original))
    assert len(redrawn) == len(original) and torch.allclose(redrawn[[*outline.knots]], original[[*outline.knots]])


@pytest.mark.parametrize("sharpness", [0.2, 1.2])
def test_a_few_hundred_protected_judges_calibrate(sharpness):
    by_site = [judging.overconfidence(drawn(150, seed, sharpness)) for seed in range(4)]
    exact = judging.fit_sharpness([curve(each) for each in by_site])
    errors = []
    for seed in range(0, 80, 4):
        curves = [told(each, judging.OVERCONFIDENCE_OUTLINE, 0.02, seed + site) for site, each in enumerate(by_site)]
        errors.append(abs(math.log(judging.fit_sharpness(curves) / exact)))
    assert np.mean(errors) < 0.2 < abs(math.log(exact / judging.USUAL_SHARPNESS))


@pytest.mark.parametrize(("judges", "allowance"), [(20, 0.005), (60, 0.05), (400, 0.05)])
def test_label_sets_of_protected_judges_hold_the_truth_and_rule_classes_out(judges, allowance):
    new = drawn(4000, 99, 1)
    probabilities = new.logits(1).softmax(dim=1)
    for seed in range(10):
        curve = told(judging.covered(drawn(judges, seed, 1), 1), judging.COVERAGE_OUTLINE, allowance, seed)
        in_set = probabilities >= judging.min_probability([curve], 3)
        assert in_set[torch.arange(4000), new.labels].float().mean() > 0.86
        assert in_set.sum(dim=1).float().mean() < 2.3


def test_a_comparison_counts_patients_among_the_known_classes():
    labels, patients = torch.zeros(4).long(), torch.tensor([0, 0, 1, 2])
    right, wrong, new = [9.0, 0, 0], [0.0, 0, 9], [5.0, 9, 0]
    before = Judged(torch.tensor([right, right, wrong, right]), torch.tensor([0, -math.inf, 0]), labels, patients)
    after = Judged(torch.tensor([wrong, wrong, right, new]), torch.zeros(3), labels, patients)
    found = judging.compare(before, after)
    assert (found.patients, found.worse, found.better, found.taken_for_new, found.harmed) == (3, 1, 1, 1, False)


def test_a_classifier_that_is_only_surer_gains_nothing():
    judged = drawn(500, 0, 0.5)
    surer = Judged(4 * judged.evidence, judged.log_prior, judged.labels, judged.patients)
    assert judging.compare(judged, surer).gain == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(("worse", "better", "chance"), [(0, 0, 1), (5, 0, 1 / 32), (3, 1, 5 / 16), (0, 9, 1)])
def test_the_sign_test(worse, better, chance):
    assert judging.sign_test(worse, better) == pytest.approx(chance)
