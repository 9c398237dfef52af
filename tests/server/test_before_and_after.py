"""What a round shows of its effect, and what becomes of the versions that hold a domain's earlier release."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.operations.databases import copy_state
from tests.server.harness import STUDY, coordinator, every_row, problem, write_domain
from wardround.protocol.views import RoundView
from wardround_cli.coordinator import round as round_commands
from wardround_server.store import leftovers, versions

COLOURS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def sent_again(history, tmp_path_factory):
    """North taught version 1 and south version 2. Version 3 has other cases of north."""
    root = tmp_path_factory.mktemp("sent-again")
    copy_state(history.state, root / "state")
    with coordinator(root / "state", link := history.new_link(root / "sites")) as client:
        assert client.ended(client.start_round("south/main"))["state"] == "succeeded"
        client.offer("north", history.tokens["north"], write_domain(root / "north", COLOURS, seed=6))
        assert client.ended(client.start_round("north/main"))["state"] == "succeeded"
    return SimpleNamespace(state=root / "state", link=link)


@pytest.fixture
def hub(sent_again, tmp_path):
    copy_state(sent_again.state, tmp_path / "hub")
    with coordinator(tmp_path / "hub", sent_again.link) as client:
        yield client
    sent_again.link.offline.clear()


def changes(client, number):
    return {change.pop("domain"): change for change in client.ok("GET", f"{STUDY}/rounds/{number}")["changes"]}


def scores(client, version):
    return {
        f"{result['domain']['site']}/main": {
            "right": sum(row[label] for label, row in enumerate(result["confusion"])),
            "cases": sum(map(sum, result["confusion"])) + sum(result["unfamiliar"]),
            "deviation": 0,
            "patients": result["test_patients"],
        }
        for result in client.version(version)["domains"]
    }


def test_a_round_compares_only_the_cases_that_both_versions_scored(hub):
    before, after = scores(hub, 2), scores(hub, 3)
    north, south = (changes(hub, 3)[domain] for domain in ("north/main", "south/main"))
    assert (south["before"], south["after"]) == (before["south/main"], after["south/main"])
    assert south["points"] == pytest.approx(100 * (south["after"]["right"] - south["before"]["right"]) / 6)
    assert (north["before"], north["after"]) == (before["north/main"], after["north/main"])
    assert (north["points"], north["note"]) == (None, "its cases have changed")
    assert changes(hub, 2)["south/main"] | {"after": None} == {
        "before": None,
        "after": None,
        "points": None,
        "note": "new in this round",
    }


def test_an_absent_site_is_in_no_comparison(hub):
    everyone = RoundView(**hub.ended(hub.start_round("south/main")))
    assert (everyone.overall_change.before.cases, everyone.overall_change.after.cases) == (12, 12)
    hub.link.offline.add("north")
    without = RoundView(**hub.ended(hub.start_round("south/main")))
    [north] = [change for change in without.changes if change.domain == "north/main"]
    assert (north.after, north.points, north.note) == (None, None, "did not answer (site_offline)")
    assert without.overall_change is None


def test_an_earlier_release_is_kept_and_locked_and_can_be_rolled_back_to(hub):
    listed = hub.ok("GET", f"{STUDY}/models")
    assert [version["superseded"] for version in listed] == [["north/main"], ["north/main"], []]
    assert hub.kept() == [1, 2, 3] and hub.version(3)["traces"] == ["north/main"]
    weights = f"{STUDY}/models/2/files/model.safetensors"
    assert problem(hub.get(weights), 409)["code"] == "version_superseded"
    assert hub.ok("POST", f"{STUDY}/models/2/publish")["superseded"] == []
    assert hub.get(weights).is_success and hub.kept() == [1, 2, 3]
    assert problem(hub.post(f"{STUDY}/rebuilds"), 409)["code"] == "domain_changed"


def test_scores_outlive_a_purge_but_not_their_sites_withdrawal(hub):
    scored, shown = scores(hub, 2), changes(hub, 3)
    tombstone = hub.ok("POST", f"{STUDY}/models/2/purge")
    assert tombstone["scores"] == scored and "earlier release of north/main" in tombstone["purged_because"]
    assert changes(hub, 3) == shown and hub.kept() == [1, 3]
    number = hub.ended(hub.withdraw("north")["number"])["number"]
    assert hub.kept() == [number], "a withdrawal asks nobody"
    assert [set(each["scores"]) for each in hub.ok("GET", f"{STUDY}/models")[:3]] == [set(), *[{"south/main"}] * 2]
    assert [set(changes(hub, each)) for each in range(1, number + 1)] == [set(), *[{"south/main"}] * 3]
    assert "'north/main': {'right'" not in every_row(hub) and "'domain': 'north/main', 'before'" not in every_row(hub)


@pytest.fixture
def command(hub, command_at):
    return command_at(hub)


@contextmanager
def terminal(monkeypatch, answer):
    """Yields the questions that were asked."""
    asked = []
    with monkeypatch.context() as patch:
        patch.setattr(
            round_commands, "sys", SimpleNamespace(stdin=(tty := SimpleNamespace(isatty=lambda: True)), stdout=tty)
        )
        patch.setattr(round_commands.typer, "confirm", lambda question: asked.append(question) or answer)
        yield asked


def test_a_script_is_asked_nothing_and_loses_no_version(hub, command):
    assert not sys.stdin.isatty()
    printed = command("round", "watch", "colours", 3).out
    assert "its cases have changed" in printed and "points" in printed
    assert "wardround model purge colours 1 2" in printed and hub.kept() == [1, 2, 3]
    assert "its cases have changed" in command("round", "show", "colours", 3).out
    command("round", "watch", "colours", 3, "--purge")
    assert hub.kept() == [3]
    assert "% of 10" in command("model", "list", "colours").out.splitlines()[2]


def test_a_terminal_is_asked_first(hub, command, monkeypatch):
    for answer, kept in (False, [1, 2, 3]), (True, [3]):
        with terminal(monkeypatch, answer) as asked:
            command("round", "watch", "colours", 3)
        assert (asked, hub.kept()) == (["Purge versions 1, 2 for good?"], kept)


def test_a_download_that_a_purge_overtakes_says_so(hub, monkeypatch):
    hub.ok("POST", f"{STUDY}/models/2/publish")

    folder_of = versions.folder_of

    def purge_first(models, study, version):
        if version == 3:
            monkeypatch.setattr(versions, "folder_of", folder_of)
            hub.ok("POST", f"{STUDY}/models/3/purge")
        return folder_of(models, study, version)

    monkeypatch.setattr(versions, "folder_of", purge_first)
    assert problem(hub.get(f"{STUDY}/models/3/files/model.safetensors"), 410)["code"] == "version_purged"


def test_files_that_cannot_be_deleted_are_explained_and_go_at_the_next_try(hub, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(leftovers, "shutil", SimpleNamespace(rmtree=refuse))
        assert "Permission denied" in problem(hub.post(f"{STUDY}/models/1/purge"), 503)["cause"]
    hub.ok("POST", f"{STUDY}/models/1/purge")
    assert hub.kept() == [2, 3]
