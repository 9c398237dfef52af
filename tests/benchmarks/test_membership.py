from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import membership
from benchmarks.membership import COORDINATOR, Lineup, Membership, summarise
from wardround.learning.exposure import SecretNoise
from wardround.learning.statistics import Sample
from wardround.model.vit.backbone import pin_backbone
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround.protocol.tasks import StudyState
from wardround_cli.simulation.replay import Cohort, Replay, in_folds
from wardround_client.consent.policy import Policy


@pytest.fixture(scope="module")
def cohorts(tiny_backbone):
    """Two sites with three classes of 12 patients, and 9 more of each to test. Every other patient has two cases."""
    settings, sha256 = pin_backbone(Study(name="plain", kind="image", size_px=32, backbone=str(tiny_backbone)))
    study = StudyState(
        settings=settings, labels=[Label(id=n, name=f"class {n}") for n in range(3)], backbone_sha256=sha256
    )
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(128, generator=generator) + 0.5 * torch.randn(3, 128, generator=generator)
    patients = torch.cat([torch.arange(63), torch.arange(0, 63, 2)]).sort().values
    cohorts = []
    for name in ("a", "b"):
        points = means[patients % 3] + 0.5 * torch.randn(63, 128, generator=generator)[patients]
        points += 0.1 * torch.randn(points.shape, generator=generator)
        sample = Sample(2 * torch.nn.functional.normalize(points), patients % 3, patients)
        cohorts.append(Cohort.of(name, study, sample, tested=patients >= 36))
    return cohorts


def by_role(cohorts, policy, repeats):
    return {row["patients"]: row for row in Membership(cohorts).measure(policy, repeats)["bands"]}


def teaching(cohorts, policy, repeats):
    return by_role(cohorts, policy, repeats)["teaching"]


def test_trusting_gives_its_patients_away_to_everyone(cohorts):
    row = teaching(cohorts, Policy(level="trusting"), repeats=3)
    assert min(row["auc"].values()) > 0.85
    assert min(row["by_release"][name] for name in ("means", "axes", "regions", "forwarded statistics")) > 0.85
    assert row["found_percent"] > 50


def test_exact_tallies_tell_on_test_patients_whose_probabilities_differ(cohorts):
    """With labels that mean nothing, no probability is near 0 or 1."""
    unclear = [
        replace(each, cases=[case._replace(label=int(case.patient) // 3 % 3) for case in each.cases])
        for each in cohorts
    ]
    assert by_role(unclear[:1], Policy(level="trusting"), repeats=4)["test"]["by_release"]["evaluations"] > 0.6


def test_standard_stays_under_its_target(cohorts):
    rows = by_role(cohorts, Policy(), repeats=10)
    assert 0.52 < rows["teaching"]["auc"][COORDINATOR] <= 0.7
    assert "evaluations" in rows["test"]["by_release"] and rows["test"]["auc"][COORDINATOR] <= 0.7


def test_it_notices_noise_that_is_declared_but_not_added(cohorts, monkeypatch):
    monkeypatch.setattr(SecretNoise, "normal", lambda self, *shape: torch.zeros(shape).double())
    assert teaching(cohorts, Policy(), repeats=3)["auc"][COORDINATOR] > 0.85


def test_it_finds_nobody_in_a_study_that_had_other_members(cohorts, monkeypatch):
    roles, random = membership._roles, np.random.default_rng(0)

    def shuffled(target, replay):
        real = roles(target, replay)
        for label in range(3):
            real[target.cohort.classes == label] = random.permutation(real[target.cohort.classes == label])
        return real

    monkeypatch.setattr(membership, "_roles", shuffled)
    assert teaching(cohorts, Policy(level="trusting"), repeats=8)["auc"][COORDINATOR] == pytest.approx(0.5, abs=0.07)


def lineups_of(evidence):
    """Of two classes, one mostly members and one mostly not. `evidence` takes the class and who is a member."""
    classes = [np.arange(100) < members for members in (80, 20)]
    return [
        Lineup("teaching", "up to 20", repeat, 1, members, {"means": evidence(label, members)})
        for repeat in range(20)
        for label, members in enumerate(classes)
    ]


def test_a_score_that_only_knows_the_class_finds_no_member():
    results = summarise(lineups_of(lambda label, members: np.full((len(members), 1), -label)))
    assert (results["worst_auc"], results["found_percent"]) == (0.5, 0)


def test_the_best_of_many_useless_scores_is_not_reported():
    random = np.random.default_rng(0)
    results = summarise(lineups_of(lambda label, members: random.normal(size=(len(members), 200))))
    assert results["worst_auc"] == pytest.approx(0.5, abs=0.035)


def test_independent_scores_are_joined_as_their_likelihood_ratios_would_be():
    # Four that each set members 0.5 apart give d = 1: an AUC of 0.76, and 9.2% found.
    random = np.random.default_rng(0)
    results = summarise(lineups_of(lambda _, members: random.normal(size=(100, 4)) + 0.5 * members[:, None]))
    assert results["worst_auc"] == pytest.approx(0.76, abs=0.025)
    assert results["found_percent"] == pytest.approx(9.2, abs=3.5)
    assert results["bands"][0]["standard_error"] == pytest.approx(0.009, abs=0.004)


def test_folds_test_every_patient_once_with_all_their_cases(cohorts):
    folds = in_folds(cohorts[0], 5, np.random.default_rng(0))
    assert sorted(case.index for fold in folds for case in fold.cases if case.split == "test") == list(range(95))
    assert all(len({(case.patient, case.split) for case in fold.cases}) == 63 for fold in folds)


def test_a_replay_has_fresh_noise_for_each_seed(cohorts):
    def first_means(seed):
        with Replay(cohorts[:1], Policy(), seed) as replay:
            return replay.exchanges[0][1].means

    assert np.array_equal(first_means(0), first_means(0))
    assert not np.array_equal(first_means(0), first_means(1))
