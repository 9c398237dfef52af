"""Limits, metrics, readiness, and coordinators that share a state folder."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from tests.operations.databases import POSTGRES, database_url, disconnect
from tests.operations.neighbours import another_process
from tests.server.harness import STUDY, InProcessLink, bearer, coordinator, problem, wait_for
from wardround import connect
from wardround.errors import InputError
from wardround_server.api import limits, load
from wardround_server.api.app import create_app
from wardround_server.prediction.predictors import Predictors
from wardround_server.service import Coordinator
from wardround_server.state import DEFAULT_RATE_PER_S, StateFolder


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(limits, "time", stopped := Clock())
    return stopped


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics", headers={"Authorization": ""}).text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_token_over_its_rate_waits_and_no_other_does(empty, clock):
    eager, calm = bearer(empty.token("clinician")), bearer(empty.token("clinician"))
    client = TestClient(create_app(empty.service, rate_per_s=1))
    assert all(client.get("/v1/studies", headers=eager).is_success for _ in range(10))
    clock.now += 3.5
    refused = client.get("/v1/studies", headers=eager)
    assert (problem(refused, 429)["code"], refused.headers["Retry-After"]) == ("rate_limited", "7")
    assert client.get("/v1/studies", headers=calm).is_success and client.get("/healthz", headers=eager).is_success
    clock.now += 7
    assert client.get("/v1/studies", headers=eager).is_success


def test_the_default_rate_lets_one_token_make_150_requests_a_second(clock):
    allowance = limits.Allowance(DEFAULT_RATE_PER_S * limits.RATE_PERIOD_S, limits.RATE_PERIOD_S)
    for _ in range(150 * 60):
        clock.now += 1 / 150
        assert not allowance.use("token")


def test_the_commands_wait_out_a_rate_limit(empty, clock, monkeypatch):
    monkeypatch.setattr(
        "tenacity.nap.time", SimpleNamespace(sleep=lambda pause_s: setattr(clock, "now", clock.now + pause_s))
    )
    client = connect("https://localhost", "unused")
    client._connection._http = TestClient(create_app(empty.service, rate_per_s=1), headers=empty.headers)
    assert [client.studies() for _ in range(25)] == [[]] * 25
    assert clock.now == 20


def test_an_address_that_keeps_failing_gets_429_and_its_good_callers_get_through(empty, clock):
    good = empty.enrolment("east")
    for _ in range(limits.MAX_FAILURES // 2):
        problem(empty.get("/v1/studies", headers=bearer("wr_wrong")), 401)
        problem(empty.post("/v1/sites", json=good | {"secret": "wrong"}), 403)
    refusals = empty.get("/v1/studies", headers=bearer("wr_x")), empty.post("/v1/sites", json=good | {"secret": "x"})
    for refused in refusals:
        assert (problem(refused, 429)["code"], refused.headers["Retry-After"]) == ("too_many_failures", "60")
    assert empty.get("/v1/studies").is_success and empty.post("/v1/sites", json=good).is_success
    problem(TestClient(empty.app, client=("127.0.0.2", 1)).get("/v1/studies", headers=bearer("wr_x")), 401)
    clock.now += 60
    problem(empty.get("/v1/studies", headers=bearer("wr_x")), 401)


def test_overload_is_refused_without_waiting_and_health_checks_get_through(empty, monkeypatch):
    entered, go = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(empty.service, "studies", lambda: (entered.release(), go.wait(120), [])[2])
    monkeypatch.setitem(load.MAX_IN_PROGRESS, "other requests", 2)
    monkeypatch.setattr(load, "KEPT_PER_TOKEN", 1)
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(empty.get, "/v1/studies") for _ in range(2)]
        assert entered.acquire(timeout=120) and entered.acquire(timeout=120)
        refused = empty.get("/v1/studies")
        assert (problem(refused, 503)["code"], refused.headers["Retry-After"]) == ("busy", "2")
        assert empty.get("/healthz").json()["versions"]["protocol"] and samples(empty)
        go.set()
    assert all(each.result().is_success for each in held) and empty.get("/v1/studies").is_success


def test_metrics_count_by_route_and_hold_nothing_that_a_caller_typed(taught, red_picture):
    taught.predict(red_picture)
    for name in "jane-roe", "john-doe":
        taught.get(f"/v1/studies/{name}"), taught.get(f"/{name}"), taught.request(name.upper(), "/v1/studies")
    found = samples(taught)
    assert found["wardround_requests_total", "POST", "/v1/studies/{study}/predictions", "200"] == 1
    assert found["wardround_requests_total", "GET", "/v1/studies/{study}", "404"] == 2
    assert found["wardround_requests_total", "GET", "other", "404"] == 2
    assert (found["wardround_rounds", "succeeded"], found["wardround_rounds", "failed"]) == (1, 0)
    assert found["wardround_sites", "online"] + found["wardround_sites", "offline"] == 2
    assert not [word for word in ("roe", "colours", "north", "'red") if word in str(found).lower()]


def test_a_process_is_ready_once_it_has_started_and_stays_so_without_its_superlink(restart, monkeypatch):
    keep, may_load = Predictors.keep, threading.Event()
    monkeypatch.setattr(Predictors, "keep", lambda *given: (may_load.wait(120), keep(*given)))
    with restart() as client:
        client.link.stop()
        assert "SuperLink" in problem(client.get("/readyz"), 503)["cause"]
        client.link.start()
        assert "models" in problem(client.get("/readyz"), 503)["cause"]
        may_load.set()
        wait_for(lambda: client.get("/readyz").is_success, "readiness")
        client.link.stop()
        assert client.get("/readyz").is_success and samples(client)["wardround_superlink_up",] == 0


def test_one_process_runs_the_rounds_and_another_finishes_them(restart):
    with ExitStack() as first_life:
        first = first_life.enter_context(restart())
        with another_process(first) as second:
            first.link.go.clear()
            number = second.start_round("south/main")
            second.round_when(number, lambda round_: round_["progress"])
            assert [samples(each)["wardround_sequencer",] for each in (first, second)] == [1, 0]
            assert not second.link.tasks
            first_life.close()
            assert second.ended(number)["state"] == "succeeded"
            assert (second.published(), samples(second)["wardround_sequencer",]) == (number, 1)


def test_a_folder_and_a_database_that_do_not_belong_together_are_refused(taught, tmp_path):
    state = taught.service.state
    for mixed in StateFolder(tmp_path / "new", state.database_url), StateFolder(state.root, f"sqlite:///{tmp_path}/db"):
        for _ in range(2):
            with pytest.raises(InputError, match="WARDROUND_DATABASE_URL as at earlier starts"):
                Coordinator(mixed, InProcessLink(tmp_path), "https://localhost")
    assert taught.get(STUDY, headers=bearer(state.admin_token_file.read_text().strip())).is_success


@pytest.mark.skipif(not POSTGRES, reason="needs WARDROUND_TEST_POSTGRES")
def test_requests_go_on_after_the_database_drops_its_connections(tmp_path):
    with coordinator(tmp_path / "state", InProcessLink(tmp_path)) as client:
        assert database_url(tmp_path / "state").startswith("postgresql") and client.token("clinician")
        disconnect(tmp_path / "state")
        assert client.token("clinician")


def test_a_backbone_in_a_folder_needs_no_network(restart, red_picture, tiny_backbone, monkeypatch):
    def refuse(*address):
        raise AssertionError(f"looked up {address}")

    with restart() as client:
        settings = client.ok("GET", STUDY)["settings"] | {"name": "other", "backbone": "some/hub-model"}
        monkeypatch.setenv("WARDROUND_BACKBONE", str(tiny_backbone))
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        assert client.ok("POST", "/v1/studies", settings)["settings"]["backbone"] == str(tiny_backbone)
        assert client.predict(red_picture).is_success
