"""The network between the sites and the coordinator: a relay on loopback that can hold, repeat and drop calls."""

import re
import ssl
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue

import httpx

from wardround.files import read_line
from wardround.processes import LOOPBACK
from wardround_server.state import StateFolder

_STEP = re.compile(rb'"step":"(\w+)"')
_NOT_PASSED_ON = {"host", "connection", "content-length", "transfer-encoding", "content-encoding"}
_REPLIES_KEPT = 40


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


@dataclass
class Message:
    """A task or an answer that waits in the relay until `passes` is set, and then goes on unless it is dropped."""

    step: str
    passes: threading.Event = field(default_factory=threading.Event)
    is_dropped: bool = False


class Network(ThreadingHTTPServer):
    """It shows the sites the coordinator's own certificate, and so can read which step a call belongs to."""

    def __init__(self, coordinator: StateFolder) -> None:
        super().__init__((LOOPBACK, 0), _Connection)
        self.url = f"https://{LOOPBACK}:{self.server_port}"
        self.messages: SimpleQueue[Message] = SimpleQueue()
        self.holds_messages = True
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._coordinator = coordinator
        self._replies: deque[Call] = deque(maxlen=_REPLIES_KEPT)
        self._cut_until = 0.0

    def start(self) -> None:
        """Once the coordinator has made its certificates."""
        self.tls.load_cert_chain(self._coordinator.root / "server.key")
        trust = ssl.create_default_context(cafile=self._coordinator.ca_file)
        self._upstream = httpx.Client(verify=trust, trust_env=False, timeout=60)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def cut(self, seconds: float) -> None:
        """As when a VPN drops: nothing is refused, and nothing arrives."""
        self._cut_until = time.monotonic() + seconds

    def lose_if_cut(self) -> None:
        left_s = self._cut_until - time.monotonic()
        if left_s > 0:
            time.sleep(left_s)
            raise ConnectionResetError

    def repeat(self) -> None:
        """Delivers the latest calls of sites' answers once more, most of them to steps that are over."""
        for call in list(self._replies):
            self._deliver(call)

    def carry(self, call: Call) -> httpx.Response:
        if "/push-" in call.path:
            self._replies.append(call)
        self._travel(call.body)
        response = self._deliver(call)
        self._travel(response.content)
        return response

    def handle_error(self, *_: object) -> None:
        """Broken connections are the purpose."""

    def _deliver(self, call: Call) -> httpx.Response:
        url = f"{read_line(self._coordinator.local_url_file)}{call.path}"
        return self._upstream.request(call.method, url, headers=call.headers, content=call.body)

    def _travel(self, content: bytes) -> None:
        step = _STEP.search(content)
        if step and self.holds_messages:
            message = Message(step[1].decode())
            self.messages.put(message)
            message.passes.wait()
            if message.is_dropped:
                raise ConnectionResetError
        self.lose_if_cut()


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Network

    def setup(self) -> None:
        self.server.lose_if_cut()
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self) -> None:
        with self.request, suppress(OSError):
            super().finish()

    def _relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        response = self.server.carry(Call(self.command, self.path, _passed_on(dict(self.headers)), body))
        self.send_response_only(response.status_code)
        for name, value in (_passed_on(dict(response.headers)) | {"content-length": len(response.content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(response.content)

    do_GET = do_POST = do_PUT = do_DELETE = _relay


def _passed_on(headers: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON}
