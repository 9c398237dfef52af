"""The processes under test: `wardround serve`, and one `wardround site run` for each site."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.faults.network import Network
from wardround import Client, Unreachable, connect
from wardround.files import read_line
from wardround.processes import LOOPBACK, Child, start_child, stop_children
from wardround_server.state import StateFolder

T = TypeVar("T")
_PATIENCE_S = 120
# The undisturbed run is one command too.
_COMMAND_S = 600


class NotSurvived(Exception):
    pass


class Service:
    """One command, started again at once when it is killed, as a service manager would."""

    def __init__(self, log: Path, arguments: Sequence[object], environment: dict[str, str]) -> None:
        self.log, self._arguments, self._environment = log, arguments, environment
        self.start()

    def start(self) -> None:
        self.lines: list[str] = []
        self.child = start_child("wardround", self._arguments, self._environment)
        # Through a pipe, so that the log goes on while the process can write no file.
        threading.Thread(target=self._keep_log, args=(self.child, self.lines), daemon=True).start()

    def has_said(self, words: str) -> bool:
        return any(words in line for line in self.lines)

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()
        self.start()

    def kill_child(self) -> None:
        """Its SuperLink or SuperNode, which it has to start again by itself."""
        [child] = psutil.Process(self.child.pid).children()
        child.kill()

    def limit_files(self, size: int) -> None:
        """With a size of 0 every write to a file fails, as on a full disk."""
        with suppress(psutil.NoSuchProcess):
            process, limit = psutil.Process(self.child.pid), (size, psutil.RLIM_INFINITY)
            process.rlimit(psutil.RLIMIT_FSIZE, limit)
            for child in process.children():
                child.rlimit(psutil.RLIMIT_FSIZE, limit)

    def _keep_log(self, child: Child, lines: list[str]) -> None:
        with self.log.open("ab", buffering=0) as log:
            for line in child.stdout or ():
                lines.append(line.decode(errors="replace"))
                log.write(line)


class Consortium:
    def __init__(self, root: Path, sites: Sequence[str]) -> None:
        self.root, self.sites = root, sites
        self.state = StateFolder(root / "coordinator")
        self.network = Network(self.state)
        self.services: dict[str, Service] = {}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARDROUND_")}
        # One thread everywhere, so that sums are taken in one order and models can be compared exactly.
        self._environment = inherited | {
            "OMP_NUM_THREADS": "1",
            "WARDROUND_STATE": str(self.state.root),
            "WARDROUND_BACKBONE": str(root / "backbone"),
        }

    def start(self) -> None:
        self._start("coordinator", "serve", "--host", LOOPBACK, "--port", 0, "--public-url", self.network.url)
        self.wait_for("the coordinator", lambda: self.services["coordinator"].has_said("Serving at"))
        self.network.start()
        for site in self.sites:
            self.at_site(site, "join", self.ask(lambda client, site=site: client.invite(site).invitation))
            self._start(site, "site", "run", "--state", self.root / site)

    def stop(self) -> None:
        stop_children(*(service.child for service in self.services.values()))
        self.network.server_close()

    def command(self, *arguments: object) -> str:
        words = [sys.executable, "-m", "wardround_cli", *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, env=self._environment, timeout=_COMMAND_S)
        if done.returncode:
            raise NotSurvived(f"`wardround {' '.join(words[3:5])}` failed: {done.stdout}{done.stderr}")
        return done.stdout

    def at_site(self, site: str, *arguments: object) -> str:
        return self.command("site", *arguments, "--state", self.root / site)

    def ask(self, call: Callable[[Client], T]) -> T | None:
        """The admin's request, past the relay. None while the coordinator is down."""
        url, token = (read_line(file) or "" for file in (self.state.local_url_file, self.state.admin_token_file))
        with suppress(Unreachable), connect(url, token, self.state.ca_file) as client:
            return call(client)
        return None

    def wait_for(self, what: str, condition: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := condition()):
            self.require_alive()
            if time.monotonic() > deadline:
                raise NotSurvived(f"Waited {_PATIENCE_S} s for {what}.")
            time.sleep(0.2)
        return result

    def wait_for_sites(self) -> None:
        def are_online() -> bool:
            online = {site.name for site in self.ask(Client.sites) or () if site.online}
            return all(site in online and self.services[site].has_said("Connected") for site in self.sites)

        self.wait_for("the sites to connect", are_online)

    def require_alive(self) -> None:
        for name, service in self.services.items():
            if service.child.poll() is not None:
                raise NotSurvived(f"The process of {name} ended by itself, with status {service.child.returncode}.")

    def _start(self, name: str, *arguments: object) -> None:
        self.services[name] = Service(self.root / f"{name}.log", arguments, self._environment)
