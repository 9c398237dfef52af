from types import SimpleNamespace

import httpx
import pytest

from tests.server.conftest import history, own_machine, restart, taught, wardround  # noqa: F401
from tests.server.harness import write_picture


@pytest.fixture
def model(history):  # noqa: F811
    """The folder of a version that tells red from green."""
    (manifest,) = history.state.rglob("manifest.json")
    return manifest.parent


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """A folder in the working directory with twelve: red at even numbers, green at odd ones."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    return [write_picture(f"in/{number}.png", ("red", "green")[number % 2], number) for number in range(12)]


class Network:
    """Takes the command's requests to the coordinator in this process. `before` may answer a prediction itself."""

    def __init__(self, coordinator):
        self.coordinator, self.uploads = coordinator, []
        self.before = lambda: None

    def __call__(self, request):
        if request.method == "POST":
            self.uploads.append(request.content)
            if answer := self.before():
                return answer
        sent = {"content": request.content, "headers": dict(request.headers)}
        answer = self.coordinator.request(request.method, request.url.raw_path.decode(), **sent)
        return httpx.Response(answer.status_code, headers=dict(answer.headers), content=answer.content)


@pytest.fixture
def network(taught, monkeypatch):  # noqa: F811
    transport = httpx.MockTransport(between := Network(taught))
    monkeypatch.setattr(httpx.Client, "_init_transport", lambda *_, **__: transport)
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setenv("WARDROUND_URL", "https://localhost")
    monkeypatch.setenv("WARDROUND_TOKEN", taught.token("clinician"))
    return between
