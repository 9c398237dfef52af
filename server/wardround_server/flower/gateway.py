"""The only way from the public port to the SuperLink, which obeys whoever reaches it. It admits enrolled keys alone."""

import asyncio
import logging
import math
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import anyio
import httpx
from fastapi import APIRouter, HTTPException, Request, Response, status
from starlette.requests import ClientDisconnect

from wardround.processes import LOOPBACK
from wardround.protocol.exchange import PART_BYTES
from wardround_server.flower.link import Link, LinkLost
from wardround_server.flower.superlink import FLEET_CALLS, caller, refusal_of, require_own_reply

# A reply's list of parts has to fit in one call, which bounds a reply at about 1 GB.
MAX_CALL_BYTES = 16 << 10
MAX_OBJECT_BYTES = PART_BYTES + MAX_CALL_BYTES
# A node gives up on a call after 30 s.
HOLD_S = 20
_BODY_WAIT_S = 300
_START_WAIT_S = 4
_THREADS = 32
_COMPLAIN_EVERY_S = 60
# A process that gets this while it runs no SuperLink must not pass the call on again.
_RELAYED = "wardround-relayed"
_RELAY_TIMEOUT = httpx.Timeout(60, connect=3)

Result = TypeVar("Result")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Call:
    name: str
    node: str
    headers: dict[str, str]
    body: bytes


def fleet_router(link: Link) -> APIRouter:
    router, gateway = APIRouter(include_in_schema=False), _Gateway(link)
    router.add_api_route("/v1/fleet/{call}", gateway.answer, methods=["POST"])
    return router


class _Gateway:
    def __init__(self, link: Link) -> None:
        self._link, self._presence, self._relay = link, link.presence, _Relay(link)
        # Threads of their own: sites that wait for a SuperLink must not hold up predictions, nor the reverse.
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._complained_at = -math.inf

    async def answer(self, call: str, request: Request) -> Response:
        if call not in FLEET_CALLS:
            raise HTTPException(status.HTTP_404_NOT_FOUND)
        # One copy for our check and Flower's, so that a header sent twice cannot show each another key.
        kept = ("flwr-", "wardround-")
        headers = {name: value for name, value in request.headers.items() if name.startswith(kept) and value.isascii()}
        node = caller(headers)
        if node not in await self._in_thread(self._link.enrolled):
            return _passed_on(refusal_of(call))
        received = _Call(call, node, headers, await _read(request, call))
        try:
            return _passed_on(await self._deliver(received, request))
        except LinkLost:
            raise HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE) from None

    async def _deliver(self, call: _Call, request: Request) -> httpx.Response:
        if not self._link.is_here:
            return await self._hand_over(call)
        return await (self._pull(call, request) if call.name == "pull-messages" else self._forward(call))

    async def _hand_over(self, call: _Call) -> httpx.Response:
        """The other process may hold the call, which must not keep this one from stopping."""
        waiting = anyio.CancelScope()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, waiting.cancel)
        try:
            with waiting, self._presence.holding(call.node, self._presence.ticket(call.node), wake):
                return await self._relay.forward(call.name, call.headers, call.body)
        except LinkLost as error:
            if time.monotonic() - self._complained_at > _COMPLAIN_EVERY_S:
                self._complained_at = time.monotonic()
                log.warning("%s Sites will try again.", error)
        raise LinkLost

    async def _forward(self, call: _Call) -> httpx.Response:
        answer = await self._in_thread(
            lambda: self._link.superlink(_START_WAIT_S).forward(call.name, call.headers, call.body)
        )
        if answer.is_success:
            self._presence.heard(call.node)
            if call.name == "deactivate-node":
                self._presence.left(call.node)
        return answer

    async def _pull(self, call: _Call, request: Request) -> httpx.Response:
        """Holds a pull that the SuperLink accepted and had nothing for, until there is a message."""
        ticket = self._presence.ticket(call.node)
        answer = await self._forward(call)
        if answer.status_code != status.HTTP_200_OK or answer.content:
            return answer
        self._presence.settle(call.node, ticket)
        return await self._forward(call) if await self._message_arrives(request, call.node, ticket) else answer

    async def _message_arrives(self, request: Request, node: str, ticket: int) -> bool:
        """False also when the node hangs up, so that no message is handed to a dead connection."""
        news = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
        hang_up, woken = asyncio.ensure_future(request.receive()), asyncio.ensure_future(news.wait())
        try:
            with self._presence.holding(node, ticket, wake):
                await asyncio.wait((hang_up, woken), timeout=HOLD_S, return_when=asyncio.FIRST_COMPLETED)
            return not hang_up.done() and self._presence.ticket(node) > ticket
        finally:
            hang_up.cancel()
            woken.cancel()

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        return await anyio.to_thread.run_sync(work, limiter=self._threads)


class _Relay:
    """Passes a fleet call on to the process that runs the SuperLink."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            verify=ssl.create_default_context(cafile=self._link.state.ca_file),
            trust_env=False,
            timeout=_RELAY_TIMEOUT,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )

    async def forward(self, call: str, headers: Mapping[str, str], body: bytes) -> httpx.Response:
        notice = self._link.notice()
        if _RELAYED in headers or not notice.local_url:
            raise LinkLost("No process runs the SuperLink.")
        url = httpx.URL(f"{notice.local_url}/v1/fleet/{call}")
        if notice.machine != socket.gethostname() and url.host in (LOOPBACK, "::1"):
            url = url.copy_with(host=notice.machine)
        try:
            # Every process has a certificate for loopback from this folder's authority, whatever its machine.
            return await self._http.post(
                url, content=body, headers={**headers, _RELAYED: "1"}, extensions={"sni_hostname": LOOPBACK}
            )
        except httpx.HTTPError as error:
            raise LinkLost(f"The process that runs the SuperLink does not answer at {url.netloc.decode()}.") from error


async def _read(request: Request, call: str) -> bytes:
    body, limit = bytearray(), MAX_OBJECT_BYTES if call == "push-object" else MAX_CALL_BYTES
    try:
        async with asyncio.timeout(_BODY_WAIT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE)
        require_own_reply(call, bytes(body))
    except (ValueError, ClientDisconnect, TimeoutError):
        raise HTTPException(status.HTTP_400_BAD_REQUEST) from None
    return bytes(body)


def _passed_on(answer: httpx.Response) -> Response:
    headers = {name: value for name, value in answer.headers.items() if name.startswith("flwr-")}
    return Response(answer.content, answer.status_code, headers, answer.headers.get("content-type"))
