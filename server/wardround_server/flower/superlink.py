"""Every use of Flower's internal names on the coordinator's side. They hold for flwr 1.42.0 exactly."""

import base64
import datetime
import ipaddress
import os
import secrets
import ssl
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import HEARTBEAT_INTERVAL_INF, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, fleet_pb2, heartbeat_pb2, message_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab, GetFabRequest
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.run_pb2 import GetRunRequest
from flwr.server.superlink.linkstate import InMemoryLinkState, linkstate_factory
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, NodeStatus, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import ApiErrorCode
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.superlink.grid import HttpGrid
from google.protobuf.message import DecodeError

from wardround.errors import MismatchError
from wardround.files import write_atomically
from wardround.processes import LOOPBACK, Child, flower_environment, free_port, start_child
from wardround.protocol import exchange
from wardround_server.flower.node_keys import fingerprint, flower_number

READY_LINE = "Uvicorn running on"
PROTOBUF = "application/protobuf"
_MESSAGE_LIFE_S = 900
_PROGRAM = "wardround_server.flower.superlink:serve"

# All that a site may ask. It cannot register a key, and it never reaches the Control or Runtime API.
FLEET_CALLS: dict[str, Any] = {
    "activate-node": fleet_pb2.ActivateNodeRequest,
    "deactivate-node": fleet_pb2.DeactivateNodeRequest,
    "send-node-heartbeat": heartbeat_pb2.SendNodeHeartbeatRequest,
    "pull-messages": fleet_pb2.PullMessagesRequest,
    "push-messages": fleet_pb2.PushMessagesRequest,
    "get-run": GetRunRequest,
    "get-fab": GetFabRequest,
    "push-object": message_pb2.PushObjectRequest,
    "pull-object": message_pb2.PullObjectRequest,
    "confirm-message-received": message_pb2.ConfirmMessageReceivedRequest,
}

# Flower wants a bundle for every run. Neither side unpacks it or loads what it names.
STUB_BUNDLE = {
    "pyproject.toml": b"""
[project]
name = "wardround"
version = "1.0.0"
description = "Both sides run their installed code."
license = "Apache-2.0"
[tool.flwr.app]
publisher = "wardround"
[tool.flwr.app.components]
serverapp = "wardround_server.flower.sites:FlowerSites"
clientapp = "wardround_client.flower.client_app:client_app"
"""
}

_LOST_ON_THE_WAY = {
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
}


class LinkLost(Exception):
    """The SuperLink or the run is gone. Nothing is wrong with the round: start the attempt again."""


def caller(headers: Mapping[str, str]) -> str:
    """The node that a fleet call claims to come from, or "". The SuperLink checks the claim."""
    try:
        return fingerprint(base64.b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER], validate=True))
    except (KeyError, ValueError):
        return ""


def refusal_of(call: str) -> httpx.Response:
    """What Flower answers to a key that it does not know, since a node acts on that."""
    if call != "activate-node":
        return httpx.Response(httpx.codes.UNAUTHORIZED, json={"detail": "Invalid SuperNode authentication"})
    refusal = {"code": ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED, "detail": "Failed to activate SuperNode."}
    return httpx.Response(httpx.codes.PRECONDITION_FAILED, json=refusal)


def require_own_reply(call: str, body: bytes) -> None:
    """The SuperLink would let a node send orders to other nodes, or reply in their name."""
    try:
        request = FLEET_CALLS[call].FromString(body)
    except DecodeError:
        raise ValueError("not a Flower request") from None
    if call == "push-messages" and not all(
        message.metadata.src_node_id == request.node.node_id and message.metadata.reply_to_message_id
        for message in request.messages_list
    ):
        raise ValueError("not the node's own reply")


class _Direct:
    """Replaces a Flower client's set-up, whose proxy settings and endless retries do not suit loopback."""

    def __init__(self, http: httpx.Client, interceptors: Sequence[Any] = ()) -> None:
        self._base_url = str(http.base_url).rstrip("/")
        self._client = http
        self._interceptors = tuple(interceptors)
        self._retry_invoker: Any = None


class _Control(_Direct, ControlHttpClient):
    pass


class _Runtime(_Direct, RuntimeHttpClient):
    def PullObject(self, request: message_pb2.PullObjectRequest) -> message_pb2.PullObjectResponse:
        # A reply is pulled only once its sender is done. Flower would wait an hour for a missing part.
        response = super().PullObject(request)
        response.object_found = response.object_available
        return response


@contextmanager
def _lost_on_error() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise LinkLost(f"The SuperLink does not answer: {error}") from error


class Run:
    """The ServerApp's task of one Flower run, carried out in this process."""

    def __init__(self, http: httpx.Client, token: str) -> None:
        self._runtime = _Runtime(http, [RuntimeTokenHttpInterceptor(token)])
        task = self._runtime.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self._grid = HttpGrid(token=token)
        self._grid._client = self._runtime
        self._grid.set_run(run_from_proto(task.run))
        self.id: int = task.run.run_id

    def keep_alive(self) -> None:
        """The SuperLink ends a run that it has not heard of for 60 s."""
        with suppress(httpx.HTTPError):
            self._runtime.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())

    def send(self, node: str, order: exchange.Order, content: bytes) -> str:
        """The message's id, or "" if the SuperLink has not met the node yet."""
        metadata = Metadata(
            run_id=self.id,
            message_id="",
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=flower_number(node),
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=_MESSAGE_LIFE_S,
            message_type=f"query.{order}",
        )
        records = RecordDict({name: ConfigRecord(part) for name, part in exchange.split(content).items()})
        with _lost_on_error():
            return next(iter(self._grid.push_messages([make_message(metadata, records)])), "")

    def receive(self, message_id: str) -> bytes | None:
        """The answer to a message, or None if either of them was lost on the way."""
        try:
            with _lost_on_error():
                replies = list(self._grid.pull_messages([message_id]))
        except LinkLost:
            raise
        except Exception as error:
            # Flower's parser raises all kinds of errors on what a site may have sent.
            raise MismatchError("message_invalid", "A site's reply is damaged.", "Check the site.") from error
        if not replies or (replies[0].has_error() and replies[0].error.code in _LOST_ON_THE_WAY):
            return None
        return exchange.join(replies[0].content.config_records if replies[0].has_content() else {})


class SuperLink:
    """One start of `flower-superlink`, on a free loopback port.

    Its Control API would obey any local user, so it talks only to a client that has its own key, which only the
    coordinator's user can read.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._port = free_port()
        self._secret = secrets.token_bytes(32)
        write_atomically(folder / "executor.secret", self._secret)
        # Flower checks node keys only over TLS, even on loopback.
        write_loopback_certificate(folder / "loopback.pem", folder / "loopback.key")
        tls = ssl.create_default_context(cafile=folder / "loopback.pem")
        tls.load_cert_chain(folder / "loopback.pem", folder / "loopback.key")
        self._connections = httpx.HTTPTransport(
            verify=tls,
            # Shorter than the server's 5 s, so that no request meets a connection as it closes.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )
        self._http = httpx.Client(
            base_url=f"https://{LOOPBACK}:{self._port}",
            transport=self._connections,
            trust_env=False,
            timeout=60,
        )
        self._control = _Control(self._http)
        self._starting_run = threading.Lock()

    def launch(self) -> Child:
        options = {
            "host": LOOPBACK,
            "port": self._port,
            "isolation": "process",
            "superexec-auth-secret-file": self._folder / "executor.secret",
            "ssl-ca-certfile": self._folder / "loopback.pem",
            "ssl-certfile": self._folder / "loopback.pem",
            "ssl-keyfile": self._folder / "loopback.key",
        }
        arguments = [f"--{name}={value}" for name, value in options.items()]
        arguments += ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
        return start_child(_PROGRAM, arguments, flower_environment(self._folder))

    def hang_up(self) -> None:
        """The SuperLink would wait half a minute for an idle TLS connection before it stops."""
        self._connections.close()

    def forward(self, call: str, headers: Mapping[str, str], body: bytes) -> httpx.Response:
        """Pass a site's fleet call on. The SuperLink checks its signature."""
        with _lost_on_error():
            return self._http.post(f"/v1/fleet/{call}", content=body, headers={**headers, "content-type": PROTOBUF})

    def start_run(self, bundle: Mapping[str, bytes] = STUB_BUNDLE) -> Run:
        guard = SuperExecAuthHttpInterceptor(
            master_secret=self._secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        start = control_pb2.StartRunRequest(fab=Fab(content=build_fab_from_files(bundle)[0]))
        with self._starting_run, _lost_on_error():
            self._control.StartRun(start)
            # This is the oldest pending task. If a start was cut short it is that one's, which serves as well.
            return Run(self._http, _Runtime(self._http, [guard]).AcquireTask(wanted).token)

    def stop_run(self, run_id: int) -> None:
        """This also deletes the run's messages. A run that cannot be reached ends by itself."""
        with suppress(httpx.HTTPError):
            self._control.StopRun(control_pb2.StopRunRequest(run_id=run_id))


def write_loopback_certificate(certificate_file: Path, key_file: Path) -> None:
    """The certificate that the coordinator and its SuperLink show each other. No site ever sees it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=wardround SuperLink")
    # It is trusted by itself alone and replaced at every start, so dates would add only a way to fail.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    write_atomically(certificate_file, certificate.public_bytes(pem))
    write_atomically(key_file, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


class _KeyedState(InMemoryLinkState):
    """Flower's state in memory, with nothing about who may connect.

    So no site's reply reaches the disk through Flower, and a new SuperLink knows each node by the id that it already
    uses.

    The gateway admits only enrolled keys, and knows who is online. Flower's own account of that would keep a
    killed node's successor out for a minute, and throw away the reply of a node whose heartbeat is late.
    """

    def get_node_id_by_public_key(self, public_key: bytes) -> int | None:
        """Flower asks this once it has checked the key's signature."""
        number = flower_number(fingerprint(public_key))
        new = NodeInfo(
            node_id=number,
            public_key=public_key,
            owner_aid=NOOP_FLWR_AID,
            owner_name=NOOP_ACCOUNT_NAME,
            status=NodeStatus.ONLINE,
            online_until=HEARTBEAT_INTERVAL_INF,
        )
        with self.lock:
            return number if self.nodes.setdefault(number, new).public_key == public_key else None

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        return True

    def acknowledge_node_heartbeat(self, node_id: int, heartbeat_interval: float) -> bool:
        return True

    def deactivate_node(self, node_id: int) -> bool:
        return True


def serve() -> None:
    """The SuperLink's process."""
    from flwr.superlink.cli import flower_superlink

    linkstate_factory.InMemoryLinkState = _KeyedState  # type: ignore[misc]
    own_certificate = str(Path(os.environ["FLWR_HOME"]) / "loopback.pem")
    # Flower has no option to ask for a client's certificate.
    uvicorn.run = partial(uvicorn.run, ssl_cert_reqs=ssl.CERT_REQUIRED, ssl_ca_certs=own_certificate)
    flower_superlink()
