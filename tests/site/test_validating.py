"""A domain that only validates: its terms, and what the guard lets it do."""

import numpy as np
import pytest

from tests.dataset.folders import NAMES
from tests.site.hospital import NO_REGIONS, classifier, compare, score, summarise, train
from wardround.protocol.counts import Count
from wardround.protocol.replies import Evaluation, Scores
from wardround.protocol.tallies import Cohort, Group, Histogram, Tally
from wardround.protocol.tasks import Evaluate, Rank

WEIGHTS = summarise().weights


def evaluate(number=0):
    return Evaluate(
        weights=WEIGHTS, classifier=classifier(number), familiar=NO_REGIONS, thresholds={}, min_probabilities={}
    )


def evaluation(is_smoothed):
    groups = dict.fromkeys(("teaching", "held_out", "tested"), Group(patients=9, cases=9))
    histogram = Histogram(cases=9, patients=9, worth=9, counts={0: 9}, is_smoothed=is_smoothed)
    cohort = Cohort(**groups, left_out=0, classes={})
    tally = Tally(positives={0: histogram}, flagged={0: Count(right=8, cases=9)})
    return lambda *_: Evaluation(policy="standard", cohort=cohort, overall=tally, scores=Scores(answers=np.eye(2, 3)))


def add(hospital, *options, name="site"):
    return hospital.run("add", hospital.data.save().folder, "--study", "spots", "--name", name, *options)


@pytest.fixture
def validator(joined):
    for row in joined.data.rows:
        row[3] = "test"
    add(joined, "--validate-only")
    joined.work = evaluation(is_smoothed=True)
    return joined


def test_it_answers_an_evaluation_once_approved_and_nothing_that_could_teach(validator):
    assert validator.ask(evaluate()) == "not_approved"
    terms = validator.approve("--no-refreshes").text
    assert "only validates" in terms and "Test patients" in terms and "mean features" not in terms
    assert validator.last_offer()["validates"] and validator.last_offer()["classes"] == {"0": 12, "1": 12}
    others = summarise(), train(), compare(), score(), Rank(weights=WEIGHTS, classifier=classifier(), label_ids=[0])
    assert {validator.ask(request) for request in others} == {"policy_refused"} and not validator.worked
    assert validator.answer(evaluate()).answers_left == 999
    assert validator.ask(evaluate(1), round=2) == "refresh_declined"
    [logged] = [entry for entry in validator.json("log") if entry["step"] == "evaluation"]
    fields = {field["name"]: field for field in logged["fields"]}
    assert fields["overall"]["value"]["flagged"]["0"]["right"] == 8 and fields["scores.answers"]["shape"] == [2, 3]


def test_exact_bins_do_not_leave_a_protected_domain(validator):
    validator.approve()
    validator.work = evaluation(is_smoothed=False)
    assert validator.ask(evaluate()) == "policy_refused"


def test_the_role_stays_with_the_domain_and_passes_to_no_other(validator):
    assert "cannot validate" in validator.approve("--epsilon", 8, status=2).text
    validator.approve()
    assert "its approval stands" in add(validator).text
    validator.data.rows = []
    for index in range(12):
        validator.data.add(NAMES[index % 2], f"new-{index}", "train", 1000 + index)
    assert "only to validate" not in add(validator, name="other").text


@pytest.mark.parametrize("options", [("--validate-only", "--teach"), ("--teach", "--validate-only")])
def test_no_patient_both_teaches_and_validates(joined, options):
    add(joined, options[0])
    joined.approve()
    add(joined, options[1], name="other")
    refusal = joined.approve("--name", "other", "--accept-exposure", "--accept-subtraction", status=2).text
    assert "Some of these patients" in refusal
