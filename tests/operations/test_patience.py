"""How long a round waits for a site, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from wardround_server.flower import presence as presence_module
from wardround_server.flower.presence import SILENCE_S, Presence
from wardround_server.flower.sites import Patience

# Heard 25 s before the cut, and after it a call that times out, the longest pause, and a restart of the node.
AROUND_A_CUT_S = 25 + 30 + 20 + 15


@pytest.fixture
def it(monkeypatch):
    it = SimpleNamespace(now=1000.0, enrolled={"node"})
    monkeypatch.setattr(presence_module, "time", SimpleNamespace(monotonic=lambda: it.now))
    it.presence = Presence()
    return it


def begin(it):
    it.now += 1
    return Patience(it.presence, lambda: it.enrolled, it.now)


def waits_s(it, patience):
    began, foretold_s = it.now, patience.left_s("node")
    while patience.left_s("node"):
        it.now += 1
    assert it.now - began == foretold_s
    return it.now - began


def test_a_site_that_has_not_been_asked_yet_outlives_a_cut_of_two_minutes(it):
    it.presence.heard("node")
    assert 120 + AROUND_A_CUT_S < waits_s(it, begin(it)) <= 240


def test_a_site_at_work_outlives_a_cut_of_nearly_half_an_hour(it):
    (patience := begin(it)).took_part.add("node")
    it.presence.heard("node")
    assert 28 * 60 + AROUND_A_CUT_S < waits_s(it, patience) <= 30 * 60


@pytest.mark.parametrize("took_part", [{"node"}, set()])
def test_a_site_that_signs_off_during_a_round_has_time_to_restart(it, took_part):
    (patience := begin(it)).took_part |= took_part
    it.presence.heard("node"), it.presence.left("node")
    assert waits_s(it, patience) == 240


def test_a_site_that_never_connected_or_signed_off_earlier_or_is_long_silent_is_not_awaited(it):
    assert waits_s(it, begin(it)) == 0
    it.presence.heard("node"), it.presence.left("node")
    assert waits_s(it, begin(it)) == 0
    it.presence.heard("node")
    it.now += 240
    assert waits_s(it, begin(it)) == 0


def test_after_a_start_every_site_has_time_to_reconnect(it):
    it.presence.expect(it.enrolled, SILENCE_S)
    assert 40 < waits_s(it, begin(it)) <= 45


def test_a_revoked_site_is_not_awaited(it):
    (patience := begin(it)).took_part.add("node")
    it.presence.heard("node")
    it.enrolled.clear()
    assert waits_s(it, patience) == 0
