"""The processes under test: `wardround serve`, and one `wardround site run` for each site."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import psutil
from sqlalchemy import NullPool, create_engine, make_url, text

from benchmarks.faults.network import Network
from wardround import Client, Unreachable, connect
from wardround.errors import WardroundError
from wardround.files import read_line
from wardround.processes import LOOPBACK, Child, start_child, stop_children
from wardround_server.state import StateFolder

T = TypeVar("T")
SITE_TIMEOUT_S = 60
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
        self.is_stopped = False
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

    def stop(self) -> None:
        self.is_stopped = True
        stop_children(self.child)

    def kill_child(self) -> None:
        """The coordinator's SuperLink, which it has to start again by itself."""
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
    """With `postgres`, the URL of a server, the coordinator has a database of its own there."""

    def __init__(self, root: Path, sites: Sequence[str], postgres: str | None = None) -> None:
        self.root = root
        self.sites = sites
        self._postgres = postgres
        self._databases: list[str] = []
        self.state = StateFolder(root / "coordinator")
        self.network = Network(self.state)
        self.services: dict[str, Service] = {}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARDROUND_")}
        # One thread everywhere, so that sums are taken in one order and models can be compared exactly.
        self._environment = inherited | {
            "OMP_NUM_THREADS": "1",
            "WARDROUND_STATE": str(self.state.root),
            "WARDROUND_BACKBONE": str(root / "backbone"),
            "WARDROUND_SITE_TIMEOUT": str(SITE_TIMEOUT_S),
        }

    def start(self) -> None:
        self._new_database()
        self._start("coordinator", "serve", "--host", LOOPBACK, "--port", 0, "--public-url", self.network.url)
        self.wait_for("the coordinator", lambda: self.services["coordinator"].has_said("Serving at"))
        self.network.start()
        for site in self.sites:
            self.at_site(site, "join", self.ask(lambda client, site=site: client.invite(site).invitation))
            self._start(site, "site", "run", "--state", self.root / site)

    def stop(self) -> None:
        stop_children(*(service.child for service in self.services.values()))
        self.network.server_close()
        for name in self._databases:
            self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    def restore(self, backup: Path) -> None:
        """Replaces the coordinator with one that knows only what the backup holds."""
        coordinator = self.services["coordinator"]
        coordinator.stop()
        shutil.rmtree(self.state.root)
        self._new_database()
        self.command("restore", backup)
        coordinator.start()
        self.wait_for("the restored coordinator", lambda: coordinator.has_said("Serving at"))

    def cut_database_connections(self) -> None:
        """As a restart of the server or a failover does."""
        self._execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{self._databases[-1]}'")

    def offer(self, study: str, site: str, folder: Path, policy: str = "standard") -> None:
        """The domain has the folder's name."""
        self.at_site(site, "add", folder, "--study", study)
        self.at_site(site, "approve", "--study", study, "--name", folder.name, "--policy", policy, "--yes")

    def command(self, *arguments: object) -> str:
        words = [sys.executable, "-m", "wardround_cli", *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, env=self._environment, timeout=_COMMAND_S)
        if done.returncode:
            raise NotSurvived(f"`wardround {' '.join(words[3:5])}` failed: {done.stdout}{done.stderr}")
        return done.stdout

    def at_site(self, site: str, *arguments: object) -> str:
        return self.command("site", *arguments, "--state", self.root / site)

    def ask(self, call: Callable[[Client], T]) -> T | None:
        """The admin's request, past the relay. None while the coordinator or its database is down."""
        url, token = (read_line(file) or "" for file in (self.state.local_url_file, self.state.admin_token_file))
        try:
            with connect(url, token, self.state.ca_file) as client:
                return call(client)
        except WardroundError as error:
            if isinstance(error, Unreachable) or error.code == "database_unavailable":
                return None
            raise NotSurvived(f"A request failed: {error}") from None

    def wait_for(self, what: str, condition: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            result = condition()
            if result:
                return result
            self.require_alive()
            if time.monotonic() > deadline:
                raise NotSurvived(f"Waited {_PATIENCE_S} s for {what}.")
            time.sleep(0.2)

    def wait_for_sites(self, sites: Sequence[str] = ()) -> None:
        def are_online() -> bool:
            online = {site.name for site in self.ask(Client.sites) or () if site.online}
            return all(site in online and self.services[site].has_said("Connected") for site in sites or self.sites)

        self.wait_for("the sites to connect", are_online)

    def require_alive(self) -> None:
        for name, service in self.services.items():
            if not service.is_stopped and service.child.poll() is not None:
                raise NotSurvived(f"The process of {name} ended by itself, with status {service.child.returncode}.")

    def _new_database(self) -> None:
        if self._postgres:
            name = f"wardround_faults_{uuid4().hex}"
            self._execute(f"CREATE DATABASE {name}")
            self._databases.append(name)
            url = make_url(self._postgres).set(database=name)
            self._environment["WARDROUND_DATABASE_URL"] = url.render_as_string(hide_password=False)

    def _execute(self, statement: str) -> None:
        with create_engine(self._postgres, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
            connection.execute(text(statement))

    def _start(self, name: str, *arguments: object) -> None:
        self.services[name] = Service(self.root / f"{name}.log", arguments, self._environment)
