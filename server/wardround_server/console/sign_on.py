"""Sends a browser to the sign-on provider, and gives it a cookie when it comes back."""

import logging
from datetime import timedelta
from typing import TYPE_CHECKING

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from wardround.errors import WardroundError
from wardround_server.api.access import TheService, allow
from wardround_server.api.cookies import clear_attempt, read_attempt, set_attempt, set_cookie
from wardround_server.console.pages import Viewer, page_router
from wardround_server.sign_on.attempt import LASTS_S, Attempt
from wardround_server.store import sign_ins

if TYPE_CHECKING:
    from wardround_server.sign_on.provider import Provider

RETURN_PATH = "/console/sign-on/done"

router = page_router()
log = logging.getLogger(__name__)


@router.get("/console/sign-on")
@allow(work="sign-ons")
def begin_sign_on(request: Request, page: str = "/") -> Response:
    provider: Provider = request.app.state.provider
    attempt = Attempt.begin(page)
    # A sign-out or a failure leaves an attempt behind. On a ward's computer, the next person may be someone else.
    url = provider.sign_in_url(attempt, _redirect_uri(request), asks_anew=bool(read_attempt(request)))
    response = RedirectResponse(url, 303)
    set_attempt(request, response, attempt.cookie, LASTS_S)
    return response


@router.get(RETURN_PATH)
@allow(work="sign-ons")
def finish_sign_on(request: Request, viewer: Viewer, service: TheService) -> Response:
    provider: Provider = request.app.state.provider
    attempt = Attempt.from_cookie(read_attempt(request))
    try:
        person = provider.finish(attempt, _redirect_uri(request), request.query_params)
        identity = provider.settings.identity_of(person)
    except WardroundError as error:
        if attempt:
            log.warning("A sign-on failed. %s", error.cause)
        raise
    assert attempt
    with service.database.writing() as session:
        cookie = sign_ins.begin_for_person(session, person, timedelta(hours=provider.settings.hours))
    # A redirect would still count as the provider's doing, and the browser would hold the strict cookie back.
    response = viewer.page("signed_on.html", name=identity.name, onward=attempt.page)
    set_cookie(request, response, cookie)
    clear_attempt(request, response)
    return response


def _redirect_uri(request: Request) -> str:
    """At the name that this browser uses, where its cookies are. The provider takes only those that are registered."""
    return f"https://{request.url.netloc}{RETURN_PATH}"
