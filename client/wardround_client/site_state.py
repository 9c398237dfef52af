"""A site's state folder: who the site is, and which folders it has offered."""

import json
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wardround.errors import InputError
from wardround.files import write_whole
from wardround.protocol.base import Frozen, Name
from wardround.protocol.domains import DomainOffer
from wardround.protocol.enrolment import Enrolled, Invitation
from wardround.protocol.versions import require_format

STATE_FORMAT = 1


class Membership(Frozen):
    format: int = STATE_FORMAT
    url: str
    site: Name
    token: str


class Offered(Frozen):
    format: int = STATE_FORMAT
    study: Name
    folder: Path
    offer: DomainOffer


Stored = TypeVar("Stored", Membership, Offered)


class NodeKey:
    """Made on site. Only its public half is ever sent."""

    def __init__(self) -> None:
        key, pem = ec.generate_private_key(ec.SECP384R1()), serialization.Encoding.PEM
        self.private = key.private_bytes(pem, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
        self.public_pem = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


class SiteState:
    """Nothing is kept in memory, so a running site sees what another command has changed."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.key_file = self.root / "node.key"
        self.ca_file = self.root / "ca.pem"
        self.cache = self.root / "cache"
        self._membership_file = self.root / "site.json"

    def has_joined(self) -> bool:
        return self._membership_file.exists()

    def membership(self) -> Membership:
        if not self.has_joined():
            raise InputError(
                "site_not_joined",
                f"{self.root} holds no site.",
                "Run `wardround site join INVITATION` first, or name the site's folder with --state.",
            )
        return _read(self._membership_file, Membership)

    def prepare_to_join(self, invitation: Invitation) -> None:
        """Finds every reason to refuse before the invitation, which works once, is spent."""
        if self.has_joined():
            ours = self.membership()
            # Folders that were offered to one coordinator must not pass to another.
            if ours.site != invitation.site or self.ca_file.read_text() != invitation.ca_pem:
                raise InputError(
                    "site_already_joined",
                    f"{self.root} belongs to the site {ours.site} of {ours.url}, and the invitation is for "
                    "another site or coordinator.",
                    "Name a new folder with --state.",
                )
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(self.ca_file, invitation.ca_pem.encode())
        except OSError as error:
            cause = f"Cannot write to {self.root}: {error.strerror}."
            raise InputError("state_unwritable", cause, "Name another folder with --state.") from None

    def join(self, invitation: Invitation, key: NodeKey, enrolled: Enrolled) -> Membership:
        membership = Membership(url=invitation.url, site=enrolled.site, token=enrolled.token)
        write_whole(self.key_file, key.private)
        _write(self._membership_file, membership)
        return membership

    def follow_coordinator(self, url: str) -> None:
        """The same coordinator, known by its certificate authority, now has another address."""
        _write(self._membership_file, self.membership().model_copy(update={"url": url}))

    def record(self, offered: Offered) -> None:
        _write(self.root / "offers" / offered.study / f"{offered.offer.name}.json", offered)

    def offers(self) -> list[Offered]:
        return [_read(path, Offered) for path in sorted(self.root.glob("offers/*/*.json"))]

    def find_folder(self, study: str, name: str) -> Path | None:
        """The only way from a task to data: a folder that was not offered to this study cannot be reached."""
        return next((o.folder for o in self.offers() if (o.study, o.offer.name) == (study, name)), None)


def _write(path: Path, stored: Membership | Offered) -> None:
    # The standard encoder can keep a folder name that is not UTF-8.
    write_whole(path, json.dumps(stored.model_dump(), default=str, indent=2).encode())


def _read(path: Path, kind: type[Stored]) -> Stored:
    try:
        fields = json.loads(path.read_bytes())
        require_format(str(path), fields["format"], STATE_FORMAT)
        return kind.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            "state_damaged",
            f"{path} is damaged, or belongs to another user.",
            "Run as the user who joined, or restore the file, or delete it and join or add again.",
        ) from None
