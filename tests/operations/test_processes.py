"""Real `wardround serve` processes on one state folder, and a site that reaches only the one that does not lead."""

import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import trustme

from tests.end_to_end.commands import Background, wardround
from tests.flower.fleet import eventually, unguarded
from tests.operations.databases import database_environment
from tests.server.harness import STUDY, bearer, study_settings, write_domain, write_picture
from wardround.processes import free_port
from wardround.protocol.enrolment import Invitation
from wardround.protocol.replies import Progress
from wardround_client import coordinator
from wardround_client.dataset.domain import open_domain
from wardround_client.flower.client_app import client_app
from wardround_client.flower.node import Node
from wardround_client.state import SiteState
from wardround_client.work.jobs import Jobs
from wardround_client.work.worker import Worker


class Hub:
    """The public address is the second process's, and has the operator's certificate."""

    def __init__(self, folder):
        self.folder, self.authority, self.port, self.processes = folder, trustme.CA(), free_port(), []
        self.authority.cert_pem.write_to_path(folder / "root.pem")
        self.renew()

    def renew(self):
        issued = self.authority.issue_cert("localhost")
        issued.private_key_and_cert_chain_pem.write_to_path(self.folder / "own.pem")
        return ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())

    def serve(self, name, port, *options):
        root, log = self.folder / name, self.folder / f"serve-{len(self.processes)}.log"
        arguments = "serve", "--state", root, "--port", port, *options
        self.processes.append(process := Background(log, *arguments, env=database_environment(root)))
        process.wait_for("Serving at")
        trust, admin = ssl.create_default_context(cafile=root / "ca.pem"), (root / "admin.token").read_text().strip()
        url = f"https://127.0.0.1:{port}"
        return process, httpx.Client(base_url=url, verify=trust, headers=bearer(admin), timeout=120, trust_env=False)

    def until(self, condition):
        try:
            return eventually(condition)
        except AssertionError:
            pytest.fail("\n".join(process.output for process in self.processes))

    def shown(self):
        return ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("localhost", self.port)))


class Hospital:
    """It stays in its first task until `may_work` is set."""

    def __init__(self, folder, api):
        self.state, self.may_work, self.tasks = SiteState(folder / "site"), threading.Event(), []
        invitation = api.post("/v1/invitations", json={"site": "north"}).json()["invitation"]
        token = coordinator.join(self.state, Invitation.from_text(invitation)).token
        study, data = coordinator.fetch_study(self.state, "colours"), write_domain(folder / "data", ["red", "green"], 1)
        offer = open_domain(data, study.settings, study.labels, self.state.root / "cache").offer("main")
        api.put(f"{STUDY}/domains/main", json=offer.model_dump(mode="json"), headers=bearer(token)).raise_for_status()
        self.worker = Worker(self.state.root, lambda *_: data)
        self.node = Node(self.state, client_app(Jobs(self.perform, wait_s=1), unguarded), unguarded)

    def perform(self, task, on_progress):
        self.tasks.append(task.request.step)
        while not self.may_work.wait(0.1):
            on_progress(Progress(activity="training", done=1, total=2))
        return self.worker.perform(task, on_progress)


def is_online(api):
    return [site["online"] for site in api.get("/v1/sites").json()] == [True]


def predict(api, picture):
    return api.post(f"{STUDY}/predictions", files={"file": picture.read_bytes()}).raise_for_status().json()


@pytest.fixture(scope="module")
def story(tmp_path_factory, tiny_backbone):
    """The first process is killed in the middle of a round."""
    hub, hospital = Hub(folder := tmp_path_factory.mktemp("processes")), None
    options = "--public-url", f"https://localhost:{hub.port}", "--tls-cert", folder / "own.pem"
    options += "--tls-ca", folder / "root.pem"
    try:
        first, _ = hub.serve("state", free_port(), *options)
        second, api = hub.serve("state", hub.port)
        api.post("/v1/studies", json=study_settings(tiny_backbone)).raise_for_status()
        (hospital := Hospital(folder, api)).node.start()
        hub.until(lambda: is_online(api))
        api.post(f"{STUDY}/rounds", json={"domains": ["north/main"]}).raise_for_status()
        hub.until(lambda: api.get(f"{STUDY}/rounds/1").json()["progress"] and hospital.tasks)
        before = [first.output, second.output]
        first.end(signal.SIGKILL)
        hub.until(lambda: (found := api.get(f"{STUDY}/rounds/1").json())["attempts"] == 2 and found["progress"])
        tasks_by_then = list(hospital.tasks)
        hospital.may_work.set()
        hub.until(lambda: api.get(f"{STUDY}/rounds/1").json()["ended_at"])
        picture = write_picture(folder / "red.png", "red", seed=9)
        yield SimpleNamespace(**locals())
    finally:
        if hospital:
            hospital.node.stop()
        for process in hub.processes:
            process.end()


def test_the_second_process_takes_over_and_the_sites_work_goes_on(story):
    assert ["This process runs the rounds" in output for output in story.before] == [True, False]
    assert story.api.get(f"{STUDY}/rounds/1").json()["state"] == "succeeded"
    assert len(story.tasks_by_then) == 1
    assert (story.folder / "state" / "local.url").read_text().strip() == f"https://127.0.0.1:{story.hub.port}"


def test_sixteen_clients_share_a_token(story):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: predict(story.api, story.picture), range(64)))
    assert {(answer["label"], answer["model_version"]) for answer in answers} == {("red", 1)}


def test_a_renewed_certificate_is_shown_without_a_restart(story):
    renewed = story.hub.renew()
    story.hub.until(lambda: story.hub.shown() == renewed)
    assert coordinator.fetch_study(story.hospital.state, "colours").labels


def test_a_backup_restored_elsewhere_predicts_alike_and_its_site_reconnects(story):
    folder, expected = story.folder, predict(story.api, story.picture)
    wardround("backup", folder / "backup.zip", "--state", folder / "state", env=database_environment(folder / "state"))
    story.second.end()
    wardround("restore", folder / "backup.zip", "--state", folder / "new", env=database_environment(folder / "new"))
    _, api = story.hub.serve("new", story.hub.port)
    assert predict(api, story.picture) == expected
    story.hub.until(lambda: is_online(api))
    assert coordinator.fetch_study(story.hospital.state, "colours").labels
