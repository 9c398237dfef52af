"""Who is calling, whether by a token or by single sign-on, and what they have been granted."""

from dataclasses import dataclass
from typing import NamedTuple


class Grant(NamedTuple):
    """With no `study`, the role holds in all."""

    role: str
    study: str | None


@dataclass(frozen=True)
class Person:
    """Someone for whom the sign-on provider vouches. Its `subject` stays the same when the `name` changes."""

    subject: str
    name: str
    groups: tuple[str, ...]

    @property
    def actor(self) -> str:
        return f"{self.name} (sign-on {self.subject})"


@dataclass(frozen=True)
class Identity:
    """`id` is a token's number or a person's subject, and `actor` is what the audit log calls them.

    A token has one grant, and a person may have several. The first is the one by which the request was admitted.
    """

    id: int | str
    name: str
    actor: str
    grants: tuple[Grant, ...]

    @property
    def role(self) -> str:
        return self.grants[0].role

    @property
    def study(self) -> str | None:
        return self.grants[0].study

    def sees(self, study: str) -> bool:
        return any(grant.study in (None, study) for grant in self.grants)
