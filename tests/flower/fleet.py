"""A real SuperLink, gateway and nodes on loopback. Only what a site computes is scripted."""

import socket
import ssl
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import uvicorn
from fastapi import FastAPI

from wardround.errors import Cancelled
from wardround.protocol.domains import DomainRef
from wardround.protocol.enrolment import Enrolled, Invitation
from wardround.protocol.replies import Progress, Summary
from wardround.protocol.study import Study
from wardround.protocol.tasks import Adapter, StudyState, Summarise, Task
from wardround_client.flower.client_app import client_app
from wardround_client.flower.node import Node
from wardround_client.state import NodeKey, SiteState
from wardround_client.work.jobs import Jobs
from wardround_server.flower.gateway import fleet_router
from wardround_server.flower.link import Link
from wardround_server.flower.node_keys import node_id_of
from wardround_server.flower.superlink import write_loopback_certificate

PATIENCE_S = 120


def eventually(condition, patience_s=PATIENCE_S):
    """A look often costs a request, so a long wait has fewer."""
    started = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - started
        assert waited_s < patience_s, "it never happened"
        time.sleep(min(0.1 + waited_s / 20, 0.3))
    return result


def task(site="north", domain="scans", numbers=(1, 2, 3), round=1, study="hearts"):
    array = np.asarray(numbers, np.float32)
    return Task(
        study=StudyState(settings=Study(name=study, kind="image"), labels=(), backbone_sha256="0" * 64),
        round=round,
        domain=DomainRef(site=site, name=domain, digest="0" * 64),
        request=Summarise(weights=Adapter(a=array, b=array[:1])),
    )


def doubled(task, on_progress=None):
    by_label = dict.fromkeys(("patients", "cases", "deviations", "axes"), np.ones(1))
    return Summary(policy="trusting", means=2 * task.request.weights.a, within=1, **by_label)


def unguarded(task, answer):
    return answer


class SlowWork:
    """Reports progress until it is released or cancelled."""

    def __init__(self):
        self.starts, self.released, self.cancelled = 0, threading.Event(), threading.Event()

    def __call__(self, task, on_progress):
        self.starts += 1
        try:
            while not self.released.wait(0.05):
                on_progress(Progress(activity="training", done=1, total=2))
        except Cancelled:
            self.cancelled.set()
            raise
        return doubled(task)


def descendants(word, parent=None):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if any(word in part for part in process.cmdline()):
                found.append(process)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Site:
    def __init__(self, fleet, name):
        self.fleet, self.perform = fleet, doubled
        self.state, key = SiteState(fleet.folder / name), NodeKey()
        invitation = Invitation(url=fleet.url, site=name, secret="", ca_pem=fleet.ca_file.read_text())
        self.state.prepare_to_join(invitation)
        self.state.join(invitation, key, Enrolled(site=name, token="unused"))
        self.node, self.public_pem = node_id_of(key.public_pem), key.public_pem
        fleet.enrolled.add(self.node)
        self.running = None

    def start(self, app=None):
        jobs = Jobs(lambda task, on_progress: self.perform(task, on_progress), wait_s=0.3, longest_batch_s=1)
        self.running = Node(self.state, app or client_app(jobs, unguarded), unguarded)
        self.running.start()

    def wait_until_online(self):
        eventually(lambda: self.node in self.fleet.link.online_nodes())

    def stop(self):
        if self.running:
            self.running.stop()


class Fleet:
    def __init__(self, folder):
        self.folder, self.ca_file, self.sites = folder, folder / "ca.pem", {}
        self.enrolled, self.waits = set(), []
        self.link = Link(folder, lambda: set(self.enrolled))
        self.link.start()
        write_loopback_certificate(self.ca_file, folder / "server.key")
        app = FastAPI()
        app.include_router(fleet_router(self.link))
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        keys = {"ssl_certfile": self.ca_file, "ssl_keyfile": folder / "server.key"}
        self._server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1, **keys)
        )
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def enrol(self, name):
        self.sites[name] = Site(self, name)
        return self.sites[name]

    def attempt(self, on_progress=lambda domain, progress: None, is_cancelled=lambda: False, study="hearts"):
        watcher = SimpleNamespace(
            report=on_progress,
            wait=lambda domain, waiting: self.waits.append(waiting),
            finish=lambda domain: None,
            is_unwanted=is_cancelled,
        )
        return self.link.attempt(study, self.nodes, watcher)

    @property
    def nodes(self):
        return {name: site.node for name, site in self.sites.items()}

    def post(self, path, **options):
        trust = ssl.create_default_context(cafile=self.ca_file)
        return httpx.post(self.url + path, verify=trust, trust_env=False, timeout=PATIENCE_S, **options)

    def close(self):
        for site in self.sites.values():
            site.stop()
        self.link.stop()
        self._server.should_exit = True
        self._thread.join()
