"""The only way from the public port to the SuperLink, whose Control API would obey anyone."""

import asyncio

from fastapi import APIRouter, HTTPException, Request, Response, status
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from wardround.protocol.exchange import PART_BYTES
from wardround_server.flower.link import Link, LinkLost
from wardround_server.flower.presence import Presence
from wardround_server.flower.superlink import FLEET_CALLS, caller

# A reply's list of parts has to fit in one call, which bounds a reply at about 1 GB.
MAX_CALL_BYTES = 16 << 10
MAX_OBJECT_BYTES = PART_BYTES + MAX_CALL_BYTES
# A node sleeps 3 s after an empty pull, and gives up on a call after 30 s.
HOLD_S = 20
_START_WAIT_S = 10


def fleet_router(link: Link) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.post("/v1/fleet/{call}")
    async def fleet(call: str, request: Request) -> Response:
        if call not in FLEET_CALLS:
            raise HTTPException(status.HTTP_404_NOT_FOUND)
        try:
            body = await _read(request, MAX_OBJECT_BYTES if call == "push-object" else MAX_CALL_BYTES)
            node = caller(call, body)
        except (ValueError, ClientDisconnect):
            raise HTTPException(status.HTTP_400_BAD_REQUEST) from None
        if call == "pull-messages" and node:
            return await _pull(link, request, node, body)
        return await _forward(link, request, call, node, body)

    return router


async def _read(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE)
    return bytes(body)


async def _forward(link: Link, request: Request, call: str, node: str | None, body: bytes) -> Response:
    try:
        answer = await run_in_threadpool(lambda: link.superlink(_START_WAIT_S).forward(call, request.headers, body))
    except LinkLost:
        raise HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE) from None
    if answer.is_success and node:
        link.presence.heard(node)
        if call == "deactivate-node":
            link.presence.left(node)
    headers = {name: value for name, value in answer.headers.items() if name.startswith("flwr-")}
    return Response(answer.content, answer.status_code, headers, answer.headers.get("content-type"))


async def _pull(link: Link, request: Request, node: str, body: bytes) -> Response:
    """Holds a pull that the SuperLink accepted and had nothing for, until there is a message."""
    ticket = link.presence.ticket(node)
    response = await _forward(link, request, "pull-messages", node, body)
    if response.status_code != status.HTTP_200_OK or response.body:
        return response
    link.presence.settle(node, ticket)
    if await _message_arrives(link.presence, request, node, ticket):
        return await _forward(link, request, "pull-messages", node, body)
    return response


async def _message_arrives(presence: Presence, request: Request, node: str, ticket: int) -> bool:
    """False also when the node hangs up, so that no message is handed to a dead connection."""
    loop, news = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        loop.call_soon_threadsafe(news.set)

    hang_up, woken = asyncio.ensure_future(request.receive()), asyncio.ensure_future(news.wait())
    try:
        with presence.holding(node, ticket, wake):
            await asyncio.wait((hang_up, woken), timeout=HOLD_S, return_when=asyncio.FIRST_COMPLETED)
        return not hang_up.done() and presence.ticket(node) > ticket
    finally:
        hang_up.cancel()
        woken.cancel()
