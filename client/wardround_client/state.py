"""A site's state folder: who the site is, which folders it has offered, and on what terms."""

import hmac
import json
import secrets
import shutil
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock
from pydantic import Field

from wardround.errors import InputError
from wardround.files import PARTIAL, write_atomically
from wardround.protocol.base import Frozen, Name, Sha256
from wardround.protocol.enrolment import Address, Enrolled, Invitation
from wardround.protocol.versions import require_format
from wardround_client.consent.ledger import LEDGER_FILE, Ledger, open_ledger
from wardround_client.consent.policy import Policy
from wardround_client.consent.terms import Terms
from wardround_client.failures import needing_room

STATE_FORMAT = 2


class Membership(Address):
    """`digest_key` keys every hash of cases, and outlives a change of the site's other keys."""

    format: int = STATE_FORMAT
    site: Name
    token: str
    invitation_sha256: Sha256
    digest_key: str


class Addition(Frozen):
    """Marks an offer as added `to` a domain. It has only these `images` of its folder, by their keyed hashes."""

    to: Name
    images: tuple[str, ...]


class Offered(Frozen):
    """`terms` is None while the domain waits for approval. `policy` is the one that it was last approved under."""

    format: int = STATE_FORMAT
    study: Name
    name: Name
    folder: Path
    pixels: str
    policy: Policy | None = None
    terms: Terms | None = None
    addition: Addition | None = Field(default=None, exclude_if=lambda addition: addition is None)

    @property
    def names(self) -> tuple[str, ...]:
        """Its own, and that of the domain which it is added to."""
        return (self.name, self.addition.to) if self.addition else (self.name,)


class _Approvals(Frozen):
    """The last `policy` that was approved, the digests of all `releases`, and a mark of each key that hashed them."""

    format: int = STATE_FORMAT
    policy: Policy
    releases: tuple[Sha256, ...] = ()
    key_marks: tuple[Sha256, ...] = ()


Stored = TypeVar("Stored", Membership, Offered, _Approvals)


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
        self.cache = self.root / "cache"
        self.backbones = self.root / "backbones"
        self.contact_sheets = self.root / "checks"
        self.evaluations = self.root / "evaluations"
        self.connected_file = self.root / "flower" / "connected"
        self._membership_file = self.root / "site.json"
        self._policy_file = self.root / "policy.json"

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
            if (ours.site, ours.own_authority) != (invitation.site, invitation.own_authority):
                raise InputError(
                    "site_already_joined",
                    f"{self.root} belongs to the site {ours.site} of {ours.url}, and the invitation is for "
                    "another site or coordinator.",
                    "Name a new folder with --state.",
                )
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            cause = f"Cannot write to {self.root}: {error.strerror}."
            raise InputError("state_unwritable", cause, "Name another folder with --state.") from None

    def join(self, invitation: Invitation, key: NodeKey, enrolled: Enrolled) -> Membership:
        """Approvals were given to one address and its authorities, and end when an invitation names others."""
        earlier = self.membership() if self.has_joined() else None
        if earlier and earlier.address != invitation.address:
            for offered in self.offers():
                self.record(offered.model_copy(update={"terms": None}))
        membership = Membership(
            **invitation.address,
            **enrolled.model_dump(),
            invitation_sha256=invitation.sha256,
            digest_key=earlier.digest_key if earlier else secrets.token_hex(32),
        )
        with needing_room(self.key_file):
            write_atomically(self.key_file, key.private)
        _write(self._membership_file, membership)
        return membership

    def follow_coordinator(self, url: str) -> None:
        """The same coordinator, known by its certificate authority, now has another address."""
        _write(self._membership_file, self.membership().model_copy(update={"url": url}))

    def keyed(self, *values: object) -> list[str]:
        """A hash of each, which nobody can make without the site's key."""
        key = self.membership().digest_key.encode()
        return [hmac.new(key, json.dumps(value).encode(), "sha256").hexdigest() for value in values]

    def changing_offers(self) -> FileLock:
        """Offers are made, approved and told to be withdrawn by one command at a time."""
        return FileLock(self.root / "withdrawals.lock")

    def ledger(self, writing: bool = False) -> AbstractContextManager[Ledger]:
        return open_ledger(self.root / LEDGER_FILE, writing)

    def policy_for(self, offered: Offered | None) -> Policy:
        """A domain keeps its own policy, and an addition starts from its domain's. Any other starts from the last."""
        if offered and offered.policy:
            return offered.policy
        if offered and offered.addition:
            return self.find_policy(offered.study, offered.addition.to)
        return self._approvals().policy.for_a_new_domain()

    def has_forgotten(self, recorded: set[str]) -> bool:
        """Whether a release is not among those `recorded` in the ledger, or its patients' hashes had another key."""
        return not self._releases() <= recorded or len(self._key_marks()) > 1

    def keep_approval(self, offered: Offered, terms: Terms) -> None:
        releases = sorted({*self._releases(), terms.digest})
        _write(self._policy_file, _Approvals(policy=terms.policy, releases=releases, key_marks=self._key_marks()))
        self.record(offered.model_copy(update={"policy": terms.policy, "terms": terms}))

    def record(self, offered: Offered) -> None:
        _write(self._offer_file(offered.study, offered.name), offered)

    def offers(self) -> list[Offered]:
        return [_read(path, Offered) for path in sorted(self.root.glob("offers/*/*.json"))]

    def is_offered(self, study: str, name: str) -> bool:
        return self._offer_file(study, name).exists()

    def offered(self, study: str, name: str) -> Offered | None:
        return _read(self._offer_file(study, name), Offered) if self.is_offered(study, name) else None

    def find_folder(self, study: str, name: str) -> Path | None:
        """The only way from a task to data: a folder that was not offered to this study cannot be reached."""
        offered = self.offered(study, name)
        return offered.folder if offered else None

    def find_policy(self, study: str, name: str) -> Policy:
        return self.policy_for(self.offered(study, name))

    def withdraw(self, offered: Offered) -> None:
        """One rename, which needs no room on the disk, ends the offer and notes that the coordinator must hear."""
        self._offer_file(offered.study, offered.name).replace(self._withdrawn_file(offered.study, offered.name))

    def untold_withdrawals(self) -> list[tuple[str, str]]:
        """The study and the name of each."""
        return [(path.parent.name, path.stem) for path in sorted(self.root.glob("offers/*/*.withdrawn"))]

    def withdrawn_at_ns(self, study: str, name: str) -> int:
        return self._withdrawn_file(study, name).stat().st_ctime_ns

    def note_told(self, study: str, name: str) -> None:
        self._withdrawn_file(study, name).unlink()

    def delete_embeddings(self, study: str, name: str) -> None:
        _delete(self.root / "embeddings" / study / name)

    def delete_unused_copies(self) -> list[Path]:
        """Deletes pixels and embeddings that no offer needs, contact sheets and evaluations. Returns what is left.

        A folder may have been read with other settings, under an earlier path or as part of another, so its copies
        cannot be picked out. All of them can be made again from a folder that is still there.
        """
        offers = self.offers()
        needed = {self.cache / each.pixels for each in offers}
        needed |= {self.root / "embeddings" / each.study / each.name for each in offers}
        folders = {*self.cache.glob("cases-*"), *self.root.glob("embeddings/*/*"), *self.evaluations.glob("*")} - needed
        pictures = {*self.contact_sheets.glob("*.png"), *self.contact_sheets.glob(f"{PARTIAL}*")}
        for folder in folders:
            _delete(folder)
        for picture in pictures:
            with suppress(OSError):
                picture.unlink()
        return sorted(path for path in folders | pictures if path.exists())

    def _approvals(self) -> _Approvals:
        return _read(self._policy_file, _Approvals) if self._policy_file.exists() else _Approvals(policy=Policy())

    def _releases(self) -> set[str]:
        return {*self._approvals().releases, *(each.terms.digest for each in self.offers() if each.terms)}

    def _key_marks(self) -> list[str]:
        return sorted({*self._approvals().key_marks, *self.keyed("mark")})

    def _offer_file(self, study: str, name: str) -> Path:
        return self.root / "offers" / study / f"{name}.json"

    def _withdrawn_file(self, study: str, name: str) -> Path:
        return self._offer_file(study, name).with_suffix(".withdrawn")


def _delete(folder: Path) -> None:
    """A running site may be writing there, or deleting it too, and then it has the last word."""
    shutil.rmtree(folder, ignore_errors=True)


def _write(path: Path, stored: Frozen) -> None:
    with needing_room(path):
        # The standard encoder can keep a folder name that is not UTF-8.
        write_atomically(path, json.dumps(stored.model_dump(), default=str, indent=2).encode())


def _read(path: Path, kind: type[Stored]) -> Stored:
    try:
        fields = json.loads(path.read_bytes())
        require_format(str(path), fields["format"], STATE_FORMAT)
        return kind.model_validate(fields | {"format": STATE_FORMAT})
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            "state_damaged",
            f"{path} is damaged, or belongs to another user.",
            "Run as the user who joined, or restore the file, or delete it and join or add again.",
        ) from None
