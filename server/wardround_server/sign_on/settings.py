"""Which provider vouches for people, and what each of its groups may do here."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from wardround.protocol.base import Frozen, Name, Text
from wardround_server.refusals import Forbidden
from wardround_server.settings_file import read_settings
from wardround_server.store.callers import Grant, Identity, Person

_STRONGEST_FIRST = ("admin", "coordinator", "clinician")


def _require_tls(url: str) -> str:
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1")
    if not (is_local or (parts.scheme == "https" and parts.hostname)) or parts.port == 0:
        raise ValueError("use an address that begins with https://")
    return url


SafeUrl = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~]+$"), AfterValidator(_require_tls)]


class Group(Frozen):
    """With no `studies`, the role holds in all."""

    name: Text
    role: Literal["admin", "coordinator", "clinician"]
    studies: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _admin_has_no_study(self) -> Self:
        if self.role == "admin" and self.studies:
            raise ValueError("an admin cannot be limited to some studies")
        return self


class SignOnSettings(Frozen):
    issuer: SafeUrl
    client_id: Text
    groups: tuple[Group, ...] = Field(min_length=1)
    groups_claim: Text = "groups"
    scopes: tuple[Text, ...] = ("profile", "email")
    hours: float = Field(default=1, gt=0, le=12)
    audience: Text = "api://wardround"
    opaque_tokens: bool = False
    ca_file: Path | None = None

    @model_validator(mode="after")
    def _tells_the_two_tokens_apart(self) -> Self:
        if self.audience == self.client_id:
            raise ValueError("audience must differ from client_id, or an ID token would pass for an access token")
        return self

    def named_among(self, groups: Iterable[str]) -> tuple[str, ...]:
        """Those of a person's groups that count here. The rest are nobody's business, and are not stored."""
        return tuple(sorted({group.name for group in self.groups}.intersection(groups)))

    def identity_of(self, person: Person) -> Identity:
        theirs = [group for group in self.groups if group.name in person.groups]
        theirs.sort(key=lambda group: (_STRONGEST_FIRST.index(group.role), bool(group.studies)))
        grants = tuple(Grant(group.role, study) for group in theirs for study in group.studies or [None])
        if not grants:
            cause = f"{person.name} is in no group that may use this service, by the claim {self.groups_claim}."
            raise Forbidden("no_role", cause, "Ask your IT department to add you to one, then sign in again.")
        return Identity(id=person.subject, name=person.name, actor=person.actor, grants=grants)


def read_sign_on(path: Path) -> SignOnSettings:
    """A relative `ca_file` lies beside the file."""
    settings = read_settings(path, SignOnSettings, "docs/reference/sign-on.md")
    ca_file = settings.ca_file and path.expanduser().parent / settings.ca_file.expanduser()
    return settings.model_copy(update={"ca_file": ca_file})


def client_secret() -> str | None:
    return os.environ.get("WARDROUND_SIGN_ON_SECRET", "").strip() or None
