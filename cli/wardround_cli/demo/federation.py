"""The demo's processes: the same `wardround serve` and `wardround site run` that a real study uses."""

import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from wardround.errors import WardroundError
from wardround.files import read_line
from wardround.processes import LOOPBACK, Child, start_child, stop_children
from wardround.protocol.enrolment import Invitation
from wardround.rest.access import connect
from wardround.rest.client import Client
from wardround_client import coordinator
from wardround_client.state import SiteState
from wardround_server.state import StateFolder

_START_WAIT_S = 300
_PAUSE_S = 0.2
# With these, the demo would use a real coordinator's address, database or certificate, or a real site's invitation.
_NOT_INHERITED = (
    "WARDROUND_PUBLIC_URL",
    "WARDROUND_DATABASE_URL",
    "WARDROUND_INVITATION",
    "WARDROUND_TLS_CERT",
    "WARDROUND_TLS_KEY",
    "WARDROUND_TLS_CA",
)


class Federation:
    def __init__(self, root: Path, site_names: Iterable[str]) -> None:
        self.coordinator = StateFolder(root / "coordinator")
        self.sites = {name: SiteState(root / "sites" / name) for name in site_names}
        self._root = root
        self._children: dict[Path, Child] = {}
        # Reentrant, because a signal handler calls `stop` on whatever the main thread is doing.
        self._starting = threading.RLock()
        self._stopped = False

    def start(self) -> Client:
        """Returns the admin's client once the sites have enrolled and been started."""
        self.coordinator.local_url_file.unlink(missing_ok=True)
        self._start("coordinator.log", "serve", "--state", self.coordinator.root, "--host", LOOPBACK, "--port", 0)
        client = self._connect()
        for name, site in self.sites.items():
            if site.has_joined():
                site.follow_coordinator(client.url)
            else:
                invitation = client.invite(name).invitation
                coordinator.join(site, Invitation.from_text(invitation))
            self._start(f"site-{name}.log", "site", "run", "--state", site.root)
        return client

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
        stop_children(*self._children.values())

    def wait_for_sites(self, client: Client) -> None:
        started = time.monotonic()
        while set(self.sites) - {site.name for site in client.sites() if site.online}:
            self._pause(started, "The sites")

    def require_alive(self) -> None:
        for log, child in list(self._children.items()):
            if child.poll() is not None:
                last_words = " ".join(log.read_text(errors="replace").splitlines()[-2:])
                cause = f"A process of the demo ended with status {child.returncode}. {last_words}".strip()
                raise WardroundError("process_ended", cause, f"Read {log}, and check the free memory and disk.")

    def _start(self, log_name: str, *arguments: object) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # The sites share this machine's cores, so a thread with nothing to do must not spin.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        log = self._root / log_name
        with self._starting, log.open("ab") as output:
            if not self._stopped:
                self._children[log] = start_child("wardround", arguments, environment, output)

    def _connect(self) -> Client:
        started, state = time.monotonic(), self.coordinator
        while not (state.local_url_file.exists() and state.admin_token_file.exists()):
            self._pause(started, "The coordinator")
        return connect(read_line(state.local_url_file), read_line(state.admin_token_file), state.ca_file)

    def _pause(self, started: float, awaited: str) -> None:
        self.require_alive()
        if self._stopped or time.monotonic() - started > _START_WAIT_S:
            cause = f"{awaited} did not start within {_START_WAIT_S} seconds."
            raise WardroundError("start_timed_out", cause, f"Read the logs in {self._root}.")
        time.sleep(_PAUSE_S)
