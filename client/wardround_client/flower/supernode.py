"""Every use of Flower's internal names and log lines at a site. They hold for flwr 1.42.0 exactly."""

import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx
from flwr.clientapp import ClientApp
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from wardround.errors import WardroundError
from wardround.files import write_atomically
from wardround.processes import LOOPBACK, Child, Supervisor, flower_environment, free_port, start_child
from wardround_client.authorities import trusted_pem
from wardround_client.failures import needing_room
from wardround_client.flower.client_app import Release, answer
from wardround_client.state import SiteState

_MESSAGE_STORED = "INFO : Received successfully"
_RUN = re.compile(r"INFO : \[RUN (\d+)")
_THREAD_DIED = "Exception in thread"
_CONNECTED = "Connected to the coordinator."
_UNREACHABLE = "The coordinator does not answer. Trying again; if this lasts, run `wardround site doctor`."
_UNTRUSTED = "The coordinator's certificate is not trusted. `wardround site doctor` says why."
_REFUSED = (
    "The coordinator refuses this site's signature. Check this machine's clock, which may be at most 5 s fast or "
    "5 min slow. If it is right, ask for a new invitation."
)
_REMOVED = "The coordinator has withdrawn this site's key. Ask for a new invitation, and join again."
_NEWS = {
    "SuperNode ID": _CONNECTED,
    "Connection successful": _CONNECTED,
    "Connection attempt failed": _UNREACHABLE,
    "CERTIFICATE_VERIFY_FAILED": _UNTRUSTED,
    # Flower says this of a handshake that timed out too.
    "SSL/TLS handshake error": _UNREACHABLE,
    "Failed to activate SuperNode": _REMOVED,
    # Flower's answer to a 401 is to stop itself.
    "SuperNode terminated gracefully": _REFUSED,
}
# Flower says nothing when its retries end in an error, as they do for a reply to a run that a restart has ended.
_ANSWERED = re.compile(r"Failed to send message .* (Server|Client) error '")
_ROUTINE = re.compile(r"$|INFO|WARNING|.*Exit Code|Failed to initialize|The SuperNode could not|For more information")
_COLOUR = re.compile(r"\x1b\[\d+m")

log = logging.getLogger(__name__)


class _Runtime(RuntimeHttpClient):
    """Skips the client's own set-up, whose proxy settings and endless retries do not suit loopback."""

    def __init__(self, url: str, http: httpx.Client, interceptors: Sequence[Any]) -> None:
        self._base_url, self._client, self._interceptors = url, http, tuple(interceptors)
        self._retry_invoker = None


class SuperNode:
    """A stock `flower-supernode`, which runs no code itself, and the executor of its messages.

    The executor calls `app` and nothing else: the bundle that comes with a run is never unpacked.
    """

    def __init__(self, state: SiteState, app: ClientApp, release: Release) -> None:
        self._state, self._app, self._release = state, app, release
        self._folder = state.root / "flower"
        self._secret = secrets.token_bytes(32)
        self._http = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(keepalive_expiry=2))
        self._supervisor = Supervisor("The SuperNode", self._launch, self._read_line, self._forget_news)
        self._news = ""
        self._run_id = 0
        self._stopping = False

    def start(self) -> None:
        self._supervisor.start()

    def stop(self) -> None:
        self._stopping = True
        self._supervisor.stop()

    def _launch(self) -> Child:
        membership, port = self._state.membership(), free_port()
        coordinator = httpx.URL(membership.url)
        self._url = f"http://{LOOPBACK}:{port}"
        with needing_room(self._folder):
            write_atomically(self._folder / "executor.secret", self._secret)
            write_atomically(self._folder / "trusted.pem", trusted_pem(membership))
        host = coordinator.raw_host.decode()
        options = {
            "superlink": f"{f'[{host}]' if ':' in host else host}:{coordinator.port or 443}",
            "root-certificates": self._folder / "trusted.pem",
            "auth-supernode-private-key": self._state.key_file,
            "isolation": "process",
            "superexec-auth-secret-file": self._folder / "executor.secret",
            "host": LOOPBACK,
            "port": port,
        }
        environment = flower_environment(self._folder)
        if host in ("localhost", LOOPBACK, "::1"):
            environment = {name: v for name, v in environment.items() if not name.lower().endswith("_proxy")}
        return start_child("flower-supernode", [f"--{name}={v}" for name, v in options.items()], environment)

    def _read_line(self, coloured: str) -> None:
        line = " ".join(_COLOUR.sub("", coloured).split())
        if self._stopping:
            return
        # Acting on this line spares an idle site any polling, and never meets a message half stored.
        if line == _MESSAGE_STORED:
            self._note(_CONNECTED)
            self._execute()
        elif run := _RUN.match(line):
            self._run_id = int(run[1])
        elif line.startswith(_THREAD_DIED):
            # Without its heartbeat the node would run on, and count as offline for good.
            raise WardroundError("heartbeat_failed", "The coordinator refused a heartbeat.", "Reconnecting.")
        elif news := next((news for words, news in _NEWS.items() if words in line), None):
            self._note(news)
        elif _ANSWERED.search(line):
            self._note(_CONNECTED)
            log.info("The coordinator did not take a reply. If it still needs it, it will ask again.")
        elif not _ROUTINE.match(line):
            log.warning("Flower: %s", line)

    def _forget_news(self) -> None:
        self._note("")

    def _note(self, news: str) -> None:
        if news == self._news:
            return
        self._news = news
        if news:
            log.log(logging.INFO if news == _CONNECTED else logging.WARNING, news)
        with suppress(OSError):  # A full disk is no reason to drop the connection.
            if news == _CONNECTED:
                self._state.connected_file.touch()
            else:
                self._state.connected_file.unlink()

    def _execute(self) -> None:
        runtime = self._acquire()
        message, context, _run, _bundle = pull_task_input(runtime)
        push_message(runtime, answer(self._app, self._release, message, context), context)
        push_task_output(runtime, None, SubStatus.COMPLETED, details="")

    def _acquire(self) -> _Runtime:
        """The task of the message just received.

        A run that ends while its message is on the way leaves a task behind. Were it taken, every later reply
        would be one message late.
        """
        guard = SuperExecAuthHttpInterceptor(
            master_secret=self._secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        wanted = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        while (acquired := _Runtime(self._url, self._http, [guard]).AcquireTask(wanted)).token:
            runtime = _Runtime(self._url, self._http, [RuntimeTokenHttpInterceptor(acquired.token)])
            if acquired.task.run_id == self._run_id:
                return runtime
            push_task_output(runtime, None, SubStatus.FAILED, details="")
        raise WardroundError("message_lost", "The SuperNode lost a message.", "Reconnecting.")
