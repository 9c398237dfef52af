"""The coordinator's private certificate authority, which invitations pin, and its server certificate."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from wardround.errors import WardroundError
from wardround.files import write_atomically
from wardround_server.state import StateFolder, keep_line

_AUTHORITY_LIFE = timedelta(days=20 * 365)
# Browsers refuse a server certificate that lives longer.
_SERVER_LIFE = timedelta(days=397)
_RENEW_BEFORE = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)
_PEM = serialization.Encoding.PEM

_Identity = tuple[ec.EllipticCurvePrivateKey, x509.Certificate]


def ensure_certificate(state: StateFolder, hosts: Iterable[str], now: datetime | None = None) -> Path:
    """The file with the server's key and a certificate for `hosts` and loopback, issued anew if need be.

    It keeps its earlier names, because a site goes on using the address with which it joined.
    """
    now = now or datetime.now(UTC)
    authority = _authority(state, now)
    names = {_general_name(host) for host in (*hosts, "localhost", "127.0.0.1", "::1")}
    path = state.server_key_file
    present = _read(path)[1] if path.exists() else None
    if not (present and names <= _names(present) and _still_serves(present, authority[1], now)):
        names |= _names(present) if present else set()
        _write(path, _issue_server(authority, sorted(names, key=repr), now))
    return path


def _authority(state: StateFolder, now: datetime) -> _Identity:
    path = state.ca_key_file
    if not path.exists():
        if state.ca_file.exists():
            raise _damaged(path)
        _write(path, _issue_authority(now))
    authority = _read(path)
    keep_line(state.ca_file, authority[1].public_bytes(_PEM).decode())
    state.ca_file.chmod(0o644)
    return authority


def _names(certificate: x509.Certificate) -> set[x509.GeneralName]:
    return set(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _still_serves(certificate: x509.Certificate, authority: x509.Certificate, now: datetime) -> bool:
    return (
        certificate.issuer == authority.subject
        and certificate.not_valid_before_utc <= now < certificate.not_valid_after_utc - _RENEW_BEFORE
    )


def _issue_authority(now: datetime) -> _Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"wardround authority {secrets.token_hex(4)}")
    builder = _builder(name, key, now, _AUTHORITY_LIFE, is_authority=True).issuer_name(name)
    return key, builder.sign(key, hashes.SHA256())


def _issue_server(authority: _Identity, names: list[x509.GeneralName], now: datetime) -> _Identity:
    signer, issuer = authority
    key = ec.generate_private_key(ec.SECP256R1())
    builder = (
        _builder(_name("wardround coordinator"), key, now, _SERVER_LIFE, is_authority=False)
        .issuer_name(issuer.subject)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
    )
    return key, builder.sign(signer, hashes.SHA256())


def _builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, now: datetime, life: timedelta, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now - _CLOCK_SKEW + life)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write(path: Path, identity: _Identity) -> None:
    """A key shares its file with its certificate, so that no crash can leave a pair that does not match."""
    key, certificate = identity
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(path, private + certificate.public_bytes(_PEM))


def _read(path: Path) -> _Identity:
    content = path.read_bytes()
    try:
        key = serialization.load_pem_private_key(content, None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key, x509.load_pem_x509_certificate(content)
    except (ValueError, TypeError):
        pass
    raise _damaged(path)


def _damaged(path: Path) -> WardroundError:
    return WardroundError(
        "certificate_damaged",
        f"{path} is missing or damaged.",
        "Restore it from a backup. A deleted server.key is made anew. So is the authority if you delete "
        "both ca.key and ca.pem, but every site then needs a new invitation.",
    )
