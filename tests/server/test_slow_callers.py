"""Callers that send slowly, over real connections to a coordinator on loopback."""

import select
import socket
import threading
import time
from contextlib import ExitStack

import httpx
import pytest
import uvicorn

from tests.server.harness import STUDY, bearer, problem, wait_for
from wardround_server.api import load, predictions
from wardround_server.api.app import create_app

PREDICTIONS = f"{STUDY}/predictions"
FORM_BEGINS = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
FORM_ENDS = b"\r\n--b--\r\n"


class Listening:
    def __init__(self, coordinator, stack):
        self.app, self._stack = create_app(coordinator.service), stack
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        self._address = listener.getsockname()
        server = uvicorn.Server(uvicorn.Config(self.app, http="h11", lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        url = "http://{}:{}".format(*self._address)
        admin = {"Authorization": coordinator.headers["Authorization"]}
        self.client = stack.enter_context(httpx.Client(base_url=url, headers=admin, timeout=60, trust_env=False))

    def begin(self, path, headers, length, first_bytes):
        connection = self._stack.enter_context(socket.create_connection(self._address, timeout=60))
        fields = {"Host": "localhost", "Content-Length": length, **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + first_bytes)
        return connection

    def begin_enrolment(self):
        return self.begin("/v1/sites", {"Content-Type": "application/json"}, 10_000, b"{")

    def begin_upload(self, token, length=10_000_000, first_bytes=FORM_BEGINS):
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        return self.begin(PREDICTIONS, bearer(token) | form, length, first_bytes)

    def wait_for_uploads(self, count):
        wait_for(lambda: len(self.app.state.workload.uploads) == count, f"{count} uploads")

    def predict(self, picture, token):
        return self.client.post(PREDICTIONS, files={"file": picture.read_bytes()}, headers=bearer(token))


@pytest.fixture
def server(taught):
    with ExitStack() as stack:
        yield Listening(taught, stack)


def is_answered(connection, within_s):
    return bool(select.select([connection], [], [], within_s)[0])


def status_of(connection):
    with connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def test_slow_enrolments_keep_nobody_out(server, taught, red_picture):
    slow = [server.begin_enrolment() for _ in range(load.MAX_IN_PROGRESS["other requests"] + 2)]
    assert server.client.get("/readyz").is_success
    assert server.client.get("/v1/studies").is_success
    assert server.predict(red_picture, taught.token("clinician")).is_success
    assert server.client.post("/v1/sites", json=taught.enrolment("east")).is_success
    assert not is_answered(slow[0], 0), "they were waited for all the while"


def test_one_tokens_slow_uploads_leave_room_for_the_others(server, taught, red_picture):
    slow, other = taught.token("clinician"), taught.token("clinician")
    for _ in range(load.MAX_IN_PROGRESS["predictions"]):
        server.begin_upload(slow)
    server.wait_for_uploads(load.MAX_IN_PROGRESS["predictions"])
    assert problem(server.predict(red_picture, slow), 503)["code"] == "busy"
    assert server.predict(red_picture, other).json()["label"] == "red"
    assert server.client.get("/readyz").is_success


def test_one_tokens_large_uploads_leave_disk_for_the_others(server, taught, red_picture, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_HELD_BYTES", 400_000)
    monkeypatch.setattr(predictions, "MAX_HELD_BYTES_PER_TOKEN", 300_000)
    large, other = taught.token("clinician"), taught.token("clinician")
    server.begin_upload(large, first_bytes=FORM_BEGINS.ljust(300_000))
    uploads = server.app.state.workload.uploads
    wait_for(lambda: [each.held_bytes for each in uploads.copy()] == [300_000], "the first bytes")
    assert "this token's uploads" in problem(server.predict(red_picture, large), 503)["cause"]
    assert server.predict(red_picture, other).is_success


def test_a_process_is_not_ready_while_it_turns_every_token_away(server, taught, red_picture, monkeypatch):
    monkeypatch.setitem(load.MAX_IN_PROGRESS, "predictions", 1)
    slow = [server.begin_upload(taught.token("clinician")) for _ in range(2)]
    server.wait_for_uploads(2)
    other = taught.token("clinician")
    assert problem(server.predict(red_picture, other), 503)["code"] == "busy"
    assert problem(server.client.get("/readyz"), 503)["code"] == "busy"
    assert server.client.get("/healthz").is_success

    slow[0].close()
    wait_for(lambda: server.client.get("/readyz").is_success, "readiness")
    assert server.predict(red_picture, other).is_success


@pytest.mark.parametrize("limit", ["MAX_SILENCE_S", "MAX_SILENCE_WITHOUT_TOKEN_S"])
def test_a_trickle_that_never_pauses_for_long_is_cut_off(server, taught, monkeypatch, limit):
    monkeypatch.setattr(load, limit, 0.5)
    if limit == "MAX_SILENCE_S":
        # A fast start buys no time for later.
        connection = server.begin_upload(taught.token("clinician"), first_bytes=FORM_BEGINS.ljust(1_000_000))
    else:
        connection = server.begin_enrolment()
    for _ in range(100):
        if is_answered(connection, 0.05):
            break
        connection.sendall(b" ")
    else:
        pytest.fail("It was waited for as long as it trickled.")
    assert status_of(connection) == 408
    assert not list(taught.service.state.uploads.iterdir())


def test_an_upload_over_a_slow_line_may_take_longer_than_any_pause(server, taught, red_picture, monkeypatch):
    monkeypatch.setattr(load, "MAX_SILENCE_S", 1)
    monkeypatch.setattr(load, "MIN_BYTES_PER_S", 100)
    body = FORM_BEGINS + red_picture.read_bytes() + FORM_ENDS
    connection = server.begin_upload(taught.token("clinician"), len(body), b"")
    step = len(body) // 30
    for start in range(0, len(body), step):
        connection.sendall(body[start : start + step])
        time.sleep(0.05)
    assert status_of(connection) == 200
