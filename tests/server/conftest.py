from types import SimpleNamespace

import pytest

from tests.operations.databases import copy_state
from tests.server.harness import STUDY, InProcessLink, coordinator, study_settings, write_domain, write_picture
from wardround.rest.client import Client
from wardround_cli.main import main


@pytest.fixture(scope="package", autouse=True)
def own_machine(tmp_path_factory):
    """No setting of whoever runs the tests may point them at a real coordinator."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("URL", "TOKEN", "CA_FILE", "PUBLIC_URL", "DATABASE_URL", "BACKBONE"):
            patch.delenv(f"WARDROUND_{name}", raising=False)
        patch.setenv("WARDROUND_STATE", str(tmp_path_factory.mktemp("no-coordinator")))
        yield


@pytest.fixture
def empty(tmp_path):
    with coordinator(tmp_path / "empty", InProcessLink(tmp_path / "sites")) as client:
        yield client


@pytest.fixture(scope="package")
def history(own_machine, tmp_path_factory, tiny_backbone):
    """A stopped coordinator. North taught version 1 two colours; south has offered a third."""
    root = tmp_path_factory.mktemp("history")
    link = InProcessLink(root / "sites")
    with coordinator(root / "state", link) as client:
        client.ok("POST", "/v1/studies", study_settings(tiny_backbone))
        tokens = {site: client.enrol(site) for site in ("north", "south")}
        client.offer("north", tokens["north"], write_domain(root / "north", ["red", "green"], seed=1))
        assert client.ended(client.start_round("north/main"))["state"] == "succeeded"
        client.ok("POST", f"{STUDY}/labels", {"labels": ["blue"]})
        client.offer("south", tokens["south"], write_domain(root / "south", ["red", "green", "blue"], seed=2))

    def new_link(site_states=link.site_states):
        (copy := InProcessLink(site_states)).folders = dict(link.folders)
        return copy

    return SimpleNamespace(root=root, state=root / "state", link=link, new_link=new_link, tokens=tokens)


@pytest.fixture
def restart(history, tmp_path):
    """Each call starts a coordinator on this test's own copy of the history."""
    copy_state(history.state, tmp_path / "state")
    link = history.new_link()
    return lambda: coordinator(tmp_path / "state", link)


@pytest.fixture
def taught(restart):
    with restart() as client:
        yield client


@pytest.fixture
def red_picture(tmp_path):
    return write_picture(tmp_path / "Jane-Roe-1961.png", "red", seed=99)


@pytest.fixture
def wardround(monkeypatch, capsys):
    """Runs the command as its script does. Anything but an exit, such as a traceback, fails the test."""

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["wardround", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed
        return printed

    return run


@pytest.fixture
def command_at(wardround, monkeypatch):
    """Points the commands at a coordinator in this process."""

    def point_at(hub):
        def request(method, path, **options):
            return hub.request(method, path, **options).raise_for_status().json()

        client = Client(SimpleNamespace(url="https://hub", request=request, close=lambda: None))
        monkeypatch.setattr("wardround_cli.coordinator.connection.connect", lambda *_: client)
        return wardround

    return point_at


@pytest.fixture
def hurried(monkeypatch):
    """The queue's pauses between attempts."""
    for name in "queue._MAX_PAUSE_S", "queue._POLL_S", "attempt._PAUSE_S":
        monkeypatch.setattr(f"wardround_server.sequencer.{name}", 0.02)
