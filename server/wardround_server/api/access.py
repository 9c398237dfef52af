"""Who may call a route, and how much they may send. Both are settled before any of the body is read."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from sqlalchemy.orm import Session
from starlette.types import Message

from wardround.protocol.base import Name
from wardround.protocol.views import Role
from wardround_server.api.cookies import read_cookie, require_own_page
from wardround_server.api.problems import MEDIA_TYPE, Problem
from wardround_server.refusals import Forbidden, Stalled, TooLarge, Unauthenticated
from wardround_server.service import Coordinator, Service
from wardround_server.store import sign_ins, tokens
from wardround_server.store.tables import TokenRow

MAX_JSON_BYTES = 1 << 20
MAX_SILENCE_S = 60
MAX_INTEGER = 2**31 - 1

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
_BEARER = HTTPBearer(auto_error=False)


@dataclass(frozen=True)
class Access:
    """With no `roles`, no token is needed. `any_study` admits a token for one study to a route for none."""

    roles: tuple[Role, ...]
    max_bytes: int
    any_study: bool


ACCESS: dict[Callable[..., Any], Access] = {}


def allow(*roles: Role, max_bytes: int = MAX_JSON_BYTES, any_study: bool = False) -> Callable[[Endpoint], Endpoint]:
    def mark(endpoint: Endpoint) -> Endpoint:
        ACCESS[endpoint] = Access(roles, max_bytes, any_study)
        return endpoint

    return mark


def allow_like(route: Callable[..., Any]) -> Callable[[Endpoint], Endpoint]:
    """For a page that shows what `route` answers."""
    return allow(*ACCESS[route].roles, any_study=ACCESS[route].any_study)


def may_call(token: TokenRow, route: Callable[..., Any], study: str | None = None) -> bool:
    try:
        _authorize(token, ACCESS[route], study)
    except Forbidden:
        return False
    return True


def guarded_router(tag: str) -> APIRouter:
    """A route without `@allow` cannot be added to it."""
    problem = {"description": "A problem", "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    return APIRouter(route_class=GuardedRoute, tags=[tag], responses={"default": problem})


class GuardedRoute(APIRoute):
    """FastAPI reads a body before it runs dependencies, so the check cannot be one."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self.access = ACCESS[endpoint]
        if self.access.roles:
            options["dependencies"] = [Depends(_BEARER)]
            options["description"] = f"{endpoint.__doc__ or ''}\n\nRoles: {', '.join(self.access.roles)}."
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if self.access.roles:
                request.state.token = await _authenticate(request)
                _authorize(request.state.token, self.access, request.path_params.get("study"))
            response = await handle(_limited(request, self.access.max_bytes))
            # A cache keeps away from an answer to a bearer token by itself, but not from one to a cookie.
            response.headers["Cache-Control"] = "no-store"
            return response

        return guarded


def bearer_of(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


async def _authenticate(request: Request) -> TokenRow:
    def look_up(authenticate: Callable[[Session, str], TokenRow], secret: str) -> TokenRow:
        with request.app.state.service.database.reading() as session:
            return authenticate(session, secret)

    if secret := bearer_of(request):
        return await run_in_threadpool(look_up, tokens.authenticate, secret)
    if cookie := read_cookie(request):
        require_own_page(request)
        return await run_in_threadpool(look_up, sign_ins.authenticate, cookie)
    raise Unauthenticated("token_missing", "The request has no token.", "Send the header Authorization: Bearer TOKEN.")


def _authorize(token: TokenRow, access: Access, study: str | None) -> None:
    if token.role not in access.roles:
        raise Forbidden(
            "role_forbidden",
            f"This needs the role {' or '.join(access.roles)}, and the token has the role {token.role}.",
            "Use another token, or ask the admin for one with that role.",
        )
    if token.study not in (None, study) and not access.any_study:
        raise Forbidden(
            "study_forbidden",
            f"The token is for the study {token.study} alone.",
            "Use another token, or ask the admin for a wider one.",
        )


def _limited(request: Request, max_bytes: int) -> Request:
    received = 0

    def check(size: int) -> None:
        if size > max_bytes:
            cause = f"The body is over this route's limit of {max_bytes >> 20} MiB."
            raise TooLarge("body_too_large", cause, "Send less in one request.")

    async def receive() -> Message:
        nonlocal received
        try:
            # A dropped VPN closes nothing, and would hold its place among the predictions for ever.
            async with asyncio.timeout(MAX_SILENCE_S):
                message = await request.receive()
        except TimeoutError:
            cause = f"No more of the body came for {MAX_SILENCE_S} seconds."
            raise Stalled("body_stalled", cause, "Check the network, and send it again.") from None
        received += len(message.get("body", b""))
        check(received)
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _caller(request: Request) -> TokenRow:
    return request.state.token


async def _actor(request: Request) -> str:
    return tokens.actor_of(request.state.token)


TheService = Annotated[Service, Depends(_service)]
TheCoordinator = Annotated[Coordinator, Depends(_service)]
Caller = Annotated[TokenRow, Depends(_caller)]
Actor = Annotated[str, Depends(_actor)]
NameInPath = Annotated[Name, Path()]
NumberInPath = Annotated[int, Path(ge=0, le=MAX_INTEGER)]
