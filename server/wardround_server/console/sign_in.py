"""Trades a token for a cookie, and takes the cookie back."""

from fastapi import APIRouter, Request, Response

from wardround_server.api.access import GuardedRoute, TheService, allow, bearer_of
from wardround_server.api.cookies import clear_cookie, read_cookie, set_attempt, set_cookie
from wardround_server.refusals import Unauthenticated
from wardround_server.sign_on.attempt import Attempt
from wardround_server.store import sign_ins, tokens

_ASKS_ANEW_FOR_S = 30 * 24 * 3600

router = APIRouter(route_class=GuardedRoute, include_in_schema=False)


@router.post("/console/sign-in", status_code=204)
@allow("admin", "coordinator", "clinician", any_study=True)
def sign_in(request: Request, response: Response, service: TheService) -> None:
    """The token comes as on any other route. No other site can send that header, and so none can sign a browser in."""
    if not bearer_of(request):
        raise Unauthenticated("token_missing", "A cookie cannot renew itself.", "Sign in with your token.")
    with service.database.writing() as session:
        # Not an access token of the sign-on provider, which the cookie would outlast.
        token = tokens.authenticate(session, bearer_of(request))
        sign_ins.end(session, read_cookie(request))
        set_cookie(request, response, sign_ins.begin(session, token))


@router.post("/console/sign-out", status_code=204)
@allow("admin", "coordinator", "clinician", any_study=True)
def sign_out(request: Request, response: Response, service: TheService) -> None:
    with service.database.writing() as session:
        sign_ins.end(session, read_cookie(request))
    clear_cookie(request, response)
    if request.app.state.provider:
        set_attempt(request, response, Attempt.begin("/").cookie, _ASKS_ANEW_FOR_S)
