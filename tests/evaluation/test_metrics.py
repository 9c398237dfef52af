import numpy as np
import pytest
from defusedxml import ElementTree
from scipy.stats import binomtest, norm
from sklearn import metrics
from sklearn.calibration import calibration_curve

from wardround.evaluation.calibration import Calibration
from wardround.evaluation.confusion import confusion_matrix
from wardround.evaluation.intervals import difference_by_patient, mean_of, paired_difference, share, share_by_patient
from wardround.evaluation.performance import Answered
from wardround.evaluation.plots import calibration_plot, roc_plot
from wardround.evaluation.roc import ScoreCounts, auc_by_patient

GRID = np.linspace(0, 1, 20, endpoint=False)


def scored(seed, cases=200):
    random = np.random.default_rng(seed)
    truth = random.random(cases) < 0.3
    return norm.cdf(random.normal(truth - 0.5)), truth


def binned(scores, truth):
    return ScoreCounts(GRID, *(np.histogram(scores[side], [*GRID, 1])[0] for side in (truth, ~truth)))


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.parametrize("digits", [1, 2, 9])
def test_tied_scores_give_scikit_learns_curve(digits):
    scores, truth = scored(digits)
    scores = scores.round(digits)
    counts = ScoreCounts.of(scores, truth)
    false, true, _ = metrics.roc_curve(truth, scores, drop_intermediate=False)
    assert counts.auc.value == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert counts.roc == pytest.approx(np.column_stack([false, true]))


def test_bins_give_nearly_the_exact_auc():
    scores, truth = scored(0, 600)
    pooled = binned(scores, truth).auc.value
    assert pooled == pytest.approx(metrics.roc_auc_score(truth, np.floor(scores * 20)))
    assert pooled == pytest.approx(metrics.roc_auc_score(truth, scores), abs=0.005)


def test_the_figures_at_a_threshold_are_scikit_learns():
    scores, truth = scored(1)
    answered = Answered(truth.astype(int), np.arange(200), np.column_stack([1 - scores, scores]), np.zeros(200, bool))
    found = {name: each.value for name, each in answered.detection(1, scores >= 0.5).items()}
    precision, recall, _, _ = metrics.precision_recall_fscore_support(truth, scores >= 0.5)
    assert [found["specificity"], found["sensitivity"]] == pytest.approx(recall)
    assert [found["negative_predictive_value"], found["positive_predictive_value"]] == pytest.approx(precision)


def test_several_classes_give_scikit_learns_figures():
    random = np.random.default_rng(0)
    truths = random.integers(4, size=300)
    scores = np.exp(random.normal(np.eye(4)[truths]))
    scores /= scores.sum(axis=1, keepdims=True)
    answers = np.where(random.random(300) < 0.1, 4, scores.argmax(axis=1))
    confusion = confusion_matrix(truths, answers, 4)
    assert (confusion == metrics.confusion_matrix(truths, answers)[:4]).all()
    mean = auc_by_patient(scores, np.eye(4, dtype=bool)[truths], np.arange(300))
    assert mean.value == pytest.approx(metrics.roc_auc_score(truths, scores, multi_class="ovr"))


def test_calibration_is_scikit_learns():
    scores, truth = scored(2)
    calibration = Calibration.of(ScoreCounts.of(scores, truth))
    observed, predicted = calibration_curve(truth, scores, n_bins=10)
    assert calibration.observed == pytest.approx(observed)
    assert calibration.predicted == pytest.approx(predicted)
    assert calibration.brier == pytest.approx(metrics.brier_score_loss(truth, scores))


@pytest.mark.parametrize("right", [0, 3, 12])
def test_with_one_case_a_patient_the_interval_is_wilsons(right):
    wilson = binomtest(right, 12).proportion_ci(method="wilson")
    for estimate in share(right, 12), share_by_patient(np.arange(12) < right, np.arange(12)):
        assert (estimate.low, estimate.high) == pytest.approx(wilson)


def test_copies_of_a_patients_picture_narrow_no_interval():
    scores, truth = scored(3, 40)
    copies = np.arange(40).repeat(5)
    once = ScoreCounts.of(scores, truth).auc
    assert dict(auc_by_patient(scores[copies, None], truth[copies, None], copies)) == pytest.approx(dict(once))
    assert dict(share_by_patient(truth[copies], copies)) == pytest.approx(dict(share(truth.sum(), 40)))


def test_the_intervals_hold_the_truth_about_95_times_in_100():
    random = np.random.default_rng(0)
    patients = np.arange(60).repeat(3)
    truth = patients < 20
    held = []
    for _ in range(1200):
        scores = truth + (random.normal(size=60)[patients] + random.normal(size=180)) / 2**0.5
        right = (scores > 0.5) == truth
        recalls = [share_by_patient(right[side], patients[side]) for side in (truth, ~truth)]
        alone = binned(norm.cdf(scores[::3] - 0.5), truth[::3])
        better, worse, _ = random.multinomial(60, [0.2, 0.1, 0.7])
        held.append(
            [
                holds(auc_by_patient(scores[:, None], truth[:, None], patients), norm.cdf(2**-0.5)),
                holds(alone.auc, norm.cdf(2**-0.5)),
                holds(share(random.binomial(60, 0.7) + random.normal(0, 3), 60, deviation=3), 0.7),
                holds(share_by_patient(right, patients), norm.cdf(0.5)),
                holds(mean_of(recalls), norm.cdf(0.5)),
                holds(paired_difference(better, worse, 60), 0.1),
                holds(difference_by_patient(right - 1.0 * (scores > 0.5), patients), (norm.cdf(0.5) - 0.5) * 4 / 3),
            ]
        )
    assert np.mean(held, axis=0) == pytest.approx(0.95, abs=0.03)


def test_one_class_alone_has_no_auc_and_a_perfect_one_is_not_certain():
    scores = np.linspace(0, 1, 10)
    assert ScoreCounts.of(scores, scores >= 0).auc is None
    perfect = ScoreCounts.of(scores, scores > 0.5).auc
    assert perfect.value == 1 and perfect.low < 0.9


def test_a_plot_is_small_and_names_stay_text():
    name = '<script>"a" & b\x00</script>'
    counts = ScoreCounts.of(*scored(0, 100_000))
    for plot in (
        roc_plot(name, {name: counts}, {name: (0.9, 0.4)}),
        calibration_plot(name, {name: Calibration.of(counts)}),
    ):
        texts = [each.text for each in ElementTree.fromstring(plot).iter("{http://www.w3.org/2000/svg}text")]
        assert name.replace("\x00", " ") in texts
        assert len(plot) < 20_000
