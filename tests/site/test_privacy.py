"""A domain under differential privacy. The mechanism itself is tested with the method."""

import numpy as np
import pytest

from tests.dataset.folders import NAMES
from tests.site.hospital import embed, project, real_embed, score, solve, study_state
from wardround.protocol import wire
from wardround.protocol.labels import Label
from wardround.protocol.replies import Means, Noise, Progress


def noised(count=9):
    random, noise = np.random.default_rng(0), Noise(epsilon=4, delta=1e-5, deviation=1)
    return lambda *_: Means(counts=np.full(2, count), means=random.normal(size=(2, 4)), left_out=0, noise=noise)


@pytest.fixture
def private(offered):
    offered.work = noised()
    offered.approve("--epsilon", 4)
    return offered


def test_no_exact_figure_leaves(private):
    assert set(private.last_offer()) == {"name", "approved", "refreshes", "digest"}
    sent = private.guard().release(private.task(embed()), Progress(activity="embedding", done=1, total=9))
    assert (sent.done, sent.total) == (0, 0)
    assert ({private.ask(each) for each in (solve(2), project(2), score())}, private.worked) == ({"policy_refused"}, [])
    private.work = lambda *task: noised()().model_copy(update={"noise": None})
    assert private.ask(embed()) == "policy_refused"


def test_the_first_draw_that_leaves_stands_for_good(private):
    guard, tasks = private.guard(), [private.task(embed(number)) for number in range(2)]
    waiting = [(task, guard.perform(task, print)) for task in tasks]
    first, second = (guard.release(*each) for each in waiting)
    assert wire.encode(first) == wire.encode(second) != wire.encode(waiting[1][1])
    private.run("withdraw", "--yes")
    private.coordinator.studies["spots"] = study_state([*NAMES, "new"])
    private.add("renamed")
    assert "adds up" not in private.approve().text
    later = private.answer(embed(2), name="renamed")
    assert (later.counts.tolist(), later.means.tolist()) == ([9, 9, 0], [*first.means.tolist(), [0] * 4])
    assert len(private.worked) == 2


def test_a_draw_with_no_class_is_spent_too(private):
    private.work = noised(count=0)
    assert private.ask(embed()) == "data_unusable"
    private.work = noised()
    assert private.ask(embed()) == "data_unusable"


def test_a_second_draw_on_any_patient_needs_the_sum_approved(private):
    private.ask(embed())
    private.run("withdraw", "--yes")
    private.data.rows = []
    for index in range(20):
        private.data.add(NAMES[index % 2], f"{index + 19:03}" if index < 1 else f"new-{index}", "train", 1000 + index)
    private.add("scanner-2")
    assert "--accept-epsilon 5" in private.approve("--epsilon", 1, "--accept-subtraction", status=2).text
    private.approve("--epsilon", 1, "--accept-epsilon", 4.9, status=2)
    assert "adds up to 5" in private.approve("--epsilon", 1, "--accept-epsilon", 5).text
    assert "already approved" in private.approve().text


def test_the_terms_say_when_the_guarantee_does_not_hold(approved):
    approved.ask(embed())
    assert "without noise (site in spots) have no such guarantee" in approved.approve("--epsilon", 4).text
    approved.work = noised()
    approved.ask(embed())
    assert "ends their guarantee" in approved.approve("--epsilon", "off").text
    approved.data.save(["path", "label"])
    assert "protects each image" in approved.approve("--epsilon", 1, "--accept-epsilon", 5).text


def test_the_mechanism_gets_every_teaching_case_under_the_frozen_backbone(working, monkeypatch):
    from wardround.learning.privacy import private_means

    study, samples = working.coordinator.studies["spots"], []
    working.coordinator.studies["spots"] = study.model_copy(
        update={"labels": (*study.labels, Label(id=2, name="rare"))}
    )
    for index in range(11):
        working.data.add(NAMES[0] if index else "rare", f"val-{index}", "val")
    working.add()
    working.approve("--epsilon", 50)
    monkeypatch.setattr(
        "wardround_client.work.private_release.private_means",
        lambda sample, *rest: samples.append(sample) or private_means(sample, *rest),
    )
    replies = [working.guard().perform(working.task(real_embed(number)), print) for number in (0.0, 1.0)]
    assert samples[0].labels.bincount().tolist() == [20, 10, 1]
    assert samples[0].embeddings.equal(samples[1].embeddings)
    assert [reply.noise.epsilon for reply in replies] == [50, 50]
