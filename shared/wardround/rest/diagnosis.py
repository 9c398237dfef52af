"""Calls the coordinator as the site would, and names the first layer that fails."""

import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx

from wardround.errors import InputError, MismatchError
from wardround.protocol.versions import Versions
from wardround.rest.proxies import PROXY_CA_VARIABLE, open_http, proxy_for

# Flower refuses a node's signature outside these.
MAX_FAST_S = 5
MAX_SLOW_S = 300
_TIMEOUT_S = 15
_OUT_OF_DATE = (9, 10)  # OpenSSL's codes for a certificate that is not yet valid, and one that has expired
_WRONG_NAME = (62, 64)
_SET_CLOCK = "Set this machine's clock, with `timedatectl set-ntp true` for example."
_NEW_INVITATION = "Ask the coordinator for a new invitation, and run `wardround site join` with it."

Cause = TypeVar("Cause", bound=BaseException)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    check: str
    ok: bool
    found: str
    remedy: str | None = None


def passed(check: str, found: str) -> Finding:
    return Finding(check, True, found)


def failed(check: str, found: str, remedy: str) -> Finding:
    return Finding(check, False, found, remedy)


def check_connection(address: str, trust: ssl.SSLContext, token: str | None) -> Iterator[Finding]:
    """A site that has not joined yet has no `token`."""
    try:
        proxy = proxy_for(address)
    except InputError as error:
        yield failed("proxy", error.cause, error.remedy)
        return
    try:
        with open_http(address, trust, timeout=_TIMEOUT_S) as client:
            health = client.get("/healthz")
            yield from _check_answer(client, health, token, proxy)
    except httpx.RequestError as error:
        yield _explain(error, httpx.URL(address), proxy)


def _check_answer(
    client: httpx.Client, health: httpx.Response, token: str | None, proxy: str | None
) -> Iterator[Finding]:
    received = datetime.now(UTC)
    try:
        versions = Versions.model_validate(health.json()["versions"])
        fast_s = (received - parsedate_to_datetime(health.headers["date"])).total_seconds()
    except (ValueError, KeyError, TypeError):
        found = f"{client.base_url} answers with HTTP {health.status_code}, but not as a coordinator does."
        remedy = "Ask the coordinator whether it runs at this address, and your network's staff whether it is blocked."
        yield failed("proxy" if proxy else "connection", found, remedy)
        return
    host = client.base_url.host
    yield passed("proxy", f"{_shown(proxy)} passes calls on." if proxy else "None is used.")
    yield passed("name lookup", f"{host} is known{' to the proxy' if proxy else ''}.")
    yield passed("TLS", f"{client.base_url} answers with a trusted certificate.")
    yield _check_clock(fast_s, health.elapsed.total_seconds())
    yield _check_versions(versions)
    if token:
        yield _check_key(client, token)


def _check_clock(fast_s: float, call_s: float) -> Finding:
    """The Date header is rounded down and renewed once a second, so a true clock seems up to 2 s fast."""
    if -MAX_SLOW_S <= fast_s <= MAX_FAST_S + 1 + call_s:
        return passed("clock", "It agrees with the coordinator's.")
    found = f"It is {abs(fast_s):,.0f} s {'ahead of' if fast_s > 0 else 'behind'} the coordinator's."
    limits = f"It may be {MAX_FAST_S} s ahead or {MAX_SLOW_S} s behind."
    return failed("clock", f"{found} {limits}", f"{_SET_CLOCK} If it is right, tell the coordinator.")


def _check_versions(versions: Versions) -> Finding:
    try:
        versions.require_same("The coordinator")
    except MismatchError as error:
        return failed("version", error.cause, error.remedy)
    return passed("version", f"Both sides use protocol {versions.protocol} and preprocessing {versions.preprocessing}.")


def _check_key(client: httpx.Client, token: str) -> Finding:
    """A site's token and key end together. A live token is refused here too, but for its role."""
    status = client.get("/v1/studies", headers={"Authorization": f"Bearer {token}"}).status_code
    if status in (httpx.codes.OK, httpx.codes.FORBIDDEN):
        return passed("key", "The coordinator accepts this site.")
    if status == httpx.codes.UNAUTHORIZED:
        return failed("key", "The coordinator has revoked or replaced this site's key.", _NEW_INVITATION)
    return failed("connection", f"The coordinator answers with HTTP {status}.", "Try again later, or tell it so.")


def _explain(error: Exception, url: httpx.URL, proxy: str | None) -> Finding:
    certificate = _cause(error, ssl.SSLCertVerificationError)
    if certificate:
        return _explain_certificate(certificate, url)
    if proxy:
        return _explain_proxy(error, url, proxy)
    if _cause(error, socket.gaierror):
        remedy = "Check this machine's DNS. If it reaches the internet only through a proxy, set HTTPS_PROXY."
        return failed("name lookup", f"The name {url.host} is not known here.", remedy)
    handshake = _cause(error, ssl.SSLError)
    if handshake:
        found = f"{url} does not speak TLS as a coordinator does ({handshake.reason})."
        return failed("TLS", found, "Ask the coordinator whether this is its address and port.")
    remedy = f"Open the firewall to port {url.port or 443}, or set HTTPS_PROXY. Ask the coordinator whether it runs."
    return failed("connection", f"{url} does not answer: {_reason(error)}.", remedy)


def _explain_certificate(error: ssl.SSLCertVerificationError, url: httpx.URL) -> Finding:
    found = f"The certificate shown for {url.host} is refused: {error.verify_message.rstrip('.')}."
    if error.verify_code in _OUT_OF_DATE:
        today = f"This machine takes today for {datetime.now(UTC):%Y-%m-%d}."
        return failed("clock", f"{found} {today}", f"{_SET_CLOCK} If it is right, the certificate needs renewing.")
    if error.verify_code in _WRONG_NAME:
        return failed("TLS", found, "Ask the coordinator to serve a certificate for this name: see its --public-url.")
    remedy = f"If a proxy has its own certificate authority, name that file in {PROXY_CA_VARIABLE}. If not: "
    return failed("TLS", found, remedy + _NEW_INVITATION.lower())


def _explain_proxy(error: Exception, url: httpx.URL, proxy: str) -> Finding:
    if not isinstance(error, httpx.ProxyError):
        found = f"The call through {_shown(proxy)} fails: {_reason(error)}."
        remedy = "Check that it runs, and its scheme, name and port in HTTPS_PROXY or ALL_PROXY."
        return failed("proxy", found, remedy)
    found = f"{_shown(proxy)} refuses the call: {_reason(error)}."
    if str(error).startswith(("407", "Requested", "Invalid username")):
        return failed("proxy", found, "Give its login, as in HTTPS_PROXY=http://user:password@host:port.")
    return failed("proxy", found, f"Ask its operator to allow {url.host}, port {url.port or 443}, and to look it up.")


def _cause(error: BaseException | None, kind: type[Cause]) -> Cause | None:
    if error is None or isinstance(error, kind):
        return error
    return _cause(error.__cause__ or error.__context__, kind)


def _reason(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__


def _shown(proxy: str) -> str:
    """Without its password."""
    return f"The proxy {httpx.URL(proxy).netloc.decode()}"
