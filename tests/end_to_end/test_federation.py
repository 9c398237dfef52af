"""One study from the first invitation to a prediction, with real processes, and all that the sites sent."""

import hashlib
import json
import re
import shutil
import signal
import stat

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto import message_pb2
from flwr.supercore.inflatable.inflatable_object import get_object_body, get_object_head_values_from_object_content
from sqlalchemy import MetaData, NullPool, create_engine

from tests.drdn.tiny import TINY
from tests.end_to_end.commands import wardround
from tests.end_to_end.conftest import COLOURS, write_site
from tests.end_to_end.relay import Relay
from tests.flower.fleet import PATIENCE_S, eventually, is_gone
from tests.operations.databases import database_environment, database_url
from tests.site.hospital import NAME
from tests.site.proxy import Proxy
from wardround import connect
from wardround.errors import WardroundError
from wardround.imaging.upload import Upload
from wardround.model.predictor import Predictor
from wardround.processes import free_port
from wardround.protocol import exchange, wire
from wardround.protocol.domains import DomainOffer
from wardround.protocol.enrolment import Invitation
from wardround.protocol.study import Study, read_study
from wardround_cli.simulation.data_folder import noise_key_of
from wardround_client.consent.account import set_noise_key
from wardround_server.flower.superlink import FLEET_CALLS, write_loopback_certificate

MARKER = re.compile(rb"secret-(folder|file-|patient|name|hospital|upload)", re.IGNORECASE)

# Spelled out, so that a new field in a reply has to be added here on purpose.
MAY_LEAVE_A_SITE = {
    "accepted": set(),
    "unknown": set(),
    "progress": {"activity", "done", "total"},
    "failure": {"code"},
    "summary": {"policy", "epsilon", "patients", "cases", "means", "deviations", "axes", "axes_deviation"}
    | {"within", "between", "reach", "measurements", "measured_within", "part_spreads"}
    | {"held_out", "left_out", "appearance"},
    "projection": {"basis", "means", "deviations", "scatter", "scatter_patients"},
    "curve": {"patients", "sums", "deviation"},
    "factors": {"mask", "u_columns", "v_rows"},
    "comparison": {"patients", "better", "worse", "taken_for_new", "harmed", "gain", "squared_gain"},
    "scores": {"answers", "blurred", "deviation", "patients", "answers_left"},
}


class Consortium:
    """South has a container's way of joining, and sits behind a proxy that inspects TLS."""

    def __init__(self, folder, background):
        self.folder, self.background = folder, background
        self.state, self.port, self.relay = folder / "coordinator", free_port(), Relay()
        self.sites, self.proxy = {}, Proxy(folder, secure=True, inspects=True)
        behind = {
            "https_proxy": self.proxy.url,
            "no_proxy": "127.0.0.1",
            "WARDROUND_PROXY_CA_FILE": str(self.proxy.ca_file),
        }
        self.environments = {"south": behind}
        self.start_coordinator()
        self.relay.start(self.state, self.port)

    def start_coordinator(self):
        address = ["--host", "127.0.0.1", "--port", self.port, "--public-url", self.relay.url]
        self.coordinator = self.background(
            "serve", "--state", self.state, *address, env=database_environment(self.state)
        )
        self.coordinator.wait_for("Serving at")
        self.api = self.client((self.state / "admin.token").read_text())

    def client(self, token):
        return connect(f"https://127.0.0.1:{self.port}", token, self.state / "ca.pem")

    def site(self, name, *arguments, status=0):
        return wardround(
            "site", *arguments, "--state", self.folder / name, status=status, env=self.environments.get(name)
        )

    def invite(self, name):
        return self.api.invite(name).invitation

    def start_site(self, name):
        env = self.environments.get(name)
        self.sites[name] = self.background("site", "run", "--state", self.folder / name, env=env)

    def contribute(self, name, folder, domain, *options, study="colours"):
        self.site(name, "add", folder, "--study", study, "--name", domain)
        self.site(name, "approve", "--study", study, "--name", domain, "--yes", *options)

    def token(self, name):
        return json.loads((self.folder / name / "site.json").read_text())["token"]

    def all_it_keeps(self):
        """Each file and log of the coordinator, and each table of its database."""
        logs = self.coordinator.log.parent.glob("*-serve.log")
        kept = {str(path): path.read_bytes() for path in (*self.state.rglob("*"), *logs) if path.is_file()}
        with create_engine(database_url(self.state), poolclass=NullPool).connect() as database:
            (schema := MetaData()).reflect(database)
            for name, table in schema.tables.items():
                kept[name] = repr([tuple(row) for row in database.execute(table.select())]).encode()
        return kept

    def wait_for_sites(self):
        eventually(lambda: {site.name for site in self.api.sites() if site.online} == set(self.sites))

    def start_round(self, domain, study="colours"):
        return self.api.start_round(study, [domain]).number

    def ended(self, number, study="colours"):
        eventually(lambda: self.api.round(study, number).ended_at, 5 * PATIENCE_S)
        return self.api.round(study, number)

    def run_round(self, domain, study):
        return self.ended(self.start_round(domain, study), study)

    def create_like(self, data, name):
        settings = read_study(data / "study.toml").model_dump() | {"name": name, "labels": list(COLOURS)}
        self.api.create_study(Study(**settings))


@pytest.fixture(scope="module")
def consortium(data, background, tmp_path_factory):
    """After two rounds. The coordinator is killed in the second, which brings a new class."""
    it = Consortium(tmp_path_factory.mktemp("consortium"), background)
    it.site("north", "join", it.invite("north"))
    it.start_site("north")
    by_name = {"url": it.relay.url.replace("127.0.0.1", NAME)}
    invitation = Invitation.from_text(it.invite("south")).model_copy(update=by_name)
    it.environments["south"]["WARDROUND_INVITATION"] = invitation.to_text()
    it.start_site("south")
    study = read_study(data / "study.toml")
    it.api.create_study(study)
    it.api.add_labels("colours", ["green", "red"])
    it.contribute("north", data / "north", "north")
    it.wait_for_sites()
    for name in it.sites:
        set_noise_key(it.folder / name, noise_key_of(study))
    it.first = it.ended(it.start_round("north/north"))

    it.too_early = it.site("south", "add", data / "south", "--study", "colours", status=2)
    it.api.add_labels("colours", ["blue"])
    it.contribute("south", data / "south", "south")
    number = it.start_round("south/south")
    it.sites["south"].wait_for("round 2")
    orphans = it.coordinator.end(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, orphans)))
    it.start_coordinator()
    it.second = it.ended(number)
    with it.proxy:
        yield it
    it.relay.stop()


@pytest.fixture(scope="module")
def failed_round(consortium, data, tmp_path_factory):
    """A folder vanishes after it was offered, so the site's error names a path."""
    folder = shutil.copytree(data / "south", tmp_path_factory.mktemp("moved") / "SECRET-FOLDER")
    consortium.contribute("north", folder, "scanner-2")
    shutil.rmtree(folder)
    return consortium.ended(consortium.start_round("north/scanner-2"))


@pytest.fixture(scope="module")
def other_policies(consortium, data, tmp_path_factory):
    """The last version of a study in which north is trusting, and south then arrives under differential privacy."""
    folder, rng = tmp_path_factory.mktemp("policies"), np.random.default_rng(1)
    write_site(folder / "open", ["green", "red"], rng, training=12)
    write_site(folder / "private", ["blue", "red"], rng, training=40)
    consortium.create_like(data, "policies")
    consortium.contribute("north", folder / "open", "open", "--policy", "trusting", "--budget", 30, study="policies")
    consortium.contribute("south", folder / "private", "private", "--epsilon", 8, study="policies")
    assert [each.answers_left for each in consortium.api.domains("policies")] == [30, 1000]
    for domain in "north/open", "south/private":
        assert consortium.run_round(domain, "policies").error is None
    return consortium.api.version("policies")


def test_a_private_domain_teaches_a_class_and_reports_nothing_else(consortium, other_policies, data):
    trusting, private = other_policies.domains
    assert (trusting.policy, trusting.mean_rank > 0, trusting.blurred) == ("trusting", True, False)
    assert (private.epsilon, private.confusion, private.mean_rank, private.absent) == (8, None, None, None)
    case = {view: next(data.glob(f"south/SECRET-FILE-blue-15-{view}.*")) for view in ("front", "side")}
    assert consortium.api.predict("policies", case).classes[0].label == "blue"
    log = json.loads(consortium.site("south", "log", "--json").stdout)
    steps = {each["step"] for each in log if each["study"] == "policies"}
    assert steps - {"offer", "progress", "accepted"} == {"summary", "projection"}


def test_the_coordinator_learns_what_rounds_have_left_of_a_budget(consortium, other_policies):
    left = consortium.api.domains("policies")[0].answers_left
    assert 30 - 2 * 8 <= left == other_policies.domains[0].answers_left < 30
    consortium.site("north", "approve", "--study", "policies", "--yes", "--budget", 130)
    assert consortium.api.domains("policies")[0].answers_left == left + 100


def test_the_second_round_adds_a_class_and_outlives_its_coordinator(consortium):
    rounds = consortium.first, consortium.second
    assert [(each.state, each.attempts) for each in rounds] == [("succeeded", 1), ("succeeded", 2)]
    versions = [consortium.api.version("colours", each.version) for each in rounds]
    labels = [[label.name for label in version.study.labels] for version in versions]
    assert labels == [["green", "red"], ["green", "red", "blue"]]
    assert [(result.policy, result.absent) for result in versions[1].domains] == [("standard", None)] * 2
    assert all(result.answers_left for result in versions[1].domains), "both were asked for their scores"


def test_the_api_predicts_what_the_simulation_predicts(consortium, data, simulated_model):
    token = consortium.api.create_token("ward", "clinician").token
    case = {view: next(data.glob(f"south/SECRET-FILE-blue-15-{view}.*")) for view in ("front", "side")}
    files = {view: (path.name, path.read_bytes()) for view, path in case.items()}
    served = consortium.client(token).predict_upload("colours", Upload(files, ()))
    predictor = Predictor(simulated_model)
    simulated = predictor.predict(case)
    assert consortium.api.version("colours", 2).weights_sha256 == predictor.manifest.weights_sha256
    assert (served.label, served.model_version) == (simulated.label, 2) == ("blue", 2)
    for score, expected in zip(served.classes, simulated.classes, strict=True):
        assert score.model_dump() == pytest.approx(expected.model_dump(), abs=1e-4)


def test_a_sites_error_reaches_the_coordinator_as_a_code(consortium, failed_round):
    error = failed_round.error
    assert (failed_round.state, error.code) == ("failed", "data_unusable")
    assert "north" in error.cause
    assert "SECRET-FOLDER" in consortium.sites["north"].output


def test_sites_send_only_the_fields_of_a_contribution(consortium, failed_round, other_policies):
    steps = set()
    for method, path, body in consortium.relay.requests():
        if path.startswith("/v1/fleet/"):
            steps |= {checked_step(answer) for answer in answers_in(path.removeprefix("/v1/fleet/"), body)}
        elif (method, path) == ("POST", "/v1/sites"):
            assert set(json.loads(body)) == {"secret", "public_key_pem", "versions"}
        elif path.endswith("/confirm"):
            assert json.loads(body) == {"withdrawals": []}
        elif method == "PUT":
            offer = {"name", "approved", "refreshes", "digest", "classes", "left_out", "answers_left", "max_labels"}
            assert set(json.loads(body)) <= offer
        else:
            assert (method, path.rpartition("/")[0], body) == ("GET", "/v1/studies", b"")
    assert steps >= {"summary", "projection", "curve", "comparison", "factors", "scores", "failure"}
    for stream in consortium.relay.streams:
        assert b"secret-" not in stream.lower()
        assert b"PRIVATE KEY" not in stream


def test_the_sites_logs_hold_all_that_crossed_the_wire(consortium, failed_round):
    crossed = set()
    for method, path, body in consortium.relay.requests():
        if path.startswith("/v1/fleet/"):
            answers = answers_in(path.removeprefix("/v1/fleet/"), body)
            crossed |= {wire.encode(each) for each in answers if each.step != "progress"}
        elif method != "GET":
            crossed.add(body)
    logged = [each for name in ("north", "south") for each in json.loads(consortium.site(name, "log", "--json").stdout)]
    hashes = {each["sha256"] for each in logged if each["step"] != "progress"}
    sent = {hashlib.sha256(content).hexdigest() for content in crossed}
    # A reply that was logged as the coordinator was killed may never have been sent.
    assert sent <= hashes
    assert len(hashes - sent) <= len(consortium.sites)
    assert b"POST /v1/fleet/push-object" in consortium.proxy.seen


def answers_in(call, body):
    request = FLEET_CALLS[call].FromString(body)
    request.DiscardUnknownFields()
    assert request.SerializeToString(deterministic=True) == body
    if call == "push-messages":
        assert not any(each.HasField("error") or each.content.items for each in request.messages_list)
    if call != "push-object":
        return
    kind, _, _ = get_object_head_values_from_object_content(content := request.object_content)
    if kind == "Message":
        assert [
            field.name for field, _ in message_pb2.Message.FromString(get_object_body(content, Message)).ListFields()
        ] == ["metadata"]
    elif kind == "RecordDict":
        assert list(json.loads(get_object_body(content, RecordDict))) == ["0"]
    else:
        part = ConfigRecord.inflate(content)
        assert set(part) == {"protocol", "bytes"}
        yield wire.decode(part["bytes"], exchange.ANSWER)


def checked_step(answer):
    fields = dict(answer)
    step = fields.pop("step")
    assert set(fields) == MAY_LEAVE_A_SITE[step]
    by_class = {"patients", "cases", "means", "deviations", "answers"}
    arrays = [value for name, value in fields.items() if name in by_class and hasattr(value, "shape")]
    assert all(len(array) <= 3 for array in arrays), "one row per class"
    if step == "summary":
        assert answer.appearance is None, "only a DRDN study sends one"
        assert len(answer.axes) <= answer.patients.sum() // 2
    return step


def test_an_unknown_label_and_a_missing_folder_are_explained(consortium, tmp_path):
    assert "blue" in consortium.too_early.stderr
    missing = consortium.site("north", "add", tmp_path / "absent", "--study", "colours", status=2)
    assert str(tmp_path / "absent") in missing.stderr
    assert len(missing.stderr.split("Error:")[1].splitlines()) == 2, "a cause and a remedy"


def test_an_unreadable_image_is_named_at_the_site_and_left_out(consortium, data, tmp_path):
    folder = shutil.copytree(data / "north", tmp_path / "north")
    (folder / "SECRET-FILE-red-0-front.png").write_bytes(b"\x89PNG\r\n\x1a\n and no more")
    assert "--name" in consortium.site("north", "add", folder, "--study", "colours", status=2).stderr
    added = consortium.site("north", "add", folder, "--study", "colours", "--name", "damaged")
    assert "31 cases are used, and 1 left out" in added.stdout
    assert "SECRET-FILE-red-0-front.png" in added.stderr


def test_an_unapproved_domain_gives_nothing_whatever_the_coordinator_believes(consortium):
    [view] = [each for each in consortium.api.domains("colours") if each.name == "damaged"]
    assert (view.approved, view.digest, view.classes, view.left_out) == (False, None, {}, 0)
    with pytest.raises(WardroundError, match="wardround site approve"):
        consortium.start_round("north/damaged")
    untrue = DomainOffer(name="damaged", approved=True, digest="0" * 64)
    consortium.client(consortium.token("north")).offer_domain("colours", untrue)
    assert consortium.ended(consortium.start_round("north/damaged")).error.code == "not_approved"
    assert not (consortium.folder / "north" / "embeddings" / "colours" / "damaged").exists()


def test_a_round_for_an_offline_site_says_what_to_do(consortium, data):
    consortium.site("west", "join", consortium.invite("west"))
    consortium.contribute("west", data / "north", "north")
    error = consortium.ended(consortium.start_round("west/north")).error
    assert (error.code, "west" in error.cause) == ("site_offline", True)
    assert "wardround site run" in error.remedy


@pytest.mark.parametrize("path", ["/v1/control/list-nodes", "/v1/control/start-run", "/v1/fleet/register-node"])
def test_flowers_control_api_is_out_of_reach_even_for_the_admin(consortium, path):
    with pytest.raises(WardroundError) as refusal:
        consortium.api._connection.request("POST", path, headers={"content-type": "application/protobuf"})
    assert "not_found" in refusal.value.code


def test_a_site_trusts_only_its_invitations_authority_and_keeps_its_key_private(consortium, tmp_path):
    write_loopback_certificate(tmp_path / "other.pem", tmp_path / "other.key")
    genuine = Invitation.from_text(consortium.invite("east"))
    other = genuine.model_copy(update={"ca_pem": (tmp_path / "other.pem").read_text()})
    assert "not trusted" in consortium.site("east", "join", other.to_text(), status=1).stderr
    assert "another site" in consortium.site("north", "join", genuine.to_text(), status=2).stderr
    assert "-" not in genuine.to_text()
    consortium.site("east", "join", genuine.to_text()[:100], genuine.to_text()[100:])
    for file in ("node.key", "site.json"):
        assert stat.S_IMODE((consortium.folder / "east" / file).stat().st_mode) == 0o600


def test_the_same_sites_teach_a_drdn_study_and_the_api_predicts_with_it(consortium, data):
    settings = {"name": "scratch", "kind": "image", "inputs": ["front", "side"], "size_px": 32, "method": "drdn"}
    api = consortium.api
    api.create_study(Study(**settings, drdn=TINY, labels=["green", "red", "blue"]))
    for name in ("north", "south"):
        consortium.site(name, "add", data / name, "--study", "scratch")
        consortium.site(name, "approve", "--study", "scratch", "--yes", "--accept-whole-network", "--epsilon", "off")
        api.start_round("scratch", [f"{name}/{name}"])
    eventually(lambda: api.round("scratch", 2).ended_at, 10 * PATIENCE_S)
    assert [each.state for each in api.rounds("scratch")] == ["succeeded", "succeeded"]
    assert [each.absent for each in api.version("scratch", 2).domains] == [None, None]
    for label in ("red", "blue"):
        case = {view: next(data.glob(f"south/SECRET-FILE-{label}-15-{view}.*")) for view in ("front", "side")}
        served = api.predict("scratch", case)
        assert (served.classes[0].label, served.model_version) == (label, 2)
    assert not any(b"secret-" in stream.lower() for stream in consortium.relay.streams)


def test_rotated_labels_stay_out_without_a_judge_and_honest_ones_get_in(consortium, data, tmp_path):
    rng = np.random.default_rng(2)
    rotation = {"red": "green", "green": "blue", "blue": "red"}
    consortium.create_like(data, "gate")
    for site, name, named in ("north", "first", None), ("south", "rotated", rotation), ("south", "honest", None):
        write_site(tmp_path / name, list(COLOURS), rng, training=20, named=named)
        consortium.contribute(site, tmp_path / name, name, "--epsilon", "off", study="gate")
    assert consortium.run_round("north/first", "gate").version == 1
    assert consortium.run_round("south/rotated", "gate").state == "rejected"

    sheet = tmp_path / "first" / "labels.csv"
    sheet.write_text(sheet.read_text().rpartition("\n")[0])
    again = consortium.run_round("south/rotated", "gate")
    assert (again.state, consortium.api.study("gate").published_version) == ("rejected", 1)
    assert consortium.api.version("gate", again.version).domains[0].absent == "domain_changed"

    consortium.sites["north"].end()
    try:
        assert consortium.run_round("south/honest", "gate").error is None
        assert [each.absent for each in consortium.api.version("gate").domains] == ["site_offline", None]
    finally:
        consortium.start_site("north")
        consortium.sites["north"].wait_for("Connected")


def test_one_site_runs_per_state_folder_and_a_killed_one_leaves_nothing(consortium):
    second = consortium.site("south", "run", status=1).stderr
    assert ("Another" in second, "invitation" in second) == (True, False), "the spent invitation is passed over"
    status = json.loads(consortium.site("south", "status", "--json", "--check").stdout)
    assert (status["connected"], status["domains"][0]["training_cases"]) == (True, 24)
    assert consortium.sites["south"].family() == [], "a site is one process"
    orphans = consortium.sites["south"].end(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, orphans)))
    assert "not running" in consortium.site("south", "status", "--check", status=1).stdout


def test_no_marker_reaches_the_coordinator_even_after_errors(consortium, failed_round, data):
    cut_off = next(data.glob("south/*.dcm")).read_bytes()[:-500]
    assert b"SECRET-NAME" in cut_off
    with pytest.raises(WardroundError):
        files = dict.fromkeys(("front", "side"), ("SECRET-UPLOAD.dcm", cut_off))
        consortium.api.predict_upload("colours", Upload(files, ()))
    kept = consortium.all_it_keeps()
    assert [place for place, content in kept.items() if MARKER.search(content)] == []
    searched = [place for place, content in kept.items() if b"colours" in content]
    assert all(any(kind in place for place in searched) for kind in ("manifest", "audit", "serve.log"))


def test_a_sites_withdrawal_publishes_a_version_without_it(consortium):
    embeddings = consortium.folder / "south" / "embeddings" / "colours" / "south"
    assert embeddings.exists()
    said = consortium.site("south", "withdraw", "--study", "colours", "--yes").stdout
    [number] = re.findall(r"Round (\d+) publishes", said)
    version = consortium.api.version("colours", consortium.ended(number).version)
    assert (version.published, [each.domain.site for each in version.domains]) == (True, ["north"])
    assert not embeddings.exists()


def test_a_revoked_site_is_out_and_its_doctor_says_so(consortium, data):
    consortium.api.revoke_site("north")
    assert "revoked" in consortium.site("north", "add", data / "north", "--study", "colours", status=1).stderr
    eventually(lambda: "new invitation" in consortium.sites["north"].output)
    assert not [site for site in consortium.api.sites() if site.name == "north" and site.online]
    findings = json.loads(consortium.site("north", "doctor", "--json", status=1).stdout)
    checks = {each["check"]: each["ok"] for each in findings}
    assert [checks[name] for name in ("TLS", "version", "key", "backbone")] == [True, True, False, True]
