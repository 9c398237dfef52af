"""A hospital's PACS, by DICOMweb: WADO-RS fetches a series, and STOW-RS stores a report."""

import base64
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from pydicom import Dataset

from wardround.cases.sources import Remote
from wardround.errors import InputError, WardroundError
from wardround.imaging.limits import MAX_FILES, MAX_SOURCE_BYTES
from wardround.rest.connection import checked_token, is_loopback

if TYPE_CHECKING:
    from dicomweb_client import DICOMwebClient
    from requests import Response

MAX_SILENCE_S = 60
MAX_ANSWER_S = 600
_CONNECT_S = 10
_CHUNK_BYTES = 1 << 20
# The reader decodes what a PACS holds, and not every PACS can convert it.
_AS_STORED = (("application/dicom", "*"),)
_SIGN_IN = "Set WARDROUND_PACS_USER and WARDROUND_PACS_PASSWORD, or WARDROUND_PACS_TOKEN."
_CHECK = "Check its DICOMweb address, which often ends in /dicom-web, and ask its administrator to read its log."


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
        with self._client(series) as client:
            folder = scratch / "series"
            folder.mkdir()
            for number, instance in enumerate(_retrieve(client, series), 1):
                if number > MAX_FILES:
                    raise _too_large(f"{MAX_FILES:,} files")
                if (instance.StudyInstanceUID, instance.SeriesInstanceUID) != (series.study_uid, series.series_uid):
                    raise WardroundError("pacs_failed", f"The PACS answered {series} with another series.", _CHECK)
                instance.save_as(folder / f"{number:05}.dcm")
        return folder

    def store(self, report: Dataset) -> None:
        with self._client(None) as client:
            receipt = client.store_instances([report])
        # A PACS may answer 202 for what it has not stored.
        if failures := receipt.get("FailedSOPSequence"):
            cause = f"The PACS did not store the report (failure reason {failures[0].get('FailureReason') or 0:04X})."
            raise WardroundError("pacs_refused", cause, "Ask its administrator to accept Comprehensive SR.")

    @contextmanager
    def _client(self, wanted: Remote | None) -> Iterator["DICOMwebClient"]:
        """One for each call, since threads cannot share a session."""
        import requests
        from dicomweb_client import DICOMwebClient

        with requests.Session() as session:
            # No proxy, .netrc or redirect decides where a patient's data and the password go.
            session.trust_env, session.verify = False, self._verify
            timeout = _CONNECT_S, MAX_SILENCE_S
            try:
                client = DICOMwebClient(
                    self.url, session, headers=self._headers, callback=_bound, permissive_uid=True, timeout=timeout
                )
                # It would try a wrong certificate again for half a minute.
                client.set_http_retry_params(retry=False)
                yield client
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


def _retrieve(client: "DICOMwebClient", series: Remote) -> Iterator[Dataset]:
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
    deadline = time.monotonic() + MAX_ANSWER_S

    def chunks(*_: Any, **__: Any) -> Iterator[bytes]:
        received = 0
        while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
            if (received := received + len(chunk)) > MAX_SOURCE_BYTES:
                raise _too_large(f"{MAX_SOURCE_BYTES >> 30} GiB")
            if time.monotonic() > deadline:
                cause = f"The PACS took over {MAX_ANSWER_S} seconds to answer."
                raise WardroundError("pacs_failed", cause, "Try again with --jobs 1, or export the series.")
            yield chunk

    vars(response)["iter_content"] = chunks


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
