"""North has taught version 1 and south version 2, with real rounds."""

import pytest

from tests.operations.databases import copy_state
from tests.server.harness import STUDY, bearer, coordinator, every_row, problem, write_domain
from wardround.errors import RoundError
from wardround.files import atomic_folder
from wardround_server import computing
from wardround_server.rounds.stored import read_contributions
from wardround_server.store import leftovers


@pytest.fixture(scope="module")
def two_versions(history, tmp_path_factory):
    copy_state(history.state, root := tmp_path_factory.mktemp("two-versions") / "state")
    with coordinator(root, history.new_link()) as client:
        assert client.ended(client.start_round("south/main"))["state"] == "succeeded"
    return root


@pytest.fixture
def both(history, two_versions, tmp_path):
    copy_state(two_versions, tmp_path / "both")
    with coordinator(tmp_path / "both", history.new_link()) as client:
        yield client


def held_by(client, number):
    return [result["domain"]["site"] for result in client.version(number)["domains"]]


def held_withdrawal(client, site):
    client.link.go.clear()
    number = client.withdraw(site)["number"]
    client.round_when(number, lambda round_: round_["progress"])
    return number


def test_a_site_withdraws_and_no_byte_of_its_release_stays(both, history, red_picture):
    folder = both.service.study("colours")[1]
    north = read_contributions(folder)[0]
    released = [north.summary.means[0].tobytes(), north.factors.u_columns.tobytes()]

    def files_holding_it():
        files = both.service.state.models.rglob("*.*")
        return [path for path in files if path.is_file() and any(part in path.read_bytes() for part in released)]

    assert north.domain.site == "north" and files_holding_it()
    both.link.offline.add("north")
    response = both.delete(f"{STUDY}/domains/main", headers=bearer(history.tokens["north"]))
    assert (response.status_code, response.json()["domains"]) == (202, ["north/main"])
    assert both.ended(response.json()["round"]["number"])["version"] == 3
    assert both.kept() == [3] and held_by(both, 3) == ["south"] and not files_holding_it()
    assert {task.domain.site for task in both.link.tasks} == {"south"}
    assert every_row(both).count("'confusion'") == 1
    assert both.predict(red_picture).json()["model_version"] == 3
    assert both.states() == {"north/main": "withdrawn", "south/main": "in_model"}
    assert both.ok("GET", f"{STUDY}/domains")[0]["classes"] == {}
    assert "north/main" in both.ok("GET", f"{STUDY}/models")[0]["purged_because"]
    assert both.withdraw("north") is None and len(both.audited("domain.withdraw")) == 1


def test_a_site_withdraws_no_domain_but_its_own(taught):
    east = bearer(taught.enrol("east"))
    assert problem(taught.delete(f"{STUDY}/domains/main", headers=east), 404)["code"] == "domain_not_found"
    assert taught.states() == {"north/main": "in_model", "south/main": "approved"}


def test_nothing_brings_a_withdrawn_release_back(both, history):
    number = held_withdrawal(both, "north")
    assert both.states()["north/main"] == "leaving" and both.withdraw("north")["number"] == number
    assert problem(both.post(f"{STUDY}/rounds/{number}/cancel"), 409)["code"] == "withdrawal_final"
    assert problem(both.post(f"{STUDY}/rounds", json={"domains": ["north/main"]}), 409)["code"] == "domain_withdrawn"
    assert problem(both.get(f"{STUDY}/models/2/files/model.safetensors"), 409)["code"] == "version_withdrawn"
    both.offer("north", history.tokens["north"], history.root / "north")
    both.link.go.set()
    assert held_by(both, both.ended(number)["version"]) == ["south"]
    for version in 1, 2:
        refused = both.post(f"{STUDY}/models/{version}/publish", json={"override_reason": "please"})
        assert problem(refused, 410)["code"] == "version_purged"
    assert both.states()["north/main"] == "approved"


def test_rounds_that_name_the_domain_are_cancelled(taught):
    running, queued = taught.held("south/main"), taught.start_round("north/main", "south/main")
    assert taught.withdraw("south") is None
    for number in running, queued:
        assert "The withdrawal of south/main" in taught.ended(number)["error"]["cause"]
    assert taught.kept() == [taught.published()] == [1]


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_round_that_builds_on_the_domain_starts_over_after_the_withdrawal(both, monkeypatch, has_finished):
    run_round = computing.run_round

    def withdrawn_in_the_last_moment(*given):
        monkeypatch.setattr(computing, "run_round", run_round)
        manifest = run_round(*given)
        both.withdraw("north")
        return manifest

    if has_finished:
        monkeypatch.setattr(computing, "run_round", withdrawn_in_the_last_moment)
        both.start_round("south/main")
    else:
        both.held("south/main")
        both.withdraw("north")
        both.link.go.set()
    assert both.ended(3)["state"] == "succeeded"
    assert (both.published(), both.version(3)["parent"], held_by(both, 3)) == (3, 4, ["south"])
    assert both.kept() == [3, 4] and not both.audited("model.rollback")


def test_a_rollback_to_a_version_without_the_domain_completes_the_withdrawal(both):
    number = held_withdrawal(both, "south")
    both.ok("POST", f"{STUDY}/models/1/publish")
    ended = both.ended(number)
    assert (ended["state"], ended["version"]) == ("succeeded", None) and ended["note"]
    assert both.kept() == [both.published()] == [1]


@pytest.mark.parametrize("mend", [lambda it: it.withdraw("north")["number"], lambda it: it.start_round("south/main")])
def test_a_withdrawal_that_fails_stops_predictions_until_any_round_completes_it(both, monkeypatch, red_picture, mend):
    def fail(*_):
        raise RoundError("link_down", "It broke.", "Mend it.")

    with monkeypatch.context() as patch:
        patch.setattr(computing, "run_round", fail)
        assert "study withdraw colours north/main" in both.ended(both.withdraw("north")["number"])["error"]["remedy"]
    assert problem(both.predict(red_picture), 409)["code"] == "no_published_model"
    assert problem(both.post(f"{STUDY}/models/2/publish"), 409)["code"] == "version_withdrawn"
    assert both.ended(mend(both))["state"] == "succeeded"
    assert both.kept() == [both.published()] == [4] and held_by(both, 4) == ["south"]


def test_a_withdrawal_needs_no_site_to_be_there(both):
    both.ok("DELETE", "/v1/sites/north")
    both.link.offline.add("south")
    assert held_by(both, both.ended(both.withdraw("north")["number"])["version"]) == ["south"]


def test_the_last_site_leaves_no_model_and_may_join_again(taught, history):
    assert taught.withdraw("north") is None
    assert taught.published() is None and taught.kept() == []
    assert problem(taught.post(f"{STUDY}/rebuilds"), 409)["code"] == "no_published_model"
    taught.offer("north", history.tokens["north"], history.root / "north")
    version = taught.version(taught.ended(taught.start_round("north/main"))["version"])
    assert (version["parent"], version["traces"], version["published"]) == (None, [], True)


def test_one_remaining_class_makes_no_model(taught, history, tmp_path):
    taught.offer("south", history.tokens["south"], write_domain(tmp_path / "red", ["red"], seed=5))
    assert taught.ended(taught.start_round("south/main"))["state"] == "succeeded"
    ended = taught.ended(taught.withdraw("north")["number"])
    assert ended["state"] == "succeeded" and "two classes" in ended["note"]
    assert taught.published() is None and taught.kept() == []
    assert taught.states() == {"north/main": "withdrawn", "south/main": "approved"}


def test_files_that_a_crash_left_are_deleted_at_the_next_start(restart, monkeypatch):
    with monkeypatch.context() as patch, restart() as client:
        patch.setattr(leftovers, "_delete", lambda *_: None)
        folder = client.service.study("colours")[1]
        folder.with_name(".partial-crashed").mkdir()
        client.withdraw("north")
    assert folder.exists()
    with restart() as client:
        assert client.kept() == []


def test_any_version_but_the_published_one_can_be_purged(both):
    assert problem(both.post(f"{STUDY}/models/2/purge"), 409)["code"] == "version_in_use"
    weights = both.version(1)["weights_sha256"]
    tombstone = both.ok("POST", f"{STUDY}/models/1/purge")
    assert tombstone["weights_sha256"] == weights and both.kept() == [2]
    assert both.ok("POST", f"{STUDY}/models/1/purge") == both.ok("GET", f"{STUDY}/models")[0] == tombstone


def test_a_rebuild_equals_a_federation_that_the_site_never_joined(both, history, tmp_path):
    east = write_domain(tmp_path / "east", ["green", "blue"], seed=3, held_out=6)

    def teach_east(client):
        client.offer("east", client.enrol("east"), east)
        return client.version(client.ended(client.start_round("east/main"))["version"])

    def easts_b(client, version):
        [folder] = client.service.state.models.glob(f"*/{version['version']}")
        return read_contributions(folder)[-1].factors.u_columns.tobytes()

    teach_east(both)
    dropped = both.version(both.ended(both.withdraw("south")["number"])["version"])
    both.link.offline.add("east")
    assert "east" in both.ended(both.ok("POST", f"{STUDY}/rebuilds")["number"])["error"]["cause"]
    both.link.offline.clear()
    rebuilt = both.version(both.ended(both.ok("POST", f"{STUDY}/rebuilds")["number"])["version"])
    assert both.kept() == [1, dropped["version"], both.published()]

    copy_state(history.state, tmp_path / "never")
    with coordinator(tmp_path / "never", history.new_link(tmp_path / "other-sites")) as never:
        expected = teach_east(never)
        assert easts_b(both, rebuilt) == easts_b(never, expected) != easts_b(both, dropped)
    assert rebuilt["weights_sha256"] == expected["weights_sha256"]
    assert (dropped["traces"], rebuilt["traces"]) == (["south/main"], [])


@pytest.mark.parametrize(("route", "body"), [("withdrawals", {"site": "north"}), ("models/1/purge", None)])
def test_a_request_deletes_nothing_that_a_round_is_writing(both, monkeypatch, route, body):
    run_round, survived = computing.run_round, []

    def overtaken_as_it_writes(study, number, arrivals, sites, parent, folder, *rest):
        monkeypatch.setattr(computing, "run_round", run_round)
        if not body:
            both.ok("POST", f"{STUDY}/models/2/publish")
        (stage := folder.with_name(f"{number}.rebuild")).mkdir()
        with atomic_folder(folder) as unfinished:
            both.ok("POST", f"{STUDY}/{route}", body)
            survived.extend([unfinished.exists(), stage.exists()])
        raise RoundError("link_down", "It should have been sent back to the queue.", "")

    if not body:
        both.ok("POST", f"{STUDY}/models/1/publish")
    monkeypatch.setattr(computing, "run_round", overtaken_as_it_writes)
    ended = both.ended(both.start_round("south/main"))
    assert (survived, ended["state"]) == ([True, True], "succeeded") and 1 not in both.kept()


def test_no_stand_in_speaks_for_a_domain_that_its_site_disowns(both, monkeypatch):
    monkeypatch.setattr("wardround_server.sequencer.attempt.WORD_WAIT_S", 0)
    del both.link.folders["colours", "north", "main"]
    error = both.ended(both.start_round("south/main"))["error"]
    assert error["code"] == "domain_not_offered" and "study withdraw colours north/main" in error["remedy"]
    assert both.kept() == [1, 2], "only the site's withdrawal purges"
    both.enrol("north")
    assert both.ended(both.start_round("south/main"))["version"], "a site that joined anew has only lost its state"


def test_a_withdrawal_that_follows_the_sites_refusal_sends_the_round_on_without_it(both, history):
    del both.link.folders["colours", "north", "main"]
    number = both.start_round("south/main")
    both.round_when(number, lambda round_: "waits for the site north" in (round_["note"] or ""))
    both.ok("DELETE", f"{STUDY}/domains/main", token=history.tokens["north"])
    assert held_by(both, both.ended(number)["version"]) == ["south"]
