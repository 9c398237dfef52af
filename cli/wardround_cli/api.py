"""The thin client of the coordinator's REST API."""

import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx

from wardround.errors import InputError, WardroundError

_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_BAD_INPUT = {400, 404, 413, 415, 422}
# Creating a study may wait for the coordinator to download a backbone.
_TIMEOUT = httpx.Timeout(600, connect=10)
# A request that is refused with one of these has had no effect, so a batch waits its turn instead of failing.
_TRY_LATER = {"busy", "rate_limited"}
_TRIES = 15
_LONGEST_PAUSE_S = 120


class Unreachable(WardroundError):
    """No answer came, so the request may or may not have had its effect."""


def is_loopback(url: str) -> bool:
    return httpx.URL(url).host in _LOOPBACK


class Api:
    """Paths start with `/`. Answers are parsed JSON, and every failure is a `WardroundError`."""

    def __init__(self, url: str, token: str, ca_file: Path | None) -> None:
        self.url = _checked_url(url)
        self._client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {checked_token(token)}"},
            verify=_trust(ca_file),
            timeout=_TIMEOUT,
            trust_env=not is_loopback(self.url),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        return self.request("GET", path)

    def post(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
        return self.request("POST", path, json=body, headers=headers)

    def request(self, method: str, path: str, **options: Any) -> Any:
        """`options` are those of httpx: `json`, `files`, `params`, `headers`."""
        with self._open(method, path, **options) as response:
            response.read()
            try:
                return response.json()
            except ValueError:
                raise self._stranger(response) from None

    def download(self, path: str, target: Path) -> None:
        with self._open("GET", path) as response, target.open("wb") as file:
            file.writelines(response.iter_bytes())

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            for tries_left in reversed(range(_TRIES)):
                with self._client.stream(method, path, **options) as response:
                    if response.is_success:
                        yield response
                        return
                    problem = self._problem(response)
                if not tries_left or (pause_s := _pause_s(response, problem)) is None:
                    raise problem
                time.sleep(pause_s)
        except httpx.RequestError as error:
            raise self._no_answer(error) from None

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
                "WARDROUND_CA_FILE, and use the host name of its --public-url.",
            )
        reason = str(error).rstrip(".") or type(error).__name__
        return Unreachable(
            "coordinator_unreachable",
            f"The coordinator at {self.url} does not answer: {reason}.",
            "Check that `wardround serve` runs there, and that the address, port and firewall are right.",
        )


def _pause_s(response: httpx.Response, problem: WardroundError) -> int | None:
    """How long a busy coordinator, or a proxy before it, asks to be left alone. None if waiting is of no use."""
    pause = response.headers.get("retry-after", "")
    is_busy = problem.code in _TRY_LATER or (isinstance(problem, Unreachable) and response.status_code in (429, 503))
    return int(pause) if is_busy and pause.isdecimal() and int(pause) <= _LONGEST_PAUSE_S else None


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
    if not re.fullmatch(r"[!-~]+", token := text.strip()):
        raise InputError(
            "token_invalid",
            "The token is empty, or holds characters that no token has.",
            "Paste it again, without spaces or quotes.",
        )
    return token


def _trust(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InputError(
            "ca_file_invalid",
            f"Cannot use {ca_file} as a certificate authority: {reason}.",
            "Copy ca.pem from the coordinator's state folder.",
        ) from None
