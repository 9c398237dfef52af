import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.server.harness import STUDY, bearer, coordinator, problem, write_domain
from wardround.protocol.results import Verdict
from wardround_server import computing
from wardround_server.rounds.queue import MAX_ATTEMPTS


def weights(client, version):
    return client.ok("GET", f"{STUDY}/models/{version}")["weights_sha256"]


@pytest.fixture
def gate_says_no(monkeypatch):
    run_round = computing.run_round
    verdict = Verdict(accepted=False, candidate="merged", reason="North lost 30 points.")
    monkeypatch.setattr(
        computing, "run_round", lambda *given: run_round(*given).model_copy(update={"verdict": verdict})
    )


def test_rounds_run_in_order_each_on_the_version_before(taught):
    second, third = taught.held("south/main"), taught.start_round("north/main")
    running, queued = taught.ok("GET", f"{STUDY}/rounds")[1:]
    assert (running["state"], queued["state"]) == ("running", "queued")
    assert running["progress"][0] | {"domain": ""} == {"domain": "", "activity": "training", "done": 1, "total": 4}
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
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device", "/srv/private")

    monkeypatch.setattr(computing, "run_round", fill_the_disk)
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
        resumed = weights(client, number)
    asked = [task for task in client.link.tasks if task.domain.site == "south"]
    assert all((task.study, task.domain.digest) == pinned for task in asked)

    with coordinator(shutil.copytree(history.state, tmp_path / "undisturbed"), client.link) as client:
        client.ended(client.start_round("south/main"))
        assert weights(client, number) == resumed


def test_a_crash_loses_no_round(restart, tmp_path):
    with restart() as client:
        running, queued = client.held("south/main"), client.start_round("north/main")
        crashed = shutil.copytree(tmp_path / "state" / "models", tmp_path / "crashed" / "models").parent
        with closing(sqlite3.connect(tmp_path / "state" / "coordinator.db")) as live:
            live.execute("VACUUM INTO ?", [str(crashed / "coordinator.db")])
    client.link.go.set()
    with coordinator(crashed, client.link) as client:
        ends = [client.ended(number) for number in (running, queued)]
    assert [(end["state"], end["attempts"]) for end in ends] == [("succeeded", 2), ("succeeded", 1)]


@pytest.mark.parametrize(("losses", "code"), [(MAX_ATTEMPTS - 1, None), (MAX_ATTEMPTS, "interrupted_too_often")])
def test_a_lost_link_is_tried_again_but_not_for_ever(taught, losses, code):
    taught.link.losses = losses
    ended = taught.ended(taught.start_round("south/main"))
    assert (ended["attempts"], ended["error"] and ended["error"]["code"]) == (MAX_ATTEMPTS, code)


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
