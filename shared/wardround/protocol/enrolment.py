"""How a hospital joins: an invitation that works once, and the key that it makes on site."""

import base64
import hashlib
import zlib
from typing import Any, Self

from pydantic import Field

from wardround.errors import InputError
from wardround.protocol.base import Frozen, Name
from wardround.protocol.versions import Versions

_PREFIX = "wardround1."
_MAX_BYTES = 1 << 16


class Address(Frozen):
    """Where a coordinator is, and whose certificates a site accepts from it."""

    url: str = Field(pattern=r"^https://[^/\s]+$")
    ca_pem: str = Field(description="The coordinator's own certificate authority, and then any of its operator's")
    public_authorities: bool = Field(default=False, description="Its certificate is one that browsers trust")

    @property
    def own_authority(self) -> str:
        return self.ca_pem.partition("-----END")[0]

    @property
    def address(self) -> dict[str, Any]:
        return self.model_dump(include=set(Address.model_fields))


class Invitation(Address):
    site: Name
    secret: str

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.secret.encode()).hexdigest()

    def to_text(self) -> str:
        """It has no dash, since a line of it that began with one would be taken for a command's option."""
        packed = zlib.compress(self.model_dump_json().encode())
        return _PREFIX + base64.b64encode(packed, altchars=b"+_").decode().rstrip("=")

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Line breaks that a mail program added do no harm."""
        letters = "".join(text.split()).removeprefix(_PREFIX)
        try:
            packed = base64.urlsafe_b64decode(letters + "===")
            return cls.model_validate_json(zlib.decompressobj().decompress(packed, _MAX_BYTES))
        except (ValueError, zlib.error):
            raise InputError(
                "invitation_invalid",
                "The invitation is cut off or mistyped.",
                f"Paste all of it, starting with {_PREFIX}",
            ) from None


class Enrolment(Frozen):
    secret: str = Field(max_length=200)
    public_key_pem: str = Field(max_length=2000)
    versions: Versions


class Enrolled(Frozen):
    site: Name
    token: str
