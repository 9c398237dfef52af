"""Every failure as application/problem+json, with a stable code, the cause and the remedy."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from wardround.errors import ChoiceNeeded, InputError, MismatchError, WardroundError
from wardround.protocol.base import describe
from wardround_server import refusals

MEDIA_TYPE = "application/problem+json"
_EXPECTED = WardroundError, RequestValidationError, HTTPException, ClientDisconnect
_STATUS = {
    refusals.Unauthenticated: 401,
    refusals.Forbidden: 403,
    refusals.NotFound: 404,
    refusals.Stalled: 408,
    refusals.Conflict: 409,
    MismatchError: 409,
    refusals.Gone: 410,
    refusals.TooLarge: 413,
    InputError: 422,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}
_SEE_DOCS = "The page /docs describes every route."
_HTTP_CAUSES = {
    400: ("request_unreadable", "The request's body cannot be read."),
    404: ("route_not_found", "There is no such route."),
    405: ("method_not_allowed", "The route does not take this method."),
}


class Problem(BaseModel):
    """RFC 9457, with some fields more. `detail` is the cause and the remedy in one."""

    title: str
    status: int
    detail: str
    code: str
    cause: str
    remedy: str
    choices: Mapping[str, Sequence[str]] | None = Field(
        default=None, description="For a scan with several volumes or segments: what each `pick` could be"
    )


class ProblemResponse(Response):
    """The console answers a person's failure in its own way, wherever that came from."""

    def __init__(self, problem: Problem, headers: Mapping[str, str] | None = None) -> None:
        # Plain `json` escapes what is not valid Unicode, as a refused field's name may be.
        content = json.dumps(problem.model_dump(exclude_none=True))
        super().__init__(content, problem.status, headers or _HEADERS.get(problem.status), MEDIA_TYPE)
        self.problem = problem

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        response = request.app.state.failure_in_console(request, self.problem) or self
        await Response.__call__(response, scope, receive, send)


def answer_failures_as_problems(app: FastAPI) -> None:
    # Starlette logs what reaches the handler for `Exception`, so the expected kinds are named too.
    for kind in (*_EXPECTED, Exception):
        app.add_exception_handler(kind, answer_failure)


async def answer_failure(request: Request, error: Exception) -> Response:
    match error:
        case WardroundError():
            return problem_response(next((s for kind, s in _STATUS.items() if isinstance(error, kind)), 503), error)
        case HTTPException(__cause__=WardroundError() as cause):
            # FastAPI wraps whatever is raised while it reads a body.
            return await answer_failure(request, cause)
        case HTTPException():
            code, text = _HTTP_CAUSES.get(error.status_code, (f"http_{error.status_code}", f"{error.detail}."))
            return problem_response(error.status_code, WardroundError(code, text, _SEE_DOCS), error.headers)
        case RequestValidationError():
            return problem_response(422, _invalid(error))
        case ClientDisconnect():
            return problem_response(400, WardroundError(*_HTTP_CAUSES[400], "Send it again."))
    remedy = "Try again. If it happens again, ask the coordinator's operator to read its log."
    if isinstance(error, OperationalError):
        return problem_response(503, WardroundError("database_unavailable", "The database does not answer.", remedy))
    return problem_response(500, WardroundError("internal_error", "The coordinator hit an unexpected error.", remedy))


def _invalid(error: RequestValidationError) -> WardroundError:
    if isinstance(error.body, bytes):
        cause = "The body is not marked as JSON."
        return WardroundError("request_invalid", cause, "Send the header Content-Type: application/json.")
    cause = f"The request is not valid: {describe(error.errors())}."
    return WardroundError("request_invalid", cause, f"Correct it and send it again. {_SEE_DOCS}")


def problem_response(status: int, error: WardroundError, headers: Mapping[str, str] | None = None) -> Response:
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=str(error),
        code=error.code,
        cause=error.cause,
        remedy=error.remedy,
        choices=error.choices if isinstance(error, ChoiceNeeded) else None,
    )
    return ProblemResponse(problem, headers)
