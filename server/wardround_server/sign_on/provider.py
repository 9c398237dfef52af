"""The OpenID provider: sends a browser there, and checks the ID tokens and access tokens that come from it."""

import math
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import OAuth2Client
from authlib.oidc.core import CodeIDToken
from authlib.oidc.discovery import get_well_known_url
from joserfc import jwt
from joserfc.errors import BadSignatureError, ExpiredTokenError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry
from pydantic import BaseModel, ValidationError

from wardround.errors import InputError
from wardround.imaging.entries import printable
from wardround.protocol.base import describe
from wardround.rest.proxies import proxy_for
from wardround_server.chores import repeating
from wardround_server.refusals import Unauthenticated, Unavailable
from wardround_server.sign_on.attempt import Attempt
from wardround_server.sign_on.settings import SafeUrl, SignOnSettings
from wardround_server.store.callers import Person

REFRESH_EVERY_S = 300
# However many tokens name an unknown key, the provider is asked no more often.
MIN_REFRESH_PAUSE_S = 5
CLOCK_LEEWAY_S = 60
OPAQUE_TOKEN_KEPT_S = 60
_TIMEOUT_S = 10
# None with a shared secret, and not "none".
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_NAME_CLAIMS = ("preferred_username", "upn", "email", "name", "sub")
_SIGN_IN_AGAIN = "Sign in again. If this lasts, show it to your IT department."


class _Metadata(BaseModel):
    issuer: str
    authorization_endpoint: SafeUrl
    token_endpoint: SafeUrl
    jwks_uri: SafeUrl
    userinfo_endpoint: SafeUrl | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)
    authorization_response_iss_parameter_supported: bool = False


@dataclass(frozen=True)
class _Published:
    metadata: _Metadata
    keys: KeySet


class Provider:
    """Any number of threads may call it."""

    def __init__(self, settings: SignOnSettings, client_secret: str | None) -> None:
        self.settings = settings
        self._client_secret = client_secret
        try:
            self._trust = ssl.create_default_context(cafile=settings.ca_file)
        except OSError:
            cause = f"{settings.ca_file} cannot be read as certificates in PEM."
            raise InputError("ca_file_invalid", cause, "Correct ca_file in the settings of single sign-on.") from None
        self._last: _Published | None = None
        self._refreshing = threading.Lock()
        self._asked_at = -math.inf
        self._holder_of = lru_cache(maxsize=1024)(self._ask_for_holder)

    def following(self) -> AbstractContextManager[None]:
        """The service starts, and its own tokens work, even while the provider does not answer."""
        return repeating("fetch the keys of the sign-on provider", self.refresh, REFRESH_EVERY_S)

    def refresh(self) -> _Published:
        """Fetches the provider's addresses and keys, so that a key that it has withdrawn stops working."""
        issuer = self.settings.issuer
        with self._explained():
            metadata = _Metadata.model_validate(self._get(get_well_known_url(issuer, external=True)))
            if metadata.issuer != issuer:
                raise ValueError(f"it calls itself {metadata.issuer}, and the setting issuer must be exactly that")
            self._last = _Published(metadata, KeySet.import_key_set(self._get(metadata.jwks_uri)))
        return self._last

    def sign_in_url(self, attempt: Attempt, redirect_uri: str, asks_anew: bool) -> str:
        """With `asks_anew`, the provider asks for a password even if it still knows the browser."""
        metadata = self._published().metadata
        with self._client(metadata, redirect_uri) as client:
            url, _ = client.create_authorization_url(
                metadata.authorization_endpoint,
                attempt.state,
                attempt.code_verifier,
                nonce=attempt.nonce,
                prompt="login" if asks_anew else None,
            )
        return url

    def finish(self, attempt: Attempt | None, redirect_uri: str, answer: Mapping[str, str]) -> Person:
        """`answer` is the query with which the browser came back (OpenID Connect Core, 3.1.2.5 to 3.1.3.7)."""
        if attempt is None or not attempt.has_state(answer.get("state", "")):
            raise _failed("This sign-in took over 10 minutes, or was begun in another tab or browser.")
        metadata = self._published().metadata
        # RFC 9207
        unnamed = None if metadata.authorization_response_iss_parameter_supported else metadata.issuer
        if answer.get("iss", unnamed) != metadata.issuer:
            raise _failed("The answer does not come from the provider that was asked.")
        if "error" in answer or not answer.get("code"):
            raise _refused_by_provider(answer.get("error", "no code"), answer.get("error_description"))
        with self._explained(), self._client(metadata, redirect_uri) as client:
            try:
                issued = client.fetch_token(
                    metadata.token_endpoint, code=answer["code"], code_verifier=attempt.code_verifier
                )
            except AuthlibBaseError as error:
                raise _refused_by_provider(error.error, error.description) from None
        claims = self._id_claims(issued, attempt.nonce)
        if self._groups_in(claims) is None and metadata.userinfo_endpoint:
            more = self._user_info(issued.get("access_token", ""))
            if more.get("sub") != claims["sub"]:
                raise _failed("The provider's ID token and its UserInfo are about different people.")
            claims = {**more, **claims}
        return self._person(claims)

    def holder_of(self, access_token: str) -> Person:
        if self.settings.opaque_tokens and access_token.count(".") != 2:
            return self._holder_of(access_token, time.monotonic() // OPAQUE_TOKEN_KEPT_S)
        required = jwt.JWTClaimsRegistry(
            leeway=CLOCK_LEEWAY_S,
            iss={"essential": True, "value": self.settings.issuer},
            aud={"essential": True, "value": self.settings.audience},
            exp={"essential": True},
            sub={"essential": True},
        )
        try:
            claims = self._verified(access_token).claims
            required.validate(claims)
        except ExpiredTokenError:
            raise Unauthenticated("token_expired", "The access token has expired.", "Get a new one.") from None
        except (JoseError, TypeError, ValueError) as error:
            raise self._invalid(_reason(error)) from None
        return self._person(claims)

    def _id_claims(self, issued: Mapping[str, Any], nonce: str) -> dict[str, Any]:
        required: dict[str, Any] = {"iss": {"value": self.settings.issuer}, "aud": {"value": self.settings.client_id}}
        expected = {"client_id": self.settings.client_id, "nonce": nonce, "access_token": issued.get("access_token")}
        try:
            token = self._verified(issued.get("id_token", ""))
            claims = CodeIDToken(token.claims, token.header, required, expected)
            claims.validate(leeway=CLOCK_LEEWAY_S)
        except (JoseError, TypeError, ValueError) as error:
            raise _failed(f"The provider's ID token was refused: {_reason(error)}.") from None
        return claims

    def _verified(self, token: str) -> jwt.Token:
        """A provider may begin to sign with a new key at any time."""
        registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        with suppress(InvalidKeyIdError, BadSignatureError):
            return jwt.decode(token, self._published().keys, registry=registry)
        return jwt.decode(token, self._published(is_outdated=True).keys, registry=registry)

    def _published(self, is_outdated: bool = False) -> _Published:
        if self._last and not is_outdated:
            return self._last
        with self._refreshing:
            if time.monotonic() - self._asked_at >= MIN_REFRESH_PAUSE_S:
                try:
                    return self.refresh()
                finally:
                    self._asked_at = time.monotonic()
        if self._last is None:
            raise self._unavailable("it failed a moment ago")
        return self._last

    def _ask_for_holder(self, access_token: str, period: float) -> Person:
        """The `period` only ends the time for which an answer is remembered."""
        return self._person(self._user_info(access_token))

    def _user_info(self, access_token: str) -> dict[str, Any]:
        url = self._published().metadata.userinfo_endpoint
        if not access_token.isascii():
            raise self._invalid("it has letters that no token has")
        with self._explained():
            if url is None:
                raise ValueError("it has no UserInfo endpoint")
            try:
                return self._get(url, {"Authorization": f"Bearer {access_token}"})
            except httpx2.HTTPStatusError as error:
                if error.response.status_code in (
                    HTTPStatus.BAD_REQUEST,
                    HTTPStatus.UNAUTHORIZED,
                    HTTPStatus.FORBIDDEN,
                ):
                    raise self._invalid("the provider does not accept it") from None
                raise

    def _person(self, claims: Mapping[str, Any]) -> Person:
        subject = claims.get("sub")
        if not (isinstance(subject, str) and subject):
            raise self._invalid("it names nobody")
        name = next(claims[claim] for claim in _NAME_CLAIMS if claims.get(claim))
        groups = self.settings.named_among(self._groups_in(claims) or [])
        return Person(subject=printable(subject)[:255], name=printable(name)[:200], groups=groups)

    def _groups_in(self, claims: Mapping[str, Any]) -> list[str] | None:
        """A claim's own name may have dots. If there is none of that name, they lead into nested claims."""
        name = self.settings.groups_claim
        found: Any = claims
        for part in [name] if name in claims else name.split("."):
            found = found.get(part) if isinstance(found, Mapping) else None
        if found is None:
            return None
        # AD FS writes a single group without a list.
        return [str(group) for group in found] if isinstance(found, list) else [str(found)]

    def _client(self, metadata: _Metadata, redirect_uri: str) -> OAuth2Client:
        takes_basic = "client_secret_basic" in metadata.token_endpoint_auth_methods_supported
        method = "client_secret_basic" if takes_basic else "client_secret_post"
        return OAuth2Client(
            self.settings.client_id,
            self._client_secret,
            token_endpoint_auth_method=method if self._client_secret else "none",
            scope=" ".join(dict.fromkeys(["openid", *self.settings.scopes])),
            redirect_uri=redirect_uri,
            code_challenge_method="S256",
            **self._connection(metadata.token_endpoint),
        )

    def _get(self, url: str, headers: Mapping[str, str] | None = None) -> Any:
        content = httpx2.get(url, headers=headers, **self._connection(url)).raise_for_status().json()
        if not isinstance(content, dict):
            raise ValueError(f"{url} answers with no JSON object")
        return content

    def _connection(self, url: str) -> dict[str, Any]:
        return {"verify": self._trust, "proxy": proxy_for(url), "trust_env": False, "timeout": _TIMEOUT_S}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPStatusError as error:
            raise self._unavailable(f"{error.request.url} answers with status {error.response.status_code}") from None
        except ValidationError as error:
            raise self._unavailable(f"its configuration is not valid: {describe(error.errors())}") from None
        except (httpx2.HTTPError, JoseError, KeyError, ValueError) as error:
            raise self._unavailable(_reason(error)) from None

    def _unavailable(self, reason: str) -> Unavailable:
        cause = f"The sign-on provider {self.settings.issuer} cannot be used: {reason}."
        remedy = "Try again. If this lasts, ask your IT department to check the settings issuer and ca_file."
        return Unavailable("provider_unavailable", cause, remedy)

    def _invalid(self, reason: str) -> Unauthenticated:
        cause = f"The token is neither one of this service's nor a valid access token: {reason}."
        remedy = f"Check that it was copied whole, or get one for {self.settings.audience} from {self.settings.issuer}."
        return Unauthenticated("token_invalid", cause, remedy)


def _reason(error: Exception) -> str:
    text = (error.description or error.error) if isinstance(error, JoseError) else str(error)
    return printable(text or type(error).__name__)[:300].rstrip(".")


def _refused_by_provider(error: str | None, description: str | None) -> Unauthenticated:
    said = printable(": ".join(filter(None, [error, description])))[:300].rstrip(".")
    return _failed(f"The provider did not sign you in ({said}).")


def _failed(cause: str) -> Unauthenticated:
    return Unauthenticated("sign_on_failed", cause, _SIGN_IN_AGAIN)
