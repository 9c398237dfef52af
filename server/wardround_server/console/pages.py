"""What every page shares: the templates, the headers that confine them, and failures as pages."""

from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from wardround.protocol.counts import MIN_CASES
from wardround.protocol.methods import method_of
from wardround_server.api import admin, predictions, rounds, sites, studies
from wardround_server.api.access import MAX_INTEGER, GuardedRoute, may_call
from wardround_server.api.cookies import CONSOLE_HEADER, clear_cookie
from wardround_server.api.problems import Problem, ProblemResponse
from wardround_server.console.pulse import sign_in_of
from wardround_server.console.wording import cause_in_console, remedy_in_console, with_commands
from wardround_server.service import Coordinator
from wardround_server.store.callers import Identity

STATIC = Path(__file__).parent / "static"
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

templates = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals |= {"MIN_CASES": MIN_CASES, "method_of": method_of}
templates.globals |= {"cause_in_console": cause_in_console, "remedy_in_console": remedy_in_console}
templates.filters |= {
    "percent": lambda share: f"{100 * share:.1f}%",
    "points": lambda change: f"{100 * change:+.1f}".replace("-", "\N{MINUS SIGN}") if round(change, 3) else "0.0",
    "with_commands": with_commands,
    "moment": lambda at: f"{at:%Y-%m-%d %H:%M} UTC",
    "counted": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
}


@dataclass(frozen=True)
class _Viewer:
    """Whom a page is for. It offers them only what the API would allow."""

    request: Request

    @property
    def token(self) -> Identity | None:
        return getattr(self.request.state, "token", None)

    @property
    def is_at_coordinator(self) -> bool:
        return isinstance(self.request.app.state.service, Coordinator)

    @property
    def has_sign_on(self) -> bool:
        return self.request.app.state.provider is not None

    def classifies(self, study: str) -> bool:
        return self._may(predictions.predict, study)

    def manages(self, study: str) -> bool:
        return self.is_at_coordinator and self._may(rounds.start_round, study)

    def creates_studies(self) -> bool:
        return self.is_at_coordinator and self._may(studies.create_study)

    def sees_sites(self) -> bool:
        return self.is_at_coordinator and self._may(sites.list_sites)

    def invites(self) -> bool:
        return self.is_at_coordinator and self._may(sites.invite_site)

    def administers(self) -> bool:
        return self._may(admin.create_token)

    def _may(self, route: Callable[..., Any], study: str | None = None) -> bool:
        return self.token is not None and may_call(self.token, route, study)

    def page(self, template: str, status: int = HTTPStatus.OK, **context: object) -> HTMLResponse:
        frame = {"viewer": self, "path": self.request.url.path, "sign_in": sign_in_of(self.request)}
        text = templates.get_template(template).render(**frame, **context)
        return HTMLResponse(text, status, HEADERS)


Viewer = Annotated[_Viewer, Depends()]
Number = Annotated[int, Query(ge=0, le=MAX_INTEGER)]


def page_router() -> APIRouter:
    return APIRouter(route_class=GuardedRoute, include_in_schema=False)


def failure_in_console(request: Request, problem: Problem) -> Response | None:
    """A page for whoever followed an address, and the console's words for its scripts. None for a program."""
    path = request.scope["path"]
    is_page = request.method == "GET" and (path == "/" or path.startswith("/console/"))
    # Not by its Accept header, in which some HTTP libraries ask for HTML too.
    is_page = is_page or request.headers.get("sec-fetch-mode") == "navigate"
    is_script = CONSOLE_HEADER in request.headers
    if not is_page and not is_script:
        return None
    cause = cause_in_console(problem.code, problem.cause)
    remedy = remedy_in_console(problem.code, problem.remedy, bool(problem.choices))
    reworded = problem.model_copy(update={"cause": cause, "remedy": remedy, "detail": f"{cause} {remedy}"})
    # The page to sign in takes the cookie away, and would then not know why once it is really shown.
    if not is_page or (is_script and problem.status == HTTPStatus.UNAUTHORIZED):
        return ProblemResponse(reworded)
    return _failure_page(request, reworded)


def _failure_page(request: Request, problem: Problem) -> Response:
    """Signing in happens at the address that was asked for, so there is no redirect to trust."""
    viewer = _Viewer(request)
    if problem.status != HTTPStatus.UNAUTHORIZED:
        return viewer.page("problem.html", problem.status, problem=problem)
    if problem.code == "token_missing":
        return viewer.page("sign_in.html", HTTPStatus.OK if request.url.path == "/" else problem.status, problem=None)
    response = viewer.page("sign_in.html", problem.status, problem=problem)
    # Any site can send a browser to a sign-on that fails, and must not sign it out that way.
    if problem.code != "sign_on_failed":
        clear_cookie(request, response)
    return response
