"""HTTPS calls to one coordinator. Every failure is a `WardroundError`, and a busy coordinator is waited for."""

import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx
from tenacity import RetryCallState, retry, retry_if_exception_type, stop_after_attempt

from wardround.errors import InputError, Unreachable, WardroundError
from wardround.rest.proxies import PROXY_CA_VARIABLE, open_http, proxy_for, reading_authority, through_proxies

_BAD_INPUT = {400, 404, 413, 415, 422}
# Creating a study may wait for the coordinator to download a backbone.
_TIMEOUT = httpx.Timeout(600, connect=10)
# A request that is refused with one of these has had no effect, so a batch waits its turn instead of failing.
_TRY_LATER = {"busy", "rate_limited"}
_TRIES = 15
_LONGEST_PAUSE_S = 120
_CHUNK_BYTES = 1 << 20

# Takes the bytes of a file that have arrived, and its size.
OnBytes = Callable[[int, int], None]


class _Busy(Exception):
    """The coordinator, or a proxy before it, asks to be left alone for `pause_s`."""

    def __init__(self, problem: WardroundError, pause_s: int) -> None:
        self.problem = problem
        self.pause_s = pause_s


def _pause_asked_for(tries: RetryCallState) -> int:
    busy = tries.outcome.exception() if tries.outcome else None
    return busy.pause_s if isinstance(busy, _Busy) else 0


class Connection:
    """The open connections to the coordinator at `url`. Paths start with `/`, and `options` are those of httpx."""

    def __init__(self, url: str, token: str | None, trust: ssl.SSLContext) -> None:
        self.url = _checked_url(url)
        self._proxy = proxy_for(self.url)
        headers = {} if token is None else {"Authorization": f"Bearer {checked_token(token)}"}
        self._http = open_http(self.url, trust, headers=headers, timeout=_TIMEOUT)

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, path: str, **options: Any) -> object:
        """The answer, as parsed JSON."""
        with self._open(method, path, **options) as response:
            response.read()
            try:
                return response.json()
            except ValueError:
                raise self._stranger(response) from None

    def read(self, path: str) -> bytes:
        with self._open("GET", path) as response:
            return response.read()

    def download(self, path: str, target: Path, on_bytes: OnBytes | None = None) -> None:
        with self._open("GET", path) as response, target.open("wb") as file:
            total = int(response.headers.get("content-length", 0))
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                file.write(chunk)
                if on_bytes:
                    on_bytes(file.tell(), total)

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with closing(self._send(method, path, **options)) as response:
                yield response
        except _Busy as busy:
            raise busy.problem from None
        except httpx.RequestError as error:
            raise self._no_answer(error) from None

    @retry(retry=retry_if_exception_type(_Busy), wait=_pause_asked_for, stop=stop_after_attempt(_TRIES), reraise=True)
    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        response = self._http.send(self._http.build_request(method, path, **options), stream=True)
        if response.is_success:
            return response
        problem = self._problem(response)
        is_busy_proxy = isinstance(problem, Unreachable) and response.status_code in (429, 503)
        pause = response.headers.get("retry-after", "")
        if (problem.code in _TRY_LATER or is_busy_proxy) and pause.isdecimal() and int(pause) <= _LONGEST_PAUSE_S:
            raise _Busy(problem, int(pause))
        raise problem

    def _problem(self, response: httpx.Response) -> WardroundError:
        response.read()
        kind = InputError if response.status_code in _BAD_INPUT else WardroundError
        try:
            problem = response.json()
            return kind(problem["code"], problem["cause"], problem["remedy"])
        except (ValueError, KeyError, TypeError):
            return self._stranger(response)

    def _stranger(self, response: httpx.Response) -> WardroundError:
        return Unreachable(
            "not_a_coordinator",
            f"{self.url} answered with HTTP {response.status_code}, but not as a wardround coordinator does.",
            "Check the address and port, and any proxy in between.",
        )

    def _no_answer(self, error: httpx.RequestError) -> WardroundError:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            reason = re.sub(r".*certificate verify failed: |\.? \(_ssl.*", "", str(error))
            return WardroundError(
                "certificate_untrusted",
                f"The certificate of {self.url} is not trusted: {reason}.",
                "Give its authority (the coordinator's ca.pem, or the operator's own) with --ca-file or "
                "WARDROUND_CA_FILE, and use the host name of its --public-url. If a proxy inspects TLS, name its "
                f"authority in {PROXY_CA_VARIABLE}.",
            )
        reason = str(error).rstrip(".") or type(error).__name__
        return Unreachable(
            "coordinator_unreachable",
            f"The coordinator at {self.url} does not answer{' through the proxy' if self._proxy else ''}: {reason}.",
            "Check that `wardround serve` runs there, and that the address, port and firewall are right.",
        )


def _checked_url(text: str) -> str:
    text = text.strip().rstrip("/")
    try:
        url = httpx.URL(text if "://" in text else f"https://{text}")
        if url.scheme == "https" and url.host and (url.port or 0) < 1 << 16:
            return str(url)
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InputError("url_invalid", f"{text} is no HTTPS address.", "Write it as https://host:port.")


def checked_token(text: str) -> str:
    token = text.strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise InputError(
            "token_invalid",
            "The token is empty, or holds characters that no token has.",
            "Paste it again, without spaces or quotes.",
        )
    return token


def trusting(ca_file: Path | None = None, pem: str | None = None) -> ssl.SSLContext:
    """TLS settings that accept the authorities in `ca_file` or `pem`, or with neither, those of this machine."""
    remedy = "Copy ca.pem from the coordinator's state folder." if ca_file else "Ask for a new invitation."
    with reading_authority(str(ca_file or "the invitation"), remedy):
        return through_proxies(ssl.create_default_context(cafile=ca_file, cadata=pem))
