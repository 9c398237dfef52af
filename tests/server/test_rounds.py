import errno
import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import get_args

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from tests.operations.databases import copy_state
from tests.server.harness import STUDY, bearer, coordinator, problem, study_settings, wait_for, write_domain
from wardround.errors import RoundError
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import FailureCode, Progress
from wardround.protocol.results import Verdict
from wardround.protocol.views import RoundView, Waiting
from wardround_server import computing
from wardround_server.flower.link import LinkLost
from wardround_server.rounds.failures import explain
from wardround_server.sequencer.queue import MAX_STALLS, RoundQueue
from wardround_server.store import rounds, studies


@pytest.fixture
def gate_says_no(monkeypatch):
    fit_again = computing.fit_again
    verdict = Verdict(accepted=False, candidate="merged", reason="North lost 30 points.")
    monkeypatch.setattr(
        computing, "fit_again", lambda *given: fit_again(*given).model_copy(update={"verdict": verdict})
    )


def test_rounds_run_in_order_each_on_the_version_before(taught):
    second, third = taught.held("south/main"), taught.start_round("north/main")
    running, queued = taught.ok("GET", f"{STUDY}/rounds")[1:]
    assert (running["state"], queued["state"]) == ("running", "queued")
    assert queued["note"] == "The round waits for round 2 of this study."
    assert [(item["activity"], item["done"], item["total"]) for item in running["progress"][:1]] == [("training", 1, 4)]
    taught.link.go.set()
    assert [taught.ended(number)["state"] for number in (second, third)] == ["succeeded"] * 2
    versions = taught.ok("GET", f"{STUDY}/models")
    assert [(v["version"], v["parent"], v["published"]) for v in versions] == [
        (1, None, False),
        (2, 1, False),
        (3, 2, True),
    ]


def test_one_idempotency_key_makes_one_round(taught):
    def start(domain):
        return taught.post(f"{STUDY}/rounds", json={"domains": [domain]}, headers={"Idempotency-Key": "k"})

    taught.link.go.clear()
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(start, ["south/main"] * 4))
    assert {(r.status_code, r.headers["Location"]) for r in responses} == {(202, f"{STUDY}/rounds/2")}
    assert problem(start("north/main"), 409)["code"] == "idempotency_key_reused"
    assert len(taught.ok("GET", f"{STUDY}/rounds")) == 2


@pytest.mark.parametrize(
    ("domains", "said"), [(["south"], "nearest is south/main"), ([], "at least 1"), (["south/main"] * 2, "once")]
)
def test_a_round_names_offered_domains(taught, domains, said):
    assert said in problem(taught.post(f"{STUDY}/rounds", json={"domains": domains}), 422)["cause"]


def test_an_offline_site_fails_its_round_and_not_the_next(taught):
    taught.link.offline.add("south")
    failed = taught.ended(taught.start_round("south/main"))
    assert (failed["state"], failed["error"]["code"], failed["version"]) == ("failed", "site_offline", None)
    assert "south" in failed["error"]["cause"] and "site run" in failed["error"]["remedy"]
    assert taught.published() == 1
    taught.link.offline.clear()
    assert taught.ended(taught.start_round("south/main"))["version"] == taught.published() == 3


def test_an_unexpected_error_ends_the_round_without_its_text(taught, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error", "/srv/private")

    monkeypatch.setattr(computing, "run_round", fail)
    error = taught.ended(taught.start_round("south/main"))["error"]
    assert error["code"] == "coordinator_error" and "/srv" not in str(error)


def test_cancelling_stops_a_running_and_a_queued_round(taught):
    running, queued = taught.held("south/main"), taught.start_round("north/main")
    assert taught.ok("POST", f"{STUDY}/rounds/{queued}/cancel")["state"] == "cancelled"
    taught.ok("POST", f"{STUDY}/rounds/{running}/cancel")
    ended = taught.ended(running)
    assert ended["state"] == "cancelled" and "admin" in ended["error"]["cause"]
    assert taught.ok("POST", f"{STUDY}/rounds/{running}/cancel") == ended
    assert {task.round for task in taught.link.tasks} == {running} and taught.published() == 1
    assert problem(taught.post(f"{STUDY}/rounds/1/cancel"), 409)["code"] == "round_ended"


def test_a_cancel_in_the_last_moment_still_leaves_no_version(taught, monkeypatch):
    run_round = computing.run_round

    def cancelled_when_done(*given):
        manifest = run_round(*given)
        taught.ok("POST", f"{STUDY}/rounds/2/cancel")
        return manifest

    monkeypatch.setattr(computing, "run_round", cancelled_when_done)
    assert taught.ended(taught.start_round("south/main"))["state"] == "cancelled"
    assert [version["version"] for version in taught.ok("GET", f"{STUDY}/models")] == [1]


def test_a_restart_resumes_a_round_with_what_it_pinned(restart, history, tmp_path):
    with restart() as client:
        number = client.held("south/main")
        pinned = client.link.tasks[0].study, client.ok("GET", f"{STUDY}/domains")[1]["digest"]
        client.ok("POST", f"{STUDY}/labels", {"labels": ["grey"]})
        client.offer("south", history.tokens["south"], write_domain(tmp_path / "new", ["red", "blue"], 4))
    client.link.folders = history.link.folders
    client.link.go.set()
    with restart() as client:
        ended = client.ended(number)
        assert (ended["state"], ended["attempts"]) == ("succeeded", 1)
        resumed = client.version(number)["weights_sha256"]
    asked = [task for task in client.link.tasks if task.domain.site == "south"]
    assert all((task.study, task.domain.digest) == pinned for task in asked)

    copy_state(history.state, tmp_path / "undisturbed")
    with coordinator(tmp_path / "undisturbed", client.link) as client:
        client.ended(client.start_round("south/main"))
        assert client.version(number)["weights_sha256"] == resumed


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_crash_loses_no_round_and_counts_none_twice(restart, monkeypatch, has_finished):
    """A killed coordinator records nothing of its attempt, whether or not the version's files are written."""
    with monkeypatch.context() as patch, restart() as client:
        patch.setattr(RoundQueue, "_settle", lambda queue, *_: queue.stop())
        running, queued = client.held("south/main"), client.start_round("north/main")
        if has_finished:
            client.link.go.set()
            wait_for(client.service.queue.join, "the crash")
    client.link.go.set()
    client.link.tasks.clear()
    with restart() as client:
        ends = [client.ended(number) for number in (running, queued)]
        assert client.kept() == [1, 2, 3] and len(client.audited("round.end")) == 3
    assert [(end["state"], end["attempts"]) for end in ends] == [("succeeded", 2), ("succeeded", 1)]
    assert any(task.round == running for task in client.link.tasks) != has_finished


@pytest.mark.parametrize(("losses", "code"), [(MAX_STALLS - 1, None), (MAX_STALLS, "interrupted_too_often")])
def test_a_lost_link_is_tried_again_but_not_for_ever(taught, hurried, losses, code):
    taught.link.losses = losses
    ended = taught.ended(taught.start_round("south/main"))
    assert (ended["attempts"], ended["error"] and ended["error"]["code"]) == (MAX_STALLS, code)


@pytest.mark.parametrize(("gain", "state"), [(1, "succeeded"), (0, "failed")])
def test_interruptions_count_only_while_a_round_gets_no_further(taught, hurried, monkeypatch, gain, state):
    monkeypatch.setattr("wardround_server.sequencer.queue.MAX_STALLS", 2)
    ask, reached = taught.link.ask, [1 + gain * attempt for attempt in range(5)]

    def interrupted(nodes, watcher, tasks):
        if reached:
            watcher.report(tasks[0].domain, Progress(activity="training", done=reached.pop(0), total=9))
            raise LinkLost
        return ask(nodes, watcher, tasks)

    monkeypatch.setattr(taught.link, "ask", interrupted)
    assert taught.ended(taught.start_round("south/main"))["state"] == state


def test_a_round_waits_out_a_full_disk_and_says_so(taught, hurried, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(computing, "run_round", full)
        number = taught.start_round("south/main")
        waiting = taught.round_when(number, lambda round_: round_["attempts"] > MAX_STALLS)
        assert "disk is full" in waiting["note"]
    ended = taught.ended(number)
    assert (ended["state"], ended["note"]) == ("succeeded", None)


@pytest.mark.parametrize("moment", ["before_commit", "after_commit"])
def test_a_database_that_fails_every_other_commit_counts_a_round_once(taught, hurried, moment):
    fails = itertools.cycle([True, False] if moment == "before_commit" else [False, True])

    def fail(session):
        if threading.current_thread().name.startswith("rounds") and next(fails):
            raise OperationalError("COMMIT", None, OSError("database or disk is full"))

    event.listen(Session, moment, fail)
    try:
        assert taught.ended(taught.start_round("south/main"))["version"] == 2
        assert taught.kept() == [1, 2]
    finally:
        event.remove(Session, moment, fail)
    assert [entry["detail"]["version"] for entry in taught.audited("model.publish")] == [1, 2]


def test_another_process_needs_only_the_database_to_queue_and_cancel(taught):
    taught.link.go.clear()
    with taught.service.database.writing() as session:
        rounds.enqueue_arrival(session, "elsewhere", studies.get(session, "colours"), ["south/main"], None)
    taught.round_when(2, lambda round_: round_["progress"])
    with taught.service.database.writing() as session:
        rounds.cancel(session, "elsewhere", rounds.get(session, studies.get(session, "colours"), 2))
    assert "elsewhere cancelled the round for south/main" in taught.ended(2)["error"]["cause"]


def test_an_attempt_that_another_has_overtaken_records_nothing(taught, monkeypatch):
    run_round, attempts = computing.run_round, []

    def overtaken_once(*given):
        attempts.append(manifest := run_round(*given))
        if len(attempts) == 1:
            with taught.service.database.writing() as session:
                rounds.first_open(session, "colours").attempts += 1
        return manifest

    monkeypatch.setattr(computing, "run_round", overtaken_once)
    assert taught.ended(taught.start_round("south/main"))["attempts"] == 3
    assert len(attempts) == 2 and len(taught.audited("model.publish")) == 2


def test_a_folder_from_before_a_restore_is_not_taken_for_the_rounds_own(taught):
    folder = taught.service.study("colours")[1]
    shutil.copytree(folder, folder.with_name("2"))
    taught.ended(taught.start_round("south/main"))
    assert len(taught.version(2)["domains"]) == 2


def test_rounds_and_versions_come_in_pages(taught):
    taught.ended(taught.start_round("south/main"))
    for path, field in (f"{STUDY}/rounds?limit=1", "number"), (f"{STUDY}/models?limit=1", "version"):
        pages = []
        while path:
            response = taught.get(path)
            pages.append([item[field] for item in response.json()])
            path = response.links.get("next", {}).get("url")
        assert pages == [[1], [2], []]


@pytest.mark.parametrize("code", get_args(FailureCode))
def test_every_failure_names_the_site_and_the_next_step(code):
    error = explain(DomainRef(site="north", name="main", digest="0" * 64), code)
    assert error.code == code and "north" in error.cause and error.remedy.count(".") >= 2


def test_a_rejected_version_is_published_only_with_an_audited_reason(taught, gate_says_no):
    ended = taught.ended(taught.start_round("south/main"))
    assert (ended["state"], ended["version"], ended["error"]["cause"]) == ("rejected", 2, "North lost 30 points.")
    publish = f"{STUDY}/models/2/publish"
    assert problem(taught.post(publish), 409)["code"] == "version_rejected"
    problem(taught.post(publish, json={"override_reason": " "}), 422)
    assert taught.published() == 1
    assert taught.ok("POST", publish, {"override_reason": "North was mislabelled"})["published"]
    detail = taught.audited("model.publish")[-1]["detail"]
    assert detail == {"version": 2, "previous": 1, "override_reason": "North was mislabelled"}


def test_a_rollback_holds_for_predictions_and_rounds(taught, red_picture):
    taught.ended(taught.start_round("south/main"))
    assert taught.predict(red_picture).json()["model_version"] == 2
    overtaken = taught.held("north/main")
    taught.ok("POST", f"{STUDY}/models/1/publish")
    taught.link.go.set()
    assert taught.ended(overtaken)["error"]["code"] == "published_version_changed"
    assert taught.predict(red_picture).json()["model_version"] == 1
    assert len(taught.audited("model.rollback")) == 1
    later = taught.ended(taught.start_round("south/main"))["version"]
    assert taught.ok("GET", f"{STUDY}/models/{later}")["parent"] == 1


def test_only_the_model_itself_can_be_downloaded(taught):
    taught.ended(taught.start_round("south/main"))
    folder, files = taught.service.study("colours")[1], f"{STUDY}/models/2/files"
    public = {"manifest.json", "model.safetensors"}
    assert public < {path.name for path in folder.iterdir()}
    for path in folder.iterdir():
        response = taught.get(f"{files}/{path.name}")
        assert response.content == path.read_bytes() if path.name in public else problem(response, 422)
    clinician = bearer(taught.token("clinician"))
    assert taught.get(f"{files}/manifest.json", headers=clinician).is_success
    problem(taught.get(f"{STUDY}/models/1/files/manifest.json", headers=clinician), 403)
    assert problem(taught.get(f"{STUDY}/models/9"), 404)["code"] == "version_not_found"


def test_a_study_that_waits_holds_up_no_other(taught, history, tiny_backbone):
    taught.link.held_study = "colours"
    waiting = taught.held("south/main")
    taught.ok("POST", "/v1/studies", study_settings(tiny_backbone, name="other"))
    taught.offer("north", history.tokens["north"], history.root / "north", "other")
    assert taught.ended(taught.start_round("north/main", study="other"), "other")["state"] == "succeeded"
    assert taught.ok("GET", f"{STUDY}/rounds/{waiting}")["state"] == "running"


def test_a_round_shows_every_step_whom_it_waits_for_and_no_finished_work(taught, monkeypatch):
    until, seen = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC), []

    def look():
        round_ = RoundView(**taught.ok("GET", f"{STUDY}/rounds/2"))
        seen.append(([str(item) for item in round_.progress], round_.note))
        return round_

    def ask(nodes, watcher, tasks):
        north, south = (task.domain for task in tasks)
        look()
        watcher.report(north, Progress(activity="reading", done=9, total=9))
        watcher.report(south, Progress(activity="reading", done=2, total=9))
        look()
        watcher.finish(north)
        watcher.wait(south, waiting := Waiting(site="south", reason="offline", until=until))
        assert look().progress[0].waiting == waiting
        watcher.wait(south, None)
        look()
        raise RoundError("link_down", "Enough.", "Stop.")

    monkeypatch.setattr(taught.link, "ask", ask)
    assert taught.ended(taught.start_round("south/main"))["error"]["cause"] == "Enough."
    reading = "south/main: reading, 2 of 9"
    assert seen == [
        (["north/main: embedding", "south/main: embedding"], None),
        (["north/main: embedding", reading], None),
        ([reading], "The round waits for the site south to connect, until 2030-01-02 03:04:05 UTC."),
        ([reading], None),
    ]


def test_a_round_that_is_cancelled_across_a_restart_tells_its_sites_and_names_those_that_did_not_answer(restart):
    with restart() as client:
        number = client.held("south/main")
        client.service.interrupt()
        wait_for(client.service.queue.join, "the stop")
        assert client.ok("POST", f"{STUDY}/rounds/{number}/cancel")["state"] == "running"
    client.link.offline.add("south")
    with restart() as client:
        ended = client.ended(number)
    assert client.link.called_off == [("colours", ["north", "south"])]
    assert ended["state"] == "cancelled" and "No answer came from south" in ended["note"]
