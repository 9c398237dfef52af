"""A domain under the default policy: nothing exact leaves, no noise is drawn twice, and the limit holds."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dataset.folders import NAMES
from tests.site.hospital import NO_REGIONS, project, real_summarise, scripted, study_state, summarise, summary, train
from wardround.errors import InputError
from wardround.learning.blurring import count_exposure, noisy_count
from wardround.learning.estimate import Estimate
from wardround.learning.exposure import SecretNoise
from wardround.protocol import wire
from wardround.protocol.replies import Comparison, Curve
from wardround.protocol.tasks import Calibrate, Classifier, Score, Statistics
from wardround_client.consent import proposal as consent
from wardround_client.consent.policy import Policy


def round_of(hospital, **address):
    """The bytes of each answer in a round."""
    sent = hospital.answer(real_summarise(), **address)
    projection = hospital.answer(project(3, features=sent.means.shape[1]), **address)
    head = Estimate([Statistics(summary=sent, projection=projection)]).head(prior_weight=0)
    classifier = Classifier(adapter=real_summarise().weights.digest, prototypes=head.to_message(), others=())
    curve = hospital.answer(Calibrate(classifier=classifier), **address)
    scores = hospital.answer(Score(classifier=classifier, familiar=NO_REGIONS), **address)
    assert curve.deviation
    return [wire.encode(each) for each in (sent, projection, curve, scores.model_copy(update={"answers_left": None}))]


def exposure(hospital):
    with closing(sqlite3.connect(hospital.state.root / "ledger.db")) as database:
        return database.execute("SELECT total(exposure) FROM exposures").fetchone()[0]


def second_study(hospital):
    study = hospital.coordinator.studies["spots"]
    settings = study.settings.model_copy(update={"name": "other", "seed": 1})
    hospital.coordinator.studies["other"] = study.model_copy(update={"settings": settings})
    return hospital.coordinator.studies["other"]


@pytest.fixture
def released(approved):
    approved.ask(summarise())
    return approved


@pytest.mark.parametrize(
    "exact",
    [
        summary(policy="trusting"),
        summary(deviations=np.array([1.0, 0.0])),
        Curve(patients=10, sums=np.ones(3)),
        Comparison(patients=10, better=1, worse=0, taken_for_new=0, gain=0.3),
        summary().model_copy(update={"part_spreads": (0.1, 0.2)}),
        "projection",
        "factors",
    ],
)
def test_no_statistic_without_noise_can_leave(approved, exact):
    if isinstance(exact, str):
        reply = scripted(approved.task(train() if exact == "factors" else project(2)), None, None)
        exact = reply if exact == "factors" else reply.model_copy(update={"deviations": np.zeros(2)})
    approved.work = lambda *_: exact
    assert (approved.ask(summarise()), approved.spent()) == ("policy_refused", 0)


def test_the_worker_adds_the_noise_that_it_reports(working):
    working.approve()
    noisy = working.answer(real_summarise())
    working.approve("--policy", "trusting")
    exact = working.answer(real_summarise())
    assert not exact.deviations.any()
    assert (noisy.means - exact.means).std(axis=1) == pytest.approx(noisy.deviations, rel=0.4)


def test_a_repeated_round_gets_the_same_bytes_and_exposes_nobody_further(working):
    working.approve()
    first, exposed = round_of(working), exposure(working)
    assert (exposed > 0, working.spent()) == (True, 4)
    working.restart()
    assert round_of(working, round=2) == first
    working.run("withdraw", "--yes")
    working.add("renamed")
    working.approve()
    assert (round_of(working, name="renamed"), working.spent("renamed")) == (first, 4)
    other = second_study(working)
    working.add("elsewhere", "other")
    working.approve()
    assert (round_of(working, name="elsewhere", study=other), exposure(working)) == (first, exposed)


def test_other_weights_or_another_basis_get_the_first_release_again(working):
    working.approve("--basis-width", 6)
    sent = working.answer(real_summarise())
    assert wire.encode(working.answer(real_summarise(1.0))) == wire.encode(sent)
    first, second = (working.answer(project(9, number, sent.means.shape[1])) for number in range(2))
    assert (len(first.basis), wire.encode(first)) == (6, wire.encode(second))


def test_the_noise_key_is_private_and_never_leaves(working):
    working.approve()
    sent = [*round_of(working), *(body for *_, body in working.coordinator.received)]
    sent += [working.run(*command).stdout.encode() for command in (["log", "--json"], ["status"], ["approve"])]
    path = working.state.root / "noise.key"
    key = path.read_bytes()
    assert (len(key), path.stat().st_mode & 0o077) == (32, 0)
    assert not any(form in each for each in sent for form in (key, key.hex().encode()))


def test_after_a_lost_key_the_statistics_stand_and_new_noise_is_paid_for(working):
    working.approve()
    first, exposed = round_of(working), exposure(working)
    (working.state.root / "noise.key").write_bytes(b"")
    assert working.ask(real_summarise()) == "data_unusable"
    (working.state.root / "noise.key").unlink()
    again = round_of(working)
    assert (again[:2], again[2] != first[2]) == (first[:2], True)
    assert exposure(working) > exposed


@given(st.integers(2, 400), st.floats(1e-4, 0.1))
def test_the_noise_and_the_cost_of_a_count_do_not_tell_it(patients, allowance):
    counted = {count: noisy_count(count, patients, allowance, SecretNoise(b"")) for count in (1, patients // 2)}
    assert len({(each.deviation, each.exposure) for each in counted.values()}) == 1
    for count, each in counted.items():
        assert count_exposure(count, patients, each.deviation**2) <= each.exposure * (1 + 1e-9) <= allowance * 1.001


@pytest.mark.parametrize(
    ("study", "options"),
    [
        (study_state(), ["--policy", "strict"]),
        (study_state(), ["--epsilon", 4]),
        (study_state(backbone_sha256="1" * 64), []),
        (study_state(NAMES[::-1]), []),
        (study_state(size_px=32), []),
    ],
)
def test_another_release_of_the_same_patients_is_held(released, study, options):
    released.coordinator.studies["spots"], before = study, released.state.offers()
    held = released.approve(*options, status=2).text
    assert "HELD Some of these patients are in another release with noise (site in spots)" in held
    assert ("--accept-exposure" in held, released.state.offers()) == (True, before)
    released.approve(*options, "--accept-exposure")
    said = released.approve().text
    assert ("HELD" in said, "Risks accepted by name: exposure past the limit." in said) == (False, True)


def test_new_scans_of_one_earlier_patient_are_held_and_new_patients_are_not(released):
    released.change_patients(kept=0, new=20)
    released.data.rows[0][2] = "000"
    released.add("later")
    assert "--accept-exposure" in released.approve("--name", "later", status=2).text
    del released.data.rows[0]
    released.add("later")
    released.approve("--name", "later")


def test_an_approval_that_has_sent_nothing_yet_counts_as_a_release(approved):
    second_study(approved)
    approved.add("elsewhere", "other")
    assert "--accept-exposure" in approved.approve("--study", "other", "--policy", "strict", status=2).text


@pytest.mark.parametrize("lost", ["ledger.db", "site.json"])
def test_lost_records_hold_every_new_release_even_after_a_withdrawal(released, lost):
    released.run("withdraw", "--yes")
    (released.state.root / lost).unlink()
    released.run("join", released.coordinator.invitation(secret="twice"))
    released.data.rows.pop(0)
    released.add("renamed")
    assert "Restore its state folder" in released.approve(status=2).text
    assert released.ask(summarise(), name="renamed") == "not_approved"
    released.approve("--accept-exposure")
    assert released.ask(summarise(), name="renamed") == "summary"


def proposal_of(hospital, study="spots", name="site", **policy):
    offered, pinned = hospital.state.offered(study, name), hospital.coordinator.studies[study]
    return consent.propose(hospital.state, offered, pinned, hospital.data.open(), Policy(**policy))


def refusal_of(hospital, proposal):
    before = hospital.state.offers()
    with pytest.raises(InputError) as refused:
        consent.approve(hospital.state, proposal, consent.Accepted())
    assert hospital.state.offers() == before
    return refused.value.code


def test_the_library_enforces_each_hold_by_itself(released):
    assert refusal_of(released, proposal_of(released, level="strict")) == "held_for_exposure"
    released.data.rows.pop(0)
    released.add()
    assert refusal_of(released, proposal_of(released)) == "held_for_subtraction"
    released.change_patients(kept=0, new=20)
    released.add()
    released.approve("--epsilon", 4)
    released.ask(summarise())
    assert refusal_of(released, proposal_of(released, epsilon=1)) == "held_for_epsilon"


def test_terms_that_were_drawn_up_earlier_are_judged_as_things_now_stand(offered):
    second_study(offered)
    offered.add("elsewhere", "other")
    waiting = proposal_of(offered, "other", "elsewhere", level="strict")
    offered.approve("--study", "spots")
    assert refusal_of(offered, waiting) == "held_for_exposure"
    offered.run("withdraw", "--yes")
    assert refusal_of(offered, waiting) == "domain_not_offered"
