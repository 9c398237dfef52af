"""Which coordinator a caller means, and with which token. Every command imports this, so it imports little."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from wardround.errors import InputError
from wardround.files import StrPath, read_line

if TYPE_CHECKING:
    from wardround.rest.client import Client

DEFAULT_STATE = "~/.local/share/wardround/coordinator"


@dataclass(frozen=True)
class AccessFiles:
    """The files in a coordinator's state folder through which its own machine reaches it."""

    root: Path

    @property
    def ca_file(self) -> Path:
        return self.root / "ca.pem"

    @property
    def admin_token_file(self) -> Path:
        return self.root / "admin.token"

    @property
    def local_url_file(self) -> Path:
        """The address at which this machine reaches the coordinator."""
        return self.root / "local.url"

    @property
    def public_url_file(self) -> Path:
        """The last `--public-url`, so that a start without it does not lock the sites out."""
        return self.root / "public.url"

    @property
    def own_certificate_file(self) -> Path:
        """Where the operator's own certificate is, remembered like the public address."""
        return self.root / "own-certificate.json"

    def authority_at(self, url: str) -> str | None:
        """The PEM of the authority that vouches for this coordinator at `url`, or None for a public authority."""
        remembered = read_line(self.own_certificate_file)
        if remembered and url == read_line(self.public_url_file):
            return json.loads(remembered)["authority_pem"]
        return read_line(self.ca_file)


def state_root(given: Path | None = None) -> Path:
    return Path(given or os.environ.get("WARDROUND_STATE") or DEFAULT_STATE).expanduser().absolute()


def connect(url: str | None = None, token: str | None = None, ca_file: StrPath | None = None) -> "Client":
    """A client of the coordinator at `url`, whose certificate the authority in `ca_file` vouches for.

    What is not given comes from WARDROUND_URL, WARDROUND_TOKEN and WARDROUND_CA_FILE, and then from this machine's
    own coordinator, whose admin token goes to no other address.
    """
    from wardround.rest.client import Client
    from wardround.rest.connection import Connection, trusting

    own = AccessFiles(state_root())
    local_url = read_line(own.local_url_file)
    url = url or os.environ.get("WARDROUND_URL") or local_url
    ca_file = ca_file or os.environ.get("WARDROUND_CA_FILE")
    if token is None:
        token = os.environ.get("WARDROUND_TOKEN") or None
    if not url:
        raise InputError(
            "url_missing",
            f"No coordinator is named, and none has run in {own.root}.",
            "Start `wardround serve`, name its folder in WARDROUND_STATE, or give --url, --token and --ca-file.",
        )
    # The address stays as it was given: another container may see the state folder, and has a loopback of its own.
    is_own = url.rstrip("/") in (local_url, read_line(own.public_url_file))
    if is_own and token is None:
        token = read_line(own.admin_token_file)
    if token is None:
        raise InputError(
            "token_missing",
            f"No token is given for {url}.",
            "Set WARDROUND_TOKEN or give --token. Its admin makes one with `wardround token create`.",
        )
    if ca_file:
        trust = trusting(Path(ca_file).expanduser())
    else:
        trust = trusting(pem=own.authority_at(url.rstrip("/")) if is_own else None)
    return Client(Connection(url, token, trust))
