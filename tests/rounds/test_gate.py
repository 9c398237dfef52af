"""An arrival that would do harm is held back, whoever is there to judge it, and an honest one gets in."""

import re

import pytest

from tests.rounds.federation import Altered, offline, simulation_of, write_site, write_study
from wardround_cli.simulation.report import figures
from wardround_server.rounds.run import run_round

LEVELS = pytest.mark.parametrize("level", ["standard", "trusting"])
THREE = {"red": 40, "green": 40, "blue": 40}
ROTATED = {"red": "green", "green": "blue", "blue": "red"}


def two_sites(tmp_path, backbone, level, second, looks=None, first=THREE):
    write_site(tmp_path / "data" / "a", first)
    write_site(tmp_path / "data" / "b", second, looks)
    write_study(tmp_path / "data", backbone, epochs=0)
    return simulation_of(tmp_path / "data", tmp_path / "state", level)


def without_a(simulation):
    return offline(simulation.sites, lambda task: (task.round, task.domain.name) == (2, "a"))


@LEVELS
@pytest.mark.parametrize("a_is_offline", [False, True])
def test_rotated_labels_are_held_back_with_judges_and_without(tmp_path, tiny_backbone, level, a_is_offline):
    simulation = two_sites(tmp_path, tiny_backbone, level, dict.fromkeys(THREE, 90), ROTATED)
    _, rotated = simulation.run(without_a(simulation) if a_is_offline else None)
    assert not rotated.manifest.verdict.accepted
    assert "The labels of b/b look mixed up" in rotated.manifest.verdict.reason


@LEVELS
def test_an_honest_arrival_gets_in_while_the_earlier_site_is_offline(tmp_path, tiny_backbone, level):
    simulation = two_sites(tmp_path, tiny_backbone, level, {"red": 50, "green": 50, "grey": 30})
    _, honest = simulation.run(without_a(simulation))
    assert honest.manifest.verdict.accepted
    assert honest.manifest.verdict.reason.startswith("No earlier site could judge it on its patients. The statistics")


@LEVELS
def test_one_wrong_class_is_held_back_by_judges_or_else_by_their_statistics(tmp_path, tiny_backbone, level):
    """With a single class, nothing can be the other way round."""
    first = {"red": 25, "green": 120, "blue": 25}
    simulation = two_sites(tmp_path, tiny_backbone, level, {"red": 400}, {"red": "green"}, first)
    _, judged = simulation.run()
    _, unjudged = simulation.run(without_a(simulation), "offline")
    assert (judged.manifest.verdict.accepted, unjudged.manifest.verdict.accepted) == (False, False)
    assert re.match("It does clear harm at earlier sites|It would do harm at a/a", judged.manifest.verdict.reason)
    assert "It would do harm at a/a" in unjudged.manifest.verdict.reason


def test_a_weighty_arrival_that_nobody_can_judge_and_that_agrees_with_nothing_waits(tmp_path, tiny_backbone):
    looks, first = {"red": "blue", "green": "blue"}, {"red": 8, "green": 8}
    simulation = two_sites(tmp_path, tiny_backbone, "trusting", {"red": 4, "green": 4, "grey": 9}, looks, first)
    _, doubtful = simulation.run(without_a(simulation))
    assert not doubtful.manifest.verdict.accepted
    assert "Nobody can tell whether b/b would do harm" in doubtful.manifest.verdict.reason


def test_a_round_that_the_statistics_reject_asks_an_earlier_site_nothing_new(tmp_path, tiny_backbone):
    simulation, asked = two_sites(tmp_path, tiny_backbone, "standard", THREE, ROTATED), []

    def note(task, reply):
        asked.extend([task.request.step] if (task.round, task.domain.name) == (2, "a") else [])
        return reply

    list(simulation.run(Altered(simulation.sites, note)))
    assert asked == ["summarise"]


def test_the_study_goes_on_without_a_site_that_was_held_back(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "c", {"red": 10, "grey": 10})
    simulation = two_sites(tmp_path, tiny_backbone, "trusting", THREE, ROTATED)
    *_, last = simulation.run()
    assert (last.manifest.parent, [result.domain.name for result in last.manifest.domains]) == (1, ["a", "c"])
    assert figures(last.manifest.domains)["accuracy"] == 100
    assert simulation.answers(last, simulation.arrivals)["b"].trace() == 0, "the study's own figure still counts it"


@LEVELS
@pytest.mark.parametrize(("looks", "accepted"), [(None, True), (ROTATED, False)])
def test_a_domain_that_is_sent_again_is_gated_even_if_it_is_the_only_one(
    tmp_path, tiny_backbone, level, looks, accepted
):
    write_site(tmp_path / "data" / "a", dict.fromkeys(THREE, 20))
    write_study(tmp_path / "data", tiny_backbone, epochs=0)
    (first,) = simulation_of(tmp_path / "data", tmp_path / "state", level).run()
    write_site(tmp_path / "data" / "a", dict.fromkeys(THREE, 21), looks, seed=1)
    changed = simulation_of(tmp_path / "data", tmp_path / "state", level)
    again = run_round(first.manifest.study, 2, [changed.arrivals[0].ref], changed.sites, first.folder, tmp_path / "2")
    assert again.verdict.accepted == accepted
