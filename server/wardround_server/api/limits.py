"""Rate limits. Each refusal is made at once, and says when to try again."""

import math
import time
from collections import Counter
from collections.abc import Hashable
from http import HTTPStatus

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wardround.errors import WardroundError
from wardround_server.api.access import bearer_of
from wardround_server.api.cookies import read_cookie
from wardround_server.api.problems import problem_response
from wardround_server.store import sign_ins

RATE_PERIOD_S = 10
MAX_FAILURES = 60
FAILURE_PERIOD_S = 60
# Sites and health checks must always get through. The gateway has limits of its own.
_EXEMPT = ("/v1/fleet/", "/healthz", "/readyz", "/metrics")
_ENROLMENT = ("POST", "/v1/sites")


class Allowance:
    """So many uses for each key in each period. It forgets all keys when a period ends, which bounds its memory."""

    def __init__(self, uses: int, period_s: float) -> None:
        self._uses, self._period_s = uses, period_s
        self._used: Counter[Hashable] = Counter()
        self._ends_at = -math.inf

    def use(self, key: Hashable) -> int:
        """0 if this use is allowed, or else the seconds until one will be."""
        now = time.monotonic()
        if now >= self._ends_at:
            self._used.clear()
            self._ends_at = now + self._period_s
        self._used[key] += 1
        return 0 if self._used[key] <= self._uses else math.ceil(self._ends_at - now)


class RateLimits:
    """Only the event loop runs this, so it needs no locks. Each process counts for itself."""

    def __init__(self, app: ASGIApp, rate_per_s: int) -> None:
        self._app, self._rate_per_s = app, rate_per_s
        self._by_token = Allowance(rate_per_s * RATE_PERIOD_S, RATE_PERIOD_S)
        self._failures = Allowance(MAX_FAILURES, FAILURE_PERIOD_S)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith(_EXEMPT):
            return await self._app(scope, receive, send)
        token = _mark_of(Request(scope))
        wait_s = self._by_token.use(token) if token else 0
        if wait_s:
            return await self._too_fast(wait_s)(scope, receive, send)
        return await self._app(scope, receive, self._counting_failures(scope, receive, send, bool(token)))

    def _counting_failures(self, scope: Scope, receive: Receive, send: Send, has_token: bool) -> Send:
        """A good token or invitation always works: a whole hospital may share the address of one that fails."""
        enrolling = (scope["method"], scope["path"]) == _ENROLMENT
        is_replaced = False
        address = (scope.get("client") or [None])[0]

        async def counted(message: Message) -> None:
            nonlocal is_replaced
            status = message.get("status", HTTPStatus.OK)
            has_failed = 400 <= status < 500 if enrolling else has_token and status == HTTPStatus.UNAUTHORIZED
            wait_s = self._failures.use(address) if has_failed else 0
            if wait_s:
                is_replaced = True
                await _failing(wait_s)(scope, receive, send)
            elif not is_replaced:
                await send(message)

        return counted

    def _too_fast(self, wait_s: int) -> ASGIApp:
        cause = f"The token has made over {self._rate_per_s * RATE_PERIOD_S:,} requests in {RATE_PERIOD_S} seconds."
        remedy = f"Try again in {wait_s} s, or ask the operator to raise --rate-limit."
        return _refusal(WardroundError("rate_limited", cause, remedy), wait_s)


def _mark_of(request: Request) -> str:
    """The same for a token and for every browser that signed in with it. Empty for a caller with neither."""
    secret = bearer_of(request)
    return sign_ins.mark_of_token(secret) if secret else sign_ins.mark_of_cookie(read_cookie(request))


def _failing(wait_s: int) -> ASGIApp:
    cause = f"This token or invitation was refused, like over {MAX_FAILURES} from this address within a minute."
    remedy = f"Check it, and look for a program that keeps trying an old one. In {wait_s} s you are told the reason."
    return _refusal(WardroundError("too_many_failures", cause, remedy), wait_s)


def _refusal(error: WardroundError, wait_s: int) -> ASGIApp:
    return problem_response(HTTPStatus.TOO_MANY_REQUESTS, error, {"Retry-After": str(wait_s)})
