"""The console's cookie. A browser also sends it when another site asks, so alone it may change nothing."""

from fastapi import Request, Response

from wardround_server.refusals import Forbidden

CONSOLE_HEADER = "X-Wardround-Console"
_ATTEMPT = "-sign-on"


def read_cookie(request: Request) -> str:
    return request.cookies.get(_name(request), "")


def set_cookie(request: Request, response: Response, value: str) -> None:
    """With no date of its own, it goes when the browser closes."""
    response.set_cookie(_name(request), value, secure=True, httponly=True, samesite="strict")


def clear_cookie(request: Request, response: Response) -> None:
    response.delete_cookie(_name(request), secure=True, httponly=True, samesite="strict")


def read_attempt(request: Request) -> str:
    return request.cookies.get(_name(request) + _ATTEMPT, "")


def set_attempt(request: Request, response: Response, value: str, lasts_s: int) -> None:
    """This one must come along when the sign-on provider sends the browser back."""
    response.set_cookie(_name(request) + _ATTEMPT, value, max_age=lasts_s, secure=True, httponly=True, samesite="lax")


def clear_attempt(request: Request, response: Response) -> None:
    response.delete_cookie(_name(request) + _ATTEMPT, secure=True, httponly=True)


def _name(request: Request) -> str:
    """Browsers do not tell ports apart, and one machine may run a coordinator and `serve --model`."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"__Host-wardround-{port if port.isascii() and port.isdigit() else 443}"


def require_own_page(request: Request) -> None:
    """Another origin can add a header only if CORS lets it, and nothing here does. The browser's own word on
    where the request comes from still holds if a proxy should.
    """
    headers = request.headers
    if request.method in ("GET", "HEAD"):
        return
    if CONSOLE_HEADER not in headers or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise Forbidden(
            "cross_site_request",
            "The request has the console's cookie, and does not come from one of its pages.",
            "Use the console itself. A program sends the header Authorization: Bearer TOKEN.",
        )
