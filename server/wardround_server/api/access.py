"""Who may call a route, and how much they may send. Both are settled before any of the body is read."""

from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import anyio
from fastapi import APIRouter, Depends, Path, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from sqlalchemy.orm import Session
from starlette.types import Message

from wardround.protocol.base import Name
from wardround.protocol.views import Role
from wardround_server.api.cookies import read_cookie, require_own_page
from wardround_server.api.load import Work, paced
from wardround_server.api.problems import MEDIA_TYPE, Problem
from wardround_server.refusals import Forbidden, TooLarge, Unauthenticated
from wardround_server.service import Coordinator, Service
from wardround_server.store import sign_ins, tokens
from wardround_server.store.callers import Identity

if TYPE_CHECKING:
    from wardround_server.sign_on.provider import Provider

MAX_JSON_BYTES = 1 << 20
MAX_BYTES_WITHOUT_TOKEN = 16 << 10
MAX_INTEGER = 2**31 - 1
LOOKUP_THREADS = 4

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
Found = TypeVar("Found")
_BEARER = HTTPBearer(auto_error=False)


@dataclass(frozen=True)
class Access:
    """Who may call a route. With no `roles`, no token is needed.

    `any_study` admits a token for one study to a route for none. `work` is the kind of place that a request takes.
    """

    roles: tuple[Role, ...]
    max_bytes: int
    any_study: bool
    work: Work | None


ACCESS: dict[Callable[..., Any], Access] = {}


def allow(
    *roles: Role, max_bytes: int = MAX_JSON_BYTES, any_study: bool = False, work: Work | None = "other requests"
) -> Callable[[Endpoint], Endpoint]:
    def mark(endpoint: Endpoint) -> Endpoint:
        ACCESS[endpoint] = Access(roles, max_bytes if roles else MAX_BYTES_WITHOUT_TOKEN, any_study, work)
        return endpoint

    return mark


def allow_like(route: Callable[..., Any]) -> Callable[[Endpoint], Endpoint]:
    """For a page that shows what `route` answers."""
    return allow(*ACCESS[route].roles, any_study=ACCESS[route].any_study)


def may_call(caller: Identity, route: Callable[..., Any], study: str | None = None) -> bool:
    try:
        _authorize(caller, ACCESS[route], study)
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
            admitted, token_id = await _admit(request, self.access)
            work = self.access.work
            with request.app.state.places.taken(work, token_id) if work else nullcontext():
                response = await handle(admitted)
            # A cache keeps away from an answer to a bearer token by itself, but not from one to a cookie.
            response.headers["Cache-Control"] = "no-store"
            return response

        return guarded


def bearer_of(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


async def _admit(request: Request, access: Access) -> tuple[Request, int | str | None]:
    """The request with its body limited, and the id of its caller."""
    if not access.roles:
        limited = _limited(request, access)
        # All of it, before it takes a place: a stranger who sends slowly is then in nobody's way.
        await limited.body()
        return limited, None
    # The page that tells of a refusal also says who is signed in.
    caller = request.state.token = await _authenticate(request)
    request.state.token = _authorize(caller, access, request.path_params.get("study"))
    return _limited(request, access), caller.id


async def _authenticate(request: Request) -> Identity:
    provider: Provider | None = request.app.state.provider
    secret = bearer_of(request)
    if secret and provider and not secret.startswith(tokens.PREFIX):
        # Apart from the other lookups, so that tokens work while the provider is slow.
        person = await anyio.to_thread.run_sync(provider.holder_of, secret, limiter=request.app.state.provider_calls)
        return provider.settings.identity_of(person)
    if secret:
        return tokens.identity_of(await _look_up(request, tokens.authenticate, secret))
    if not read_cookie(request):
        cause = "The request has no token."
        raise Unauthenticated("token_missing", cause, "Send the header Authorization: Bearer TOKEN.")
    require_own_page(request)
    found = await _look_up(request, sign_ins.authenticate, read_cookie(request))
    if isinstance(found, Identity):
        return found
    if provider and provider.settings.named_among(found.groups):
        return provider.settings.identity_of(found)
    raise sign_ins.signed_out()


async def _look_up(request: Request, authenticate: Callable[[Session, str], Found], secret: str) -> Found:
    def look_up() -> Found:
        with request.app.state.service.database.reading() as session:
            return authenticate(session, secret)

    # On threads of its own, so that a refusal for overload does not wait for the work that causes it.
    return await anyio.to_thread.run_sync(look_up, limiter=request.app.state.lookups)


def _authorize(caller: Identity, access: Access, study: str | None) -> Identity:
    """The caller, with the strongest grant that admits them first."""
    with_role = [grant for grant in caller.grants if grant.role in access.roles]
    if not with_role:
        roles = " and ".join(dict.fromkeys(grant.role for grant in caller.grants))
        raise Forbidden(
            "role_forbidden",
            f"This needs the role {' or '.join(access.roles)}, and {caller.name} has the role {roles}.",
            "Ask the admin for that role.",
        )
    for grant in with_role:
        if access.any_study or grant.study in (None, study):
            return replace(caller, grants=tuple(dict.fromkeys([grant, *caller.grants])))
    studies = " and ".join(dict.fromkeys(str(grant.study) for grant in with_role))
    raise Forbidden(
        "study_forbidden",
        f"{caller.name} may do this for the study {studies} alone.",
        "Ask the admin for wider access.",
    )


def _limited(request: Request, access: Access) -> Request:
    receive_in_time = paced(request.receive, has_token=bool(access.roles))
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await receive_in_time()
        received += len(message.get("body", b""))
        _require_size(received, access.max_bytes)
        return message

    _require_size(int(request.headers.get("content-length", 0)), access.max_bytes)
    return Request(request.scope, receive)


def _require_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise TooLarge(
            "body_too_large", f"The body is over this route's limit of {limit}.", "Send less in one request."
        )


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _caller(request: Request) -> Identity:
    return request.state.token


async def _actor(request: Request) -> str:
    return request.state.token.actor


TheService = Annotated[Service, Depends(_service)]
TheCoordinator = Annotated[Coordinator, Depends(_service)]
Caller = Annotated[Identity, Depends(_caller)]
Actor = Annotated[str, Depends(_actor)]
NameInPath = Annotated[Name, Path()]
NumberInPath = Annotated[int, Path(ge=0, le=MAX_INTEGER)]
