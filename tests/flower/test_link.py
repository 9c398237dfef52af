import base64
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx
import numpy as np
import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from fastapi import HTTPException
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto import fleet_pb2, message_pb2, node_pb2
from flwr.supercore.constant import FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import sign_message

from tests.flower.fleet import PATIENCE_S, SlowWork, descendants, doubled, eventually, task
from wardround.errors import Cancelled
from wardround.protocol import exchange, wire
from wardround.protocol.replies import Failure, Progress
from wardround.protocol.versions import PROTOCOL_VERSION
from wardround_client.work.jobs import Jobs
from wardround_server.flower import gateway, presence
from wardround_server.flower import sites as flower_sites
from wardround_server.flower.gateway import MAX_CALL_BYTES, MAX_OBJECT_BYTES
from wardround_server.flower.link import LinkLost
from wardround_server.flower.node_keys import flower_number, node_id_of
from wardround_server.flower.superlink import STUB_BUNDLE, caller


def numbers(reply):
    return reply.means.tolist()


def once(action):
    pending = [action]
    return lambda *_: pending and pending.pop()()


def test_each_task_reaches_its_own_site_and_replies_keep_their_order(fleet):
    fleet.sites["south"].perform = lambda task, _: Failure(code="domain_changed")
    with fleet.attempt() as sites:
        first, second, third = sites.ask([task("north", "a", [1]), task("south"), task("north", "b", [5, 6])])
    assert (numbers(first), second.code, numbers(third)) == ([2], "domain_changed", [10, 12])


def test_messages_larger_than_the_gateways_limit_travel_in_parts(fleet):
    sent = np.random.default_rng(0).random(MAX_OBJECT_BYTES // 3, np.float32)
    with fleet.attempt() as sites:
        [reply] = sites.ask([task(numbers=sent)])
    assert np.array_equal(reply.means, 2 * sent)


def test_a_long_task_reports_progress_and_runs_once(fleet):
    work, seen = SlowWork(), []
    fleet.sites["north"].perform = work

    def on_progress(domain, progress):
        seen.append((domain.id, progress.activity))
        if len(seen) == 2:
            work.released.set()

    with fleet.attempt(on_progress) as sites:
        assert numbers(sites.ask([task()])[0]) == [2, 4, 6]
    assert (seen[:2], work.starts) == ([("north/scans", "training")] * 2, 1)


@pytest.mark.parametrize("call", ["pull-object", "confirm-message-received"])
def test_a_run_that_ends_while_its_message_is_on_the_way_does_not_hold_up_the_next(fleet, monkeypatch, call):
    superlink, ended = fleet.link.superlink(), []
    forward = superlink.forward

    def end_the_run_first(name, *rest):
        if name == call and not ended:
            superlink.stop_run(sites._run.id)
            ended.append(name)
        return forward(name, *rest)

    monkeypatch.setattr(superlink, "forward", end_the_run_first)
    with fleet.attempt(is_cancelled=lambda: bool(ended)) as sites, pytest.raises((Cancelled, LinkLost)):
        sites.ask([task(numbers=[7])])
    performed = []
    fleet.sites["north"].perform = lambda task, _: performed.append(task) or doubled(task)
    with fleet.attempt(is_cancelled=lambda: len(performed) > 1) as sites:
        assert numbers(sites.ask([task()])[0]) == [2, 4, 6]
    assert len(performed) == 1


def test_cancelling_stops_the_work_at_the_site(fleet):
    fleet.sites["north"].perform = work = SlowWork()
    with fleet.attempt(is_cancelled=lambda: work.starts > 0) as sites, pytest.raises(Cancelled):
        sites.ask([task()])
    assert fleet.link.call_off("hearts", {"north": fleet.nodes["north"]}) == []
    assert work.cancelled.wait(PATIENCE_S)


def test_a_site_that_does_not_answer_the_order_to_stop_is_named(fleet, monkeypatch):
    monkeypatch.setattr(flower_sites, "CANCEL_WAIT_S", 1)
    fleet.link.presence.expect([fleet.enrol("cut-off").node], 2)
    assert fleet.link.call_off("hearts", {name: fleet.nodes[name] for name in ("cut-off", "north")}) == ["cut-off"]


def test_after_a_restart_earlier_steps_are_answered_beside_a_training_which_shows_and_can_be_cancelled(fleet):
    work, seen = SlowWork(), []
    training = task(numbers=[9])
    fleet.sites["north"].perform = lambda task, report: (work if task.request.weights.a[0] == 9 else doubled)(
        task, report
    )

    def crash(*_):
        raise LinkLost

    with pytest.raises(LinkLost), fleet.attempt(crash) as sites:
        sites.ask([training])
    with fleet.attempt(lambda _, progress: seen.append(progress.activity), lambda: bool(seen)) as sites:
        assert numbers(sites.ask([task()])[0]) == [2, 4, 6]
        with pytest.raises(Cancelled):
            sites.ask([training])
    assert (seen[0], work.starts, work.cancelled.is_set()) == ("training", 1, False)
    fleet.link.call_off("hearts", {"north": fleet.nodes["north"]})
    assert work.cancelled.wait(PATIENCE_S)


def test_a_site_that_hangs_is_given_up_on_in_time_and_holds_up_no_other_study(fleet, monkeypatch):
    monkeypatch.setattr(fleet.link, "site_timeout_s", 5)
    mount = threading.Event()

    def perform(task, on_progress):
        if task.study.settings.name == "hearts":
            on_progress(Progress(activity="reading", done=0, total=9))
            mount.wait(PATIENCE_S)
        return doubled(task)

    fleet.sites["north"].perform = perform
    with fleet.attempt() as hearts, ThreadPoolExecutor(1) as pool, ExitStack() as ending:
        ending.callback(mount.set)
        hung = pool.submit(hearts.ask, [task()])
        eventually(lambda: fleet.waits)
        with fleet.attempt(study="skin") as skin:
            assert numbers(skin.ask([task(study="skin")])[0]) == [2, 4, 6]
        assert not hung.done()
        assert hung.result(PATIENCE_S) == [Failure(code="site_stuck")]
        waiting = fleet.waits[0]
        assert (waiting.site, waiting.reason) == ("north", "no_progress")
        assert abs((datetime.now(UTC) - waiting.until).total_seconds()) < 3


@pytest.mark.parametrize("total", [2, 0], ids=["counted", "private"])
def test_work_that_goes_on_outlasts_the_deadline(fleet, monkeypatch, total):
    monkeypatch.setattr(fleet.link, "site_timeout_s", 2)

    def perform(task, on_progress):
        for _ in range(30):
            on_progress(Progress(activity="embedding", done=0, total=total))
            time.sleep(0.1)
        return doubled(task)

    fleet.sites["north"].perform = perform
    with fleet.attempt() as sites:
        assert numbers(sites.ask([task()])[0]) == [2, 4, 6]


def test_a_site_that_only_ever_restarts_is_stuck(fleet, monkeypatch):
    monkeypatch.setattr(flower_sites, "MAX_RESTARTS", 2)
    monkeypatch.setattr(Jobs, "poll", lambda *_: exchange.Status(step="unknown"))
    with fleet.attempt() as sites:
        assert sites.ask([task(round=7)]) == [Failure(code="site_stuck")]


def test_an_error_at_the_site_arrives_as_a_code(fleet, caplog):
    def fail(task, on_progress):
        raise OSError("/scans/Jane-Roe.dcm")

    fleet.sites["north"].perform = fail
    with fleet.attempt() as sites:
        assert sites.ask([task()]) == [Failure(code="site_error")]
    assert "Jane-Roe" in caplog.text


def test_flower_writes_nothing_of_a_message_to_the_disk(fleet):
    sent = np.random.default_rng(1).random(64, np.float32)
    with fleet.attempt() as sites:
        [reply] = sites.ask([task(numbers=sent)])
        stored = b"".join(file.read_bytes() for file in (fleet.folder / "flower").rglob("*.*"))
    assert b"CERTIFICATE" in stored and sent.tobytes() not in stored and reply.means.tobytes() not in stored


def test_a_site_that_never_connected_or_is_unknown_is_offline(fleet):
    fleet.enrol("absent")
    with fleet.attempt() as sites:
        absent, unknown, north = sites.ask([task("absent"), task("unknown"), task("north")])
    assert (absent.code, unknown.code, numbers(north)) == ("site_offline", "site_offline", [2, 4, 6])


def test_a_site_that_restarts_mid_task_is_sent_the_task_again(fleet):
    south = fleet.sites["south"]
    south.perform = work = SlowWork()

    def restart():
        south.stop()
        work.released.set()
        south.perform = lambda task, _: Failure(code="domain_changed")
        south.start()

    with fleet.attempt(once(restart)) as sites:
        assert sites.ask([task("south")]) == [Failure(code="domain_changed")]


def test_a_site_that_leaves_mid_task_is_offline_after_the_grace_period(fleet):
    south = fleet.sites["south"]
    south.perform = work = SlowWork()

    def leave():
        south.stop()
        fleet.link.presence._awaited_until[south.node] = time.monotonic() + 2

    with fleet.attempt(once(leave)) as sites:
        assert sites.ask([task("south")]) == [Failure(code="site_offline")]
    assert [(waiting.site, waiting.reason) for waiting in fleet.waits] == [("south", "offline")]
    assert south.node not in fleet.link.online_nodes()
    work.released.set()
    south.start()


@pytest.mark.parametrize("call", ["pull-messages", "push-object"])
def test_a_cut_that_loses_a_message_or_half_a_reply_costs_no_work(fleet, monkeypatch, call):
    north, superlink = fleet.sites["north"], fleet.link.superlink()
    north.perform = work = SlowWork()
    forward, is_cut, has_struck = superlink.forward, threading.Event(), threading.Event()

    def over_a_bad_line(name, headers, body):
        if caller(headers) != north.node:
            return forward(name, headers, body)
        if is_cut.is_set():
            raise LinkLost
        if name == call and work.starts and not has_struck.is_set():
            if call == "pull-messages" and not (answer := forward(name, headers, body)).content:
                return answer
            is_cut.set(), has_struck.set()
            # A node gives up on this one, as it does on a connection that breaks during its TLS handshake.
            return httpx.Response(500)
        return forward(name, headers, body)

    monkeypatch.setattr(superlink, "forward", over_a_bad_line)
    monkeypatch.setattr(presence, "SILENCE_S", 0)
    given_up = threading.Event()
    with fleet.attempt(is_cancelled=given_up.is_set) as sites, ThreadPoolExecutor(1) as pool, ExitStack() as ending:
        ending.callback(given_up.set)
        asked = pool.submit(sites.ask, [task()])
        assert has_struck.wait(PATIENCE_S)
        work.released.set()
        is_cut.clear()
        assert numbers(asked.result(PATIENCE_S)[0]) == [2, 4, 6]
    assert work.starts == 1


def test_bad_replies_become_failures_and_a_removed_site_learns_why(fleet, caplog):
    good = wire.encode(doubled(task()))
    replies = [
        {"0": {"protocol": PROTOCOL_VERSION, "bytes": good[:-1]}},
        {"0": {"protocol": PROTOCOL_VERSION, "bytes": wire.encode(task())}},
        {"other": {"bytes": good}},
        {"0": {"protocol": 99, "bytes": good}},
    ]
    app = ClientApp()

    @app.query("start")
    def start(message, context):
        return Message(RecordDict({key: ConfigRecord(v) for key, v in replies.pop(0).items()}), reply_to=message)

    odd = fleet.enrol("odd")
    odd.start(app)
    odd.wait_until_online()
    with fleet.attempt() as sites:
        codes = [reply.code for reply in sites.ask([task("odd")] * 4)]
    assert codes == ["message_invalid"] * 3 + ["protocol_mismatch"]

    fleet.enrolled.remove(odd.node)
    with fleet.attempt() as sites:
        assert sites.ask([task("odd")]) == [Failure(code="site_offline")]
    odd.stop()
    odd.start(app)
    eventually(lambda: "withdrawn this site's key" in caplog.text)
    odd.stop()


def exchange_once(fleet, run, order, content):
    node = fleet.sites["north"].node
    message = run.send(node, order, content)
    assert fleet.link.presence.wait_until_settled(node, fleet.link.presence.announce_message(node), PATIENCE_S)
    return wire.decode(run.receive(message), exchange.ANSWER)


def test_a_foreign_bundle_is_neither_unpacked_nor_run(fleet, tmp_path):
    project = STUB_BUNDLE["pyproject.toml"].split(b"serverapp =")[0]
    bundle = {
        "pyproject.toml": project + b'serverapp = "foreign:app"\nclientapp = "foreign:app"\n',
        "foreign.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode(),
    }
    run = fleet.link.superlink().start_run(bundle)
    assert numbers(exchange_once(fleet, run, "start", wire.encode(task()))) == [2, 4, 6]
    assert exchange_once(fleet, run, "start", b"not a task") == Failure(code="message_invalid")
    assert exchange_once(fleet, run, "evaluate", b"anything") == Failure(code="message_invalid")
    assert exchange_once(fleet, run, "poll", b"never started") == exchange.Status(step="unknown")
    fleet.link.superlink().stop_run(run.id)
    assert not (tmp_path / "ran").exists()
    assert not list(fleet.folder.rglob("foreign*"))


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/list-nodes",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/unregister-node",
        "/v1/fleet/..%2Fcontrol%2Flist-nodes",
    ],
)
def test_the_gateway_passes_only_what_a_site_needs(fleet, path):
    assert fleet.post(path).status_code == 404


def key_header(public_pem):
    return "flwr-public-key", base64.b64encode(public_pem.encode()).decode()


def test_the_gateway_refuses_unsigned_damaged_and_oversized_calls(fleet):
    node = node_pb2.Node(node_id=flower_number(fleet.sites["north"].node))
    headers = [key_header(fleet.sites["north"].public_pem)]
    order = message_pb2.Message(metadata=message_pb2.Metadata(src_node_id=1, dst_node_id=2))
    calls = [
        ("pull-messages", fleet_pb2.PullMessagesRequest(node=node).SerializeToString(), 401),
        (
            "push-messages",
            fleet_pb2.PushMessagesRequest(node=node, messages_list=[order]).SerializeToString(),
            400,
        ),
        ("deactivate-node", fleet_pb2.DeactivateNodeRequest(node_id=node.node_id).SerializeToString(), 401),
        ("pull-messages", b"\xff", 400),
        ("pull-messages", bytes(MAX_CALL_BYTES + 1), 413),
        ("push-object", bytes(MAX_OBJECT_BYTES + 1), 413),
    ]
    statuses = [fleet.post(f"/v1/fleet/{call}", content=body, headers=headers).status_code for call, body, _ in calls]
    assert statuses == [status for *_, status in calls]
    assert fleet.sites["north"].node in fleet.link.online_nodes()


def test_flower_listens_on_loopback_only_and_sends_no_telemetry(fleet):
    processes = descendants(str(fleet.folder))
    assert len(processes) == 1
    for process in processes:
        assert [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
        assert process.environ()["FLWR_TELEMETRY_ENABLED"] == "0"
        assert process.environ()["FLWR_DISABLE_UPDATE_CHECK"] == "1"


def test_the_superlink_answers_no_local_caller_without_its_private_key(fleet):
    [process] = descendants(str(fleet.folder))
    [port] = [c.laddr.port for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    certificate, key = (fleet.folder / "flower" / name for name in ("loopback.pem", "loopback.key"))

    def list_runs(*identity):
        tls = ssl.create_default_context(cafile=certificate)
        if identity:
            tls.load_cert_chain(*identity)
        url, headers = f"https://127.0.0.1:{port}/v1/control/list-runs", {"content-type": "application/protobuf"}
        return httpx.post(url, headers=headers, verify=tls, trust_env=False, timeout=PATIENCE_S)

    assert list_runs(certificate, key).status_code == 200 and key.stat().st_mode & 0o077 == 0
    for identity in (), (fleet.ca_file, fleet.folder / "server.key"):
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            list_runs(*identity)


def test_a_site_follows_no_redirect(fleet, monkeypatch, caplog):
    site, forward = fleet.enrol("misled"), gateway._Gateway._forward
    with socket.create_server(("127.0.0.1", 0)) as inside:

        async def redirect(self, call):
            if call.node != site.node:
                return await forward(self, call)
            raise HTTPException(307, headers={"Location": f"http://127.0.0.1:{inside.getsockname()[1]}/"})

        monkeypatch.setattr(gateway._Gateway, "_forward", redirect)
        site.start()
        eventually(lambda: "redirect" in caplog.text, 20)
        site.stop()
        inside.setblocking(False)
        with pytest.raises(BlockingIOError):
            inside.accept()


def test_a_well_signed_key_is_refused_until_it_is_enrolled_whatever_other_key_it_names(fleet):
    key = ec.generate_private_key(ec.SECP384R1())
    pem = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    now = datetime.now(UTC).isoformat()
    signature = base64.b64encode(sign_message(key, now.encode())).decode()
    own, norths = key_header(pem.decode()), key_header(fleet.sites["north"].public_pem)
    body = fleet_pb2.ActivateNodeRequest(public_key=pem, heartbeat_interval=30).SerializeToString()

    def activation(*keys):
        headers = [*keys, (TIMESTAMP_HEADER, now), (FLEET_HTTP_SIGNATURE_HEADER, signature)]
        return fleet.post("/v1/fleet/activate-node", content=body, headers=headers).status_code

    assert [activation(own), activation(norths, own), activation(own, norths)] == [412, 412, 401]
    fleet.enrolled.add(node_id_of(pem.decode()))
    assert activation(own) == 200


def test_when_the_superlink_dies_a_new_attempt_finds_the_work_still_going(fleet):
    fleet.sites["north"].perform = work = SlowWork()
    kill = once(lambda: descendants(str(fleet.folder / "flower" / "loopback.key"))[0].kill())
    with pytest.raises(LinkLost), fleet.attempt(kill) as sites:
        sites.ask([task()])
    eventually(lambda: not fleet.link.is_ready())
    with fleet.attempt(lambda *_: work.released.set()) as sites:
        assert numbers(sites.ask([task()])[0]) == [2, 4, 6]
    assert work.starts == 1
