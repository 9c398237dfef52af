"""`wardround serve` as a process, with its SuperLink."""

import json
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.server.harness import problem, serve_command, served
from wardround.protocol.enrolment import Invitation


def refusal(root, *options):
    ended = subprocess.run(serve_command(root, *options), capture_output=True, text=True, timeout=120)
    assert ended.returncode in (1, 2) and "Traceback" not in ended.stderr
    return ended.stderr


def stop(process, by):
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(by)
    assert process.wait(60) == 0
    assert children and not [child for child in children if child.is_running()]


def test_a_coordinator_starts_keeps_its_identity_and_stops_whole(tmp_path):
    root = tmp_path / "state"

    def invitation(client):
        return Invitation.from_text(client.post("/v1/invitations", json={"site": "east"}).json()["invitation"])

    with served(root, "--host", "127.0.0.1", "--public-url", "https://hub.example.org:8443") as (process, client):
        first, admin = invitation(client), client.headers["Authorization"]
        assert (first.url, first.ca_pem) == ("https://hub.example.org:8443", (root / "ca.pem").read_text())
        assert client.get("/healthz", extensions={"sni_hostname": "hub.example.org"}).is_success
        problem(client.post("/v1/fleet/no-such-call"), 404)
        with pytest.raises((httpx.TransportError, httpx.HTTPStatusError)):
            client.get("/healthz", headers={"X-Padding": "x" * (1 << 20)}).raise_for_status()
        stop(process, signal.SIGINT)
    assert root.stat().st_mode & 0o777 == 0o700
    assert {path.name for path in root.rglob("*") if path.stat().st_mode & 0o077} == {"ca.pem"}
    log = root.with_suffix(".log").read_text()
    assert not [text for text in ("/v1/", "traceback", admin.split()[1]) if text in log]
    entries = [json.loads(line) for line in log.splitlines()]
    assert {entry["level"] for entry in entries} <= {"info", "warning"} and entries[-1]["message"] == "Stopped."

    with served(root, "--host", "127.0.0.1") as (process, client):
        second = invitation(client)
        assert (second.url, second.ca_pem, client.headers["Authorization"]) == (first.url, first.ca_pem, admin)
        stop(process, signal.SIGTERM)


def test_a_busy_port_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(tmp_path / "state", "--port", port)
    assert f"port {port}: Address already in use." in message and "--port" in message


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("wardround_server.serving", {"torch", "monai"}),
        ("wardround_cli.main", {"torch", "numpy", "sqlalchemy", "flwr"}),
    ],
)
def test_a_start_does_not_wait_for_heavy_imports(module, heavy):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert module in loaded.split() and not heavy & set(loaded.split())
