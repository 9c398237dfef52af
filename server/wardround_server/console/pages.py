"""What every page shares: the templates, the headers that confine them, and failures as pages."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from sqlalchemy.exc import OperationalError

from wardround.protocol.methods import method_of
from wardround_server.api import predictions, rounds, sites, studies
from wardround_server.api.access import GuardedRoute, may_call
from wardround_server.api.cookies import clear_cookie
from wardround_server.api.problems import EXPECTED, Problem, answer_failure
from wardround_server.console.figures import MIN_CASES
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
templates.filters |= {
    "percent": lambda share: f"{100 * share:.1f}%",
    "points": lambda change: f"{100 * change:+.1f}".replace("-", "\N{MINUS SIGN}") if round(change, 3) else "0.0",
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

    def _may(self, route: Callable[..., Any], study: str | None = None) -> bool:
        return self.token is not None and may_call(self.token, route, study)

    def page(self, template: str, status: int = HTTPStatus.OK, **context: object) -> HTMLResponse:
        text = templates.get_template(template).render(viewer=self, path=self.request.url.path, **context)
        return HTMLResponse(text, status, HEADERS)


Viewer = Annotated[_Viewer, Depends()]


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


class _PageRoute(GuardedRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def shown(request: Request) -> Response:
            try:
                return await handle(request)
            except (*EXPECTED, OperationalError) as error:
                answer = await answer_failure(request, error)
                return _failure_page(request, Problem.model_validate_json(bytes(answer.body)))

        return shown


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
