"""A hospital's PACS, by DICOMweb: WADO-RS fetches a series, and STOW-RS stores a report."""

import base64
import json
import os
import secrets
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from defusedxml import ElementTree
from pydicom import Dataset

from wardround.cases.sources import Remote
from wardround.errors import InputError, WardroundError
from wardround.imaging.entries import printable
from wardround.imaging.limits import MAX_FILES, MAX_SOURCE_BYTES
from wardround.rest.connection import checked_token
from wardround.rest.proxies import is_loopback

if TYPE_CHECKING:
    from requests import Response, Session

MAX_SILENCE_S = 60
MAX_ANSWER_S = 600
_TIMEOUT_S = 10, MAX_SILENCE_S  # To connect, and between two packets.
_CHUNK_BYTES = 1 << 20
# The reader decodes what a PACS holds, and not every PACS can convert it.
_AS_STORED = (("application/dicom", "*"),)
_SIGN_IN = "Set WARDROUND_PACS_USER and WARDROUND_PACS_PASSWORD, or WARDROUND_PACS_TOKEN."
_CHECK = "Check its DICOMweb address, which often ends in /dicom-web, and ask its administrator to read its log."
_STORED_TAG, _FAILED_TAG, _UID_TAG, _REASON_TAG = "00081199", "00081198", "00081155", "00081197"
# PS3.18 table I.2-2 and PS3.7 annex C, by the first digits of the code.
_REASONS = {
    "A7": "it is out of room",
    "A9": "the report does not fit its class",
    "C122": "it does not take the report's transfer syntax",
    "C": "it cannot understand the report",
    "0110": "it failed to process the report",
    "0111": "it already has this report",
    "0122": "it does not take structured reports",
    "0124": "this user may not store",
}


class Pacs:
    def __init__(self, url: str | None, ca_file: Path | None) -> None:
        self.url = _checked_url(url)
        self._verify = _checked_authority(ca_file) if ca_file else ssl.get_default_verify_paths().cafile or True
        user, password, token = (os.environ.get(f"WARDROUND_PACS_{name}", "") for name in ("USER", "PASSWORD", "TOKEN"))
        basic = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
        credentials = f"Bearer {checked_token(token)}" if token else f"Basic {basic}"
        self._headers = {"Authorization": credentials} if token or user else {}

    def fetch(self, series: Remote, scratch: Path) -> Path:
        """A folder in `scratch` with its files."""
        with self._session(series) as session:
            folder = scratch / "series"
            folder.mkdir()
            for number, instance in enumerate(_retrieve(session, self.url, series), 1):
                if number > MAX_FILES:
                    raise _too_large(f"{MAX_FILES:,} files")
                instance_uid = instance.SOPInstanceUID if series.instance_uid else None
                if Remote(instance.StudyInstanceUID, instance.SeriesInstanceUID, instance_uid) != series:
                    raise WardroundError(
                        "pacs_failed", f"The PACS answered {series} with another series or image.", _CHECK
                    )
                instance.save_as(folder / f"{number:05}.dcm")
        return folder

    def store(self, report: bytes, uid: str) -> None:
        """Succeeds only if the PACS names the report among those that it stored. A status of 2xx does not say so."""
        boundary = secrets.token_hex()
        head = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n"
        body = head.encode() + report + f"\r\n--{boundary}--".encode()
        headers = {
            "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
            "Accept": "application/dicom+json, application/dicom+xml;q=0.5",
        }
        # dicomweb-client drops a receipt whose type has a charset, and that of a refusal.
        with self._session(None) as session:
            response = session.post(f"{self.url}/studies", body, headers=headers, timeout=_TIMEOUT_S)
            if response.status_code != HTTPStatus.CONFLICT:
                response.raise_for_status()
            stored, reasons = _receipt(response.content)
        if reasons or not response.ok:
            reason = ", ".join(map(_in_words, reasons)) or _as_one_line(response.text) or "it gave no reason"
            cause = f"The PACS did not store the report (HTTP {response.status_code}): {reason}."
            raise WardroundError("pacs_refused", cause, "Ask its administrator to accept Comprehensive SR.")
        if uid not in stored:
            kind = _as_one_line(response.headers.get("Content-Type", "")) if response.content else "no content"
            cause = (
                f"The PACS did not confirm that it stored the report: it answered HTTP {response.status_code}, {kind}."
            )
            raise WardroundError("pacs_failed", cause, f"Look for the report there. {_CHECK}")

    @contextmanager
    def _session(self, wanted: Remote | None) -> Iterator["Session"]:
        """One for each call, since threads cannot share it."""
        import requests

        with requests.Session() as session:
            # No proxy, .netrc or redirect decides where a patient's data and the password go.
            session.trust_env, session.verify = False, self._verify
            session.headers.update(self._headers)
            session.hooks["response"].append(_bound)
            try:
                yield session
            except WardroundError:
                raise
            except requests.HTTPError as error:
                raise self._refusal(getattr(error.response, "status_code", 0), wanted) from None
            except Exception as error:  # The parsers of its answer raise nearly every kind.
                raise self._failure(error) from None

    def _refusal(self, status: int, wanted: Remote | None) -> WardroundError:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return WardroundError("pacs_forbidden", f"The PACS at {self.url} refuses access (HTTP {status}).", _SIGN_IN)
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE) and wanted:
            remedy = "Check the UIDs, and the DICOMweb address, which often ends in /dicom-web."
            return InputError("pacs_series_missing", f"The PACS at {self.url} has no {wanted}.", remedy)
        return WardroundError("pacs_refused", f"The PACS at {self.url} answered with HTTP {status}.", _CHECK)

    def _failure(self, error: Exception) -> WardroundError:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "Give its authority with --pacs-ca-file, and use the host name that its certificate has."
            return WardroundError("certificate_untrusted", f"The certificate of {self.url} is not trusted.", remedy)
        first: BaseException = error
        while first.__cause__ or first.__context__:
            first = first.__cause__ or first.__context__ or first
        reason = str(getattr(first, "strerror", None) or first).rstrip(".")[:200] or type(first).__name__
        return WardroundError("pacs_failed", f"The transfer with the PACS at {self.url} failed: {reason}.", _CHECK)


def _retrieve(session: "Session", url: str, series: Remote) -> Iterator[Dataset]:
    from dicomweb_client import DICOMwebClient

    client = DICOMwebClient(url, session, permissive_uid=True, timeout=_TIMEOUT_S)
    # It would try a wrong certificate again for half a minute.
    client.set_http_retry_params(retry=False)
    if series.instance_uid:
        yield client.retrieve_instance(series.study_uid, series.series_uid, series.instance_uid, _AS_STORED)
    else:
        yield from client.iter_series(series.study_uid, series.series_uid, _AS_STORED)


def _bound(response: "Response", **_: Any) -> None:
    """Runs before any of a body is read. The client has no limit of its own on an answer's size or duration."""
    if response.is_redirect:
        raise WardroundError("pacs_failed", "The PACS redirects to another address.", "Give that as --pacs-url.")
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        raise WardroundError("pacs_failed", "The PACS has only a part of the series at hand.", "Try again later.")
    if response.status_code == HTTPStatus.NO_CONTENT and response.request.method == "GET":
        response.status_code = HTTPStatus.NOT_FOUND  # Some answer so for a series that they lack.
    vars(response)["iter_content"] = lambda *_, **__: _chunks(response)


def _chunks(response: "Response") -> Iterator[bytes]:
    """Only the closing boundary shows that a multipart answer of no stated length has all its parts."""
    content_type = Message()
    content_type["Content-Type"] = response.headers.get("Content-Type", "")
    boundary = content_type.get_boundary()
    closing = f"\n--{boundary}--".encode()
    is_whole = boundary is None
    deadline = time.monotonic() + MAX_ANSWER_S
    received, tail = 0, b"\n"
    for chunk in iter(lambda: response.raw.read1(_CHUNK_BYTES, decode_content=True), b""):
        received += len(chunk)
        if received > MAX_SOURCE_BYTES:
            raise _too_large(f"{MAX_SOURCE_BYTES >> 30} GiB")
        if time.monotonic() > deadline:
            cause = f"The PACS took over {MAX_ANSWER_S} seconds to answer."
            raise WardroundError("pacs_failed", cause, "Try again with --jobs 1, or export the series.")
        tail = tail[-len(closing) :] + chunk
        is_whole = is_whole or closing in tail
        yield chunk
    if not is_whole:
        raise WardroundError("pacs_failed", "The PACS's answer broke off before its last image.", "Try again.")


def _receipt(content: bytes) -> tuple[list[str], list[int]]:
    """The UIDs that a STOW-RS answer lists as stored, and the reason for each failure. Any other text has neither."""
    with suppress(ValueError, TypeError, AttributeError, KeyError):
        receipt = Dataset.from_json(json.loads(content))
        stored = [item.get("ReferencedSOPInstanceUID") for item in receipt.get("ReferencedSOPSequence") or ()]
        return stored, [int(item.get("FailureReason") or 0) for item in receipt.get("FailedSOPSequence") or ()]
    with suppress(ValueError, ElementTree.ParseError):
        root = ElementTree.fromstring(content)
        uids = root.findall(f"*[@tag='{_STORED_TAG}']/*/*[@tag='{_UID_TAG}']/*")
        reasons = root.findall(f"*[@tag='{_FAILED_TAG}']/*/*[@tag='{_REASON_TAG}']/*")
        return [(uid.text or "").strip() for uid in uids], [int(reason.text or 0) for reason in reasons]
    return [], []


def _in_words(reason: int) -> str:
    code = f"{reason:04X}"
    words = next((words for start, words in _REASONS.items() if code.startswith(start)), "it refused")
    return f"{words} (failure reason {code})"


def _as_one_line(text: str) -> str:
    return printable(" ".join(text[:1000].split()))[:200].rstrip(".")


def _too_large(limit: str) -> InputError:
    return InputError("image_too_large", f"The series is over the limit of {limit}.", "Check that it is the right one.")


def _checked_url(text: str | None) -> str:
    remedy = "Give --pacs-url or WARDROUND_PACS_URL, such as https://pacs.example.org/dicom-web."
    if not text:
        raise InputError("pacs_url_invalid", "No PACS is named.", remedy)
    if "@" in text:
        raise InputError("pacs_url_invalid", "The PACS's address holds a user name, which others could see.", _SIGN_IN)
    try:
        url = httpx.URL(text.strip())
        if url.host and (url.scheme == "https" or (url.scheme == "http" and is_loopback(str(url)))):
            return str(url).rstrip("/")
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InputError("pacs_url_invalid", f"{text} is no HTTPS address. HTTP is only for this machine.", remedy)


def _checked_authority(ca_file: Path) -> str:
    try:
        ssl.create_default_context(cafile=ca_file)
    except OSError:
        remedy = "Ask the PACS's administrator for the certificate of its authority, as PEM."
        raise InputError("ca_file_invalid", f"Cannot use {ca_file} as a certificate authority.", remedy) from None
    return str(ca_file)
