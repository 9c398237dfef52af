"""One browser's trip to the provider and back. Only its cookie remembers it, so any process can finish it."""

import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import Self

LASTS_S = 600
_OWN_PAGE = re.compile(r"/console(?!/sign-)(/[A-Za-z0-9][A-Za-z0-9._-]*){1,8}")


@dataclass(frozen=True)
class Attempt:
    """`page` is where the browser goes afterwards. No value that the provider sees gives the `secret` away."""

    page: str
    secret: str = field(repr=False)

    @classmethod
    def begin(cls, page: str) -> Self:
        return cls(_own(page), secrets.token_urlsafe(32))

    @classmethod
    def from_cookie(cls, cookie: str) -> Self | None:
        secret, _, page = cookie.partition(":")
        return cls(_own(page.replace(":", "/")), secret) if secret else None

    @property
    def cookie(self) -> str:
        return self.secret + ":" + self.page.replace("/", ":")

    @property
    def state(self) -> str:
        return self._derived("state")

    @property
    def nonce(self) -> str:
        return self._derived("nonce")

    @property
    def code_verifier(self) -> str:
        return self._derived("code verifier")

    def has_state(self, state: str) -> bool:
        return hmac.compare_digest(state.encode(), self.state.encode())

    def _derived(self, purpose: str) -> str:
        return hmac.new(self.secret.encode(), purpose.encode(), "sha256").hexdigest()


def _own(page: str) -> str:
    return page if _OWN_PAGE.fullmatch(page) else "/"
