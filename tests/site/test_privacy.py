"""A domain under differential privacy. The mechanism itself is tested with the method."""

import pytest

from tests.dataset.folders import NAMES
from tests.site.hospital import compare, real_summarise, score, summarise, summary, train
from wardround.learning.private_releases import summarise_privately
from wardround.protocol import wire
from wardround.protocol.labels import Label
from wardround.protocol.replies import Progress


@pytest.fixture
def private(offered):
    offered.approve("--epsilon", 4)
    return offered


def add_label(hospital, name):
    study = hospital.coordinator.studies["spots"]
    hospital.coordinator.studies["spots"] = study.model_copy(update={"labels": (*study.labels, Label(id=2, name=name))})


def test_no_exact_figure_leaves(private):
    assert set(private.last_offer()) == {"name", "approved", "refreshes", "digest", "answers_left", "max_labels"}
    sent = private.guard().release(private.task(summarise()), Progress(activity="embedding", done=1, total=9))
    assert (sent.done, sent.total) == (0, 0)
    assert ({private.ask(each) for each in (train(), compare(), score())}, private.worked) == ({"policy_refused"}, [])
    private.work = lambda *_: summary(policy="trusting")
    assert private.ask(summarise()) == "policy_refused"


def test_the_first_draw_stands_for_good(working):
    working.approve("--epsilon", 50)
    first = working.answer(real_summarise())
    with_a_centre = real_summarise(1.0).model_copy(update={"centre": first.means[0]})
    assert wire.encode(working.answer(with_a_centre)) == wire.encode(first)
    working.run("withdraw", "--yes")
    add_label(working, "new")
    working.add("renamed")
    assert "adds up" not in working.approve().text
    later = working.answer(with_a_centre, name="renamed")
    assert (later.epsilon, later.patients.tolist()) == (50, [*first.patients.tolist(), 0])
    assert later.means[:2].tolist() == first.means.tolist()


def test_a_draw_with_no_class_is_spent_too(working, monkeypatch):
    draws = []

    def draw(*arguments):
        draws.append(summarise_privately(*arguments))
        return draws[-1].model_copy(update={"patients": 0 * draws[-1].patients})

    monkeypatch.setattr("wardround_client.work.releases.summarise_privately", draw)
    working.approve("--epsilon", 0.1)
    assert {working.ask(real_summarise(number)) for number in (0.0, 1.0)} == {"data_unusable"}
    assert len(draws) == 1


def test_a_second_draw_on_any_patient_needs_the_sum_approved(private):
    private.ask(summarise())
    private.run("withdraw", "--yes")
    private.change_patients(kept=1, new=19)
    private.add("scanner-2")
    assert "--accept-epsilon 5" in private.approve("--epsilon", 1, "--accept-subtraction", status=2).text
    private.approve("--epsilon", 1, "--accept-epsilon", 4.9, status=2)
    assert "adds up to 5" in private.approve("--epsilon", 1, "--accept-epsilon", 5).text
    assert "already approved" in private.approve().text


def test_the_terms_say_when_the_guarantee_does_not_hold(offered):
    offered.approve("--policy", "trusting")
    offered.ask(summarise())
    assert "without noise (site in spots) stay recognisable" in offered.approve("--epsilon", 4).text
    offered.ask(summarise())
    assert "ends their protection" in offered.approve("--epsilon", "off").text
    offered.data.save(["path", "label"])
    assert "protects each image" in offered.approve("--epsilon", 1, "--accept-epsilon", 5).text


def test_the_mechanism_gets_every_teaching_case_under_the_frozen_backbone(working, monkeypatch):
    samples = []
    add_label(working, "rare")
    for index in range(11):
        working.data.add(NAMES[0] if index else "rare", f"val-{index}", "val")
    working.add()
    monkeypatch.setattr(
        "wardround_client.work.releases.summarise_privately",
        lambda sample, *rest: samples.append(sample) or summarise_privately(sample, *rest),
    )
    for epsilon, number in (50, 0.0), (49, 1.0):
        working.approve("--epsilon", epsilon, "--accept-epsilon", 99)
        assert working.answer(real_summarise(number)).epsilon == epsilon
    assert samples[0].labels.bincount().tolist() == [20, 10, 1]
    assert samples[0].embeddings.equal(samples[1].embeddings)
