"""Which certificate a connection is shown. Both kinds are renewed without a restart."""

import logging
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from filelock import FileLock

from wardround.errors import InputError
from wardround_server.state import StateFolder, keep_line
from wardround_server.tls.address import Origin
from wardround_server.tls.certificates import ensure_certificate
from wardround_server.tls.own_certificate import OwnCertificate

_CHECK_PRIVATE_EVERY = timedelta(hours=1)

log = logging.getLogger(__name__)


class Tls:
    """The public host name gets the operator's certificate, if there is one. Every other name and address gets
    ours, so commands on this machine, and sites that joined under an earlier name, need nothing new.
    """

    def __init__(self, state: StateFolder, local: Origin, public: Origin | None, own: OwnCertificate | None) -> None:
        self.expiry: dict[str, datetime] = {}
        self._state = state
        self._hosts = {local.host, (public or local).host}
        self.own = own or OwnCertificate.remembered(state)
        self._own_host = _named_host(public) if self.own else ""
        self._own_files: list[bytes] = []
        self._contexts: dict[str | None, ssl.SSLContext] = {}
        self._renew_own()
        self._renew_private(datetime.now(UTC))
        self.context = self._contexts[None]
        self.context.sni_callback = self._choose

    def remember(self) -> None:
        if self.own:
            keep_line(self._state.own_certificate_file, self.own.model_dump_json())

    def renew(self, now: datetime | None = None) -> None:
        """On an error, the certificate in use stays in use."""
        now = now or datetime.now(UTC)
        if abs(now - self._checked_at) > _CHECK_PRIVATE_EVERY:
            self._renew_private(now)
        self._renew_own()

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        connection.context = self._contexts.get(name and name.lower(), self._contexts[None])

    def _renew_private(self, now: datetime) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with FileLock(self._state.locks / "certificates"):
            path = ensure_certificate(self._state, self._hosts, now)
            context.load_cert_chain(path)
            self.expiry["private"] = x509.load_pem_x509_certificate(path.read_bytes()).not_valid_after_utc
        self._contexts[None] = context
        self._checked_at = now

    def _renew_own(self) -> None:
        if self.own is None:
            return
        files = self.own.contents()
        if files == self._own_files:
            return
        context, certificate = self.own.load(self._own_host)
        until = certificate.not_valid_after_utc
        self._contexts[self._own_host] = context
        self._own_files = files
        self.expiry["own"] = until
        log.info("%s is shown %s, which lasts until %s.", self._own_host, self.own.chain_file, until.date())


def _named_host(public: Origin | None) -> str:
    """A client tells the server which name it wants, but not which address."""
    if public is None or public.is_address:
        raise InputError(
            "public_url_invalid",
            "Your own certificate needs a public address with a host name.",
            "Give --public-url https://NAME:PORT, with a name that the certificate holds.",
        )
    return public.host
