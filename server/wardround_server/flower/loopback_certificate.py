"""The certificate between the gateway and its SuperLink. No site ever sees it."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wardround.files import write_atomically
from wardround.processes import LOOPBACK


def write_loopback_certificate(certificate_file: Path, key_file: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=wardround SuperLink")
    # It is trusted by itself alone and replaced at every start, so dates would add only a way to fail.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    write_atomically(certificate_file, certificate.public_bytes(pem))
    write_atomically(key_file, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
