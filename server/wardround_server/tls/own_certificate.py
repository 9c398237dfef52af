"""The operator's own certificate for the public address, from a public or a private authority."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from wardround.errors import InputError
from wardround.protocol.base import Frozen
from wardround.protocol.versions import require_format
from wardround_server.state import StateFolder

_FORMAT = 1
# They travel in every invitation.
_MAX_AUTHORITIES = 8


class OwnCertificate(Frozen):
    """The two files are read again when they change. The authority is not: enrolled sites hold a copy of it."""

    format: int = _FORMAT
    chain_file: Path
    key_file: Path
    authority_pem: str | None

    @classmethod
    def given(cls, chain_file: Path, key_file: Path | None, authority_file: Path | None) -> Self:
        # Not resolved, because a renewal may point a link at new files.
        chain_file, key_file = (path.expanduser().absolute() for path in (chain_file, key_file or chain_file))
        authority_pem = _authorities(authority_file.expanduser()) if authority_file else None
        return cls(chain_file=chain_file, key_file=key_file, authority_pem=authority_pem)

    @classmethod
    def remembered(cls, state: StateFolder) -> Self | None:
        try:
            found = cls.model_validate_json(state.own_certificate_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise _unusable(f"{state.own_certificate_file} is damaged.", "Give --tls-cert again.") from None
        require_format(str(state.own_certificate_file), found.format, _FORMAT)
        return found

    def contents(self) -> list[bytes]:
        return [_read(self.chain_file), _read(self.key_file)]

    def load(self, host: str) -> tuple[ssl.SSLContext, x509.Certificate]:
        """Refuses a certificate that a site would refuse."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.chain_file, self.key_file, password="")
        except OSError:
            raise _unusable(
                f"{self.key_file} does not hold the key of the first certificate in {self.chain_file}.",
                "Give PEM files: the server's certificate followed by its intermediates in --tls-cert, "
                "and its key, with no passphrase, in --tls-key.",
            ) from None
        try:
            return context, _shown_to_a_site(context, host, self.authority_pem)
        except ssl.SSLError as error:
            reason = str(getattr(error, "verify_message", error.reason)).rstrip(".")
            raise _unusable(
                f"Sites would refuse {self.chain_file} for {host}: {reason}.",
                "It must be in date, name the host of --public-url, and be followed by its intermediates. "
                "If its authority is a private one, give that one's root certificate with --tls-ca.",
            ) from None


def invitation_trust(state: StateFolder) -> dict[str, Any]:
    """The fields of an invitation that say whose certificates the site accepts."""
    ours, own = state.ca_file.read_text(), OwnCertificate.remembered(state)
    if own is None:
        return {"ca_pem": ours}
    return {"ca_pem": ours + (own.authority_pem or ""), "public_authorities": own.authority_pem is None}


def _shown_to_a_site(server_context: ssl.SSLContext, host: str, authority_pem: str | None) -> x509.Certificate:
    """A handshake in memory, so that the verdict and its wording are OpenSSL's, as they will be at a site."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    site = ssl.create_default_context(cadata=authority_pem).wrap_bio(back, there, server_hostname=host)
    server = server_context.wrap_bio(there, back, server_side=True)
    for side in (site, server) * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return x509.load_der_x509_certificate(site.getpeercert(binary_form=True) or b"")


def _authorities(path: Path) -> str:
    """Only certificates are taken, so a key in the same file never reaches an invitation."""
    remedy = "Give --tls-ca the root certificate, in PEM, of the authority that signed yours. A public one needs none."
    try:
        found = x509.load_pem_x509_certificates(_read(path))
    except ValueError:
        raise _unusable(f"{path} holds no PEM certificate.", remedy) from None
    if len(found) > _MAX_AUTHORITIES:
        raise _unusable(f"{path} holds {len(found)} certificates, and the limit is {_MAX_AUTHORITIES}.", remedy)
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in found)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unusable(
            f"Cannot read {path}: {error.strerror}.",
            "Name your certificate's files with --tls-cert, --tls-key and --tls-ca. To use wardround's own "
            "certificate again, delete own-certificate.json from the state folder.",
        ) from None


def _unusable(cause: str, remedy: str) -> InputError:
    return InputError("certificate_unusable", cause, remedy)
