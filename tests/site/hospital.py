"""A site's real commands, state folder and guard, in this process. Its coordinator only keeps what it is sent."""

import contextlib
import io
import json
import ssl
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import time
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from tests.dataset.folders import NAMES, STUDY, Site
from wardround.protocol.domains import DomainRef
from wardround.protocol.enrolment import Invitation
from wardround.protocol.labels import Label
from wardround.protocol.replies import Comparison, Factors, Projection, Scores, Summary
from wardround.protocol.tasks import (
    Adapter,
    Classifier,
    Compare,
    Familiar,
    Project,
    Prototypes,
    Score,
    StudyState,
    Summarise,
    Task,
    TrainAdapter,
)
from wardround.protocol.versions import Versions
from wardround.protocol.views import StudyView
from wardround_cli.main import main
from wardround_client.consent.guard import Guard
from wardround_client.state import SiteState

FEATURES = 4
NAME = "coordinator.invalid"
NO_REGIONS = Familiar(centres=np.zeros((0, 0)), radii=np.zeros(0))


def study_state(names=NAMES, backbone_sha256="0" * 64, **settings):
    labels = [Label(id=index, name=name) for index, name in enumerate(names)]
    return StudyState(settings=STUDY.model_copy(update=settings), labels=labels, backbone_sha256=backbone_sha256)


def summarise(number=0):
    return Summarise(weights=Adapter(a=np.full(1, number), b=np.zeros(1)))


def real_summarise(number=0.0):
    """For the tiny backbone."""
    random = np.random.default_rng(0)
    a, b = random.normal(size=(4, 2, 1, 32)), number * random.normal(size=(4, 4, 32, 1))
    return Summarise(weights=Adapter(a=a, b=b))


def project(width, number=0, features=FEATURES):
    basis = np.random.default_rng(number).normal(size=(width, features))
    return Project(basis=basis.astype(np.float32), centre=np.zeros(features, np.float32))


def classifier(number=0):
    prototypes = Prototypes(**dict.fromkeys(Prototypes.model_fields, np.full(1, number)))
    return Classifier(adapter="0" * 64, prototypes=prototypes)


def score(number=0):
    return Score(classifier=classifier(number), familiar=NO_REGIONS)


def compare(number=0):
    return Compare(previous=classifier(), classifier=classifier(number))


def train():
    return TrainAdapter(classifier=classifier())


def summary(**changes):
    counts, means = np.array([10, 10]), np.ones((2, FEATURES), np.float32)
    fields = {"patients": counts, "cases": counts, "means": means, "deviations": np.ones(2), "axes": means[:0]}
    return Summary(**({"policy": "standard", "within": 1, **fields} | changes))


def scripted(task, on_progress, policy):
    means = np.ones((2, FEATURES))
    return {
        "summarise": summary(),
        "project": Projection(basis=means, means=means, deviations=np.ones(2), scatter=means, scatter_patients=1),
        "compare": Comparison(patients=20, better=0, worse=0, taken_for_new=0),
        "train": Factors(mask=means, u_columns=means, v_rows=means),
        "score": Scores(answers=np.eye(2, 3), patients=2),
    }[task.request.step]


def serving_context(authority, *names, **dates):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*names, **dates).configure_cert(context)
    return context


class Coordinator(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.authority = trustme.CA()
        self.tls = serving_context(self.authority, "127.0.0.1", NAME)
        self.studies = {"spots": study_state()}
        self.published = self.backbone = None
        self.received, self.on_request = [], lambda: None
        self.versions, self.clock_error_s, self.status = Versions(), 0, 200
        self.url = f"https://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def handle_error(self, request, address):
        """Clients hang up on certificates that they do not trust."""

    def stop(self):
        self.shutdown()
        self.server_close()

    def invitation(self, **fields):
        fields = {"url": self.url, "ca_pem": self.authority.cert_pem.bytes().decode(), "secret": "once"} | fields
        return Invitation(site="north", **fields).to_text()

    def answer(self, method, path):
        if path == "/healthz":
            return 200, {"versions": self.versions.model_dump()}
        if self.status != 200:
            return self.status, {"code": "refused", "cause": "It is refused.", "remedy": "Ask why."}
        if method == "GET":
            return self._get(path)
        if method == "POST":
            return 200, {"site": "north", "token": "token"}
        name = path.split("/")[-1]
        if method == "DELETE":
            return 200, {"domains": [f"north/{name}"], "round": None, "note": "A round removes it."}
        domain = {"name": name, "id": f"north/{name}", "site": "north", "state": "offered"}
        return 200, domain | {"offered_at": "2026-01-01T00:00:00Z", "withdrawn_at": None}

    def _get(self, path):
        """`published` is the folder of version 1, and `backbone` that of every study's backbone."""
        name = path.split("/")[-1]
        if name == "backbone":
            return 200, [file.name for file in self.backbone.iterdir()]
        if "/backbone/" in path:
            return 200, (self.backbone / name).read_bytes()
        if "/models/1/files/" in path:
            return 200, (self.published / name).read_bytes()
        if name not in self.studies:
            return 403, {}
        return 200, StudyView.of(self.studies[name], 1 if self.published else None).model_dump(mode="json")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.command != "GET":
            self.server.received.append((self.command, self.path, body))
            self.server.on_request()
        status, answer = self.server.answer(self.command, self.path)
        self.send_response_only(status)
        self.send_header("Date", formatdate(time() + self.server.clock_error_s, usegmt=True))
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Terminal(io.StringIO):
    def isatty(self):
        return True


class Hospital:
    def __init__(self, root, coordinator):
        root.mkdir(exist_ok=True)
        self.data, self.coordinator = Site(root).fill(), coordinator
        self.state, self.work, self.worked = SiteState(self.data.state), scripted, []

    def run(self, *arguments, status=0, typed=None):
        """`wardround site ...`. `text` is all that it printed, on one line."""
        out, err = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            patch.setattr("sys.argv", ["wardround", "site", *map(str, arguments), "--state", str(self.state.root)])
            patch.setattr("sys.stdin", io.StringIO() if typed is None else _Terminal(typed))
            with pytest.raises(SystemExit) as ended:
                main()
        text = " ".join((out.getvalue() + err.getvalue()).split())
        assert ended.value.code == status, text
        return SimpleNamespace(text=text, stdout=out.getvalue())

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)

    def add(self, name="site", study="spots"):
        return self.run("add", self.data.save().folder, "--study", study, "--name", name)

    def change_patients(self, kept, new):
        """Keeps the first few training patients, and adds others."""
        self.data.rows = self.data.rows[:kept]
        for index in range(new):
            self.data.add(NAMES[index % 2], f"new-{index}", "train", 1000 + index)

    def approve(self, *options, status=0):
        return self.run("approve", "--yes", *options, status=status)

    def last_offer(self):
        return json.loads(self.coordinator.received[-1][2])

    def task(self, request, name="site", study=None, round=1):
        study = study or self.coordinator.studies["spots"]
        offered = self.state.offered(study.settings.name, name)
        digest = offered.terms.digest if offered and offered.terms else "0" * 64
        return Task(study=study, round=round, domain=DomainRef(site="north", name=name, digest=digest), request=request)

    def restart(self):
        """With a real worker that has nothing in its memory."""
        from wardround_client.work.worker import Worker

        self.work = Worker(self.state.root, self.state.find_folder).perform

    def guard(self):
        """A new one each time, as after a restart."""
        return Guard(self.state, lambda task, *rest: self.worked.append(task) or self.work(task, *rest))

    def answer(self, request, **address):
        task = self.task(request, **address)
        return self.guard().release(task, self.guard().perform(task, lambda progress: None))

    def ask(self, request, **address):
        """The step or the failure's code that would reach the coordinator."""
        answer = self.answer(request, **address)
        return getattr(answer, "code", answer.step)

    def spent(self, name="site"):
        return next(each["answers_given"] for each in self.json("status")["domains"] if each["domain"] == name)
