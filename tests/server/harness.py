"""A coordinator with its real app, database, queue and round code, whose sites run in this process."""

import csv
import os
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
from fastapi.testclient import TestClient
from PIL import Image

from tests.operations.databases import database_environment, database_url
from wardround.errors import Cancelled
from wardround.files import read_line
from wardround.protocol.enrolment import Invitation
from wardround.protocol.replies import Failure, Progress
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions
from wardround_client.consent.account import set_noise_key
from wardround_client.consent.policy import Policy
from wardround_client.state import NodeKey
from wardround_server.api.app import create_app
from wardround_server.flower.link import LinkLost
from wardround_server.service import Coordinator
from wardround_server.state import StateFolder
from wardround_server.store.tables import Row
from wardround_server.tls.certificates import ensure_certificate

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
STUDY = "/v1/studies/colours"
TRUSTING = Policy(level="trusting")


def wait_for(condition, what):
    """A look often costs a request, so a long wait has fewer."""
    started = time.monotonic()
    while True:
        result = condition()
        if result:
            return result
        waited_s = time.monotonic() - started
        assert waited_s < 120, f"gave up waiting for {what}"
        time.sleep(min(0.03 + waited_s / 5, 0.2))


def write_picture(path, colour, seed):
    pixels = np.random.default_rng(seed).normal(COLOURS[colour], 20, (40, 40, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def write_domain(folder, colours, seed, held_out=0):
    """Of each colour, 2 patients for testing, 12 for training and `held_out` for the gate."""
    splits = ["test"] * 2 + ["train"] * 12 + ["val"] * held_out
    folder.mkdir(parents=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        sheet = csv.writer(file)
        sheet.writerow(["path", "label", "patient", "split"])
        for index in range(len(splits) * len(colours)):
            colour = colours[index % len(colours)]
            write_picture(folder / f"{index}.png", colour, (seed, index))
            sheet.writerow([f"{index}.png", colour, f"p{index}", splits[index // len(colours)]])
    return folder


class InProcessLink:
    """Holds every `ask` while `go` is clear (or only those of `held_study`), and loses the next `losses` attempts.

    A site is trusting, so that it trains and its figures are exact, unless it is in `policies`.
    """

    def __init__(self, site_states):
        self.site_states, self.folders = site_states, {}
        self.offline, self.tasks, self.losses = set(), [], 0
        self.held_study, self.called_off = None, []
        self.policies = {}
        self.go, self.stopped = threading.Event(), threading.Event()
        self.go.set()

    def start(self):
        self.stopped.clear()

    def stop(self):
        self.stopped.set()

    def is_ready(self):
        return not self.stopped.is_set()

    def online_nodes(self):
        return set()

    @contextmanager
    def attempt(self, study, nodes, watcher):
        if self.losses:
            self.losses -= 1
            raise LinkLost
        self.watcher = watcher
        yield SimpleNamespace(ask=partial(self.ask, nodes, watcher))

    def call_off(self, study, nodes):
        self.called_off.append((study, sorted(nodes)))
        return sorted(self.offline.intersection(nodes))

    def ask(self, nodes, watcher, tasks):
        self.tasks += tasks
        while not self.go.is_set() and self.held_study in (None, tasks[0].study.settings.name):
            watcher.report(tasks[0].domain, Progress(activity="training", done=1, total=4))
            if self.stopped.wait(0.02):
                raise LinkLost
            if watcher.is_unwanted():
                raise Cancelled
        return [self._perform(nodes, watcher, task) for task in tasks]

    def _perform(self, nodes, watcher, task):
        from wardround_client.work.worker import Worker

        site = task.domain.site
        if site in self.offline or site not in nodes:
            return Failure(code="site_offline")
        worker = Worker(self.site_states / site, lambda study, name: self.folders.get((study, site, name)))
        if site in self.policies:
            set_noise_key(self.site_states / site, site.encode().ljust(32))
        return worker.perform(task, partial(watcher.report, task.domain), self.policies.get(site, TRUSTING))


class Running(TestClient):
    """Calls as the admin, unless `token` says otherwise."""

    def __init__(self, service):
        self.service = service
        self.link = getattr(service, "link", None)
        super().__init__(create_app(service), headers=bearer(read_line(service.state.admin_token_file)))

    def ok(self, method, path, body=None, token=None, **options):
        response = self.request(method, path, json=body, headers=token and bearer(token), **options)
        assert response.is_success, response.text
        return response.json()

    def token(self, role, **more):
        return self.ok("POST", "/v1/tokens", {"name": role, "role": role, **more})["token"]

    def enrolment(self, site, **more):
        invitation = Invitation.from_text(self.ok("POST", "/v1/invitations", {"site": site, **more})["invitation"])
        return {
            "secret": invitation.secret,
            "public_key_pem": NodeKey().public_pem,
            "versions": Versions().model_dump(),
        }

    def enrol(self, site):
        return self.ok("POST", "/v1/sites", self.enrolment(site))["token"]

    def offer(self, site, token, folder, study="colours"):
        from wardround_client.dataset.domain import open_domain

        found = self.ok("GET", f"/v1/studies/{study}", token=token)
        state = StudyState(**{field: found[field] for field in StudyState.model_fields})
        domain = open_domain(folder, state.settings, state.labels, self.link.site_states / site / "cache")
        self.link.folders[study, site, "main"] = folder
        offer = domain.offer("main").model_dump(mode="json")
        return self.ok("PUT", f"/v1/studies/{study}/domains/main", offer, token)

    def start_round(self, *domains, study="colours"):
        return self.ok("POST", f"/v1/studies/{study}/rounds", {"domains": domains})["number"]

    def round_when(self, number, condition, study="colours"):
        def reached():
            round_ = self.ok("GET", f"/v1/studies/{study}/rounds/{number}")
            assert condition(round_) or not round_["ended_at"], round_
            return condition(round_) and round_

        return wait_for(reached, f"round {number}")

    def ended(self, number, study="colours"):
        return self.round_when(number, lambda round_: round_["ended_at"], study)

    def held(self, *domains):
        """Starts a round, and returns its number once the sites are being asked."""
        self.link.go.clear()
        number = self.start_round(*domains)
        self.round_when(number, lambda round_: any(item["total"] for item in round_["progress"]))
        return number

    def published(self):
        return self.ok("GET", STUDY)["published_version"]

    def predict(self, path):
        return self.post(f"{STUDY}/predictions", files={"file": (path.name, path.read_bytes())})

    def withdraw(self, site):
        return self.ok("POST", f"{STUDY}/withdrawals", {"site": site})["round"]

    def states(self):
        return {domain["id"]: domain["state"] for domain in self.ok("GET", f"{STUDY}/domains")}

    def version(self, number):
        return self.ok("GET", f"{STUDY}/models/{number}")

    def kept(self):
        """The versions that are not purged, once they are all that the study's folder holds."""
        listed = self.ok("GET", f"{STUDY}/models")
        numbers, models = [each["version"] for each in listed if "purged_at" not in each], self.service.state.models
        wait_for(lambda: {path.name for path in models.glob("*/*")} == set(map(str, numbers)), f"just {numbers}")
        return numbers

    def audited(self, action):
        return [entry for entry in self.ok("GET", "/v1/audit?limit=1000") if entry["action"] == action]


@contextmanager
def coordinator(root, link):
    root.mkdir(exist_ok=True)
    ensure_certificate(StateFolder(root), [])
    service = Coordinator(StateFolder(root, database_url(root)), link, "https://localhost:8443")
    with service.running(), Running(service) as client:
        yield client


def every_row(client):
    with client.service.database.reading() as session:
        return repr([tuple(row) for table in Row.metadata.sorted_tables for row in session.execute(table.select())])


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def problem(response, status):
    """Checks the form that every failure has, and returns its body."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert body["status"] == status and body["code"] and body["cause"] and body["remedy"]
    return body


def study_settings(backbone, **more):
    recipe = {"epochs": 1, "max_rank": 4}
    settings = {"name": "colours", "kind": "image", "size_px": 32, "backbone": str(backbone), "recipe": recipe}
    return settings | {"labels": ["red", "green"]} | more


def serve_command(root, *options):
    return [sys.executable, "-m", "wardround_cli", "serve", "--state", str(root), *map(str, options)]


@contextmanager
def served(root, *options):
    """The real command, with a real SuperLink. Its output goes to `root` + ".log"."""
    state, log = StateFolder(root), root.with_suffix(".log")
    state.local_url_file.unlink(missing_ok=True)
    with log.open("w") as output:
        command, environment = serve_command(root, "--port", 0, *options), os.environ | database_environment(root)
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        wait_for(lambda: state.local_url_file.exists() or process.poll() is not None, "the service")
        assert process.poll() is None, log.read_text()
        context = ssl.create_default_context(cafile=state.ca_file)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        headers = bearer(read_line(state.admin_token_file))
        with httpx.Client(
            base_url=read_line(state.local_url_file), verify=context, headers=headers, timeout=120, trust_env=False
        ) as client:
            wait_for(lambda: client.get("/readyz").is_success, "readiness")
            yield process, client
    finally:
        process.terminate()
        process.wait()
