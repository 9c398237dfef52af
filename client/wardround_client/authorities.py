"""The certificate authorities that a site trusts when it calls its coordinator."""

import os
from pathlib import Path

import certifi
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from wardround.errors import InputError
from wardround.protocol.enrolment import Address

PROXY_CA_VARIABLE = "WARDROUND_PROXY_CA_FILE"


def trusted_pem(coordinator: Address) -> bytes:
    """Those of the invitation, and that of a proxy which opens TLS connections to inspect them."""
    public = certifi.contents() if coordinator.public_authorities else ""
    return "\n".join([coordinator.ca_pem, public, _proxy_authority()]).encode()


def _proxy_authority() -> str:
    if not (name := os.environ.get(PROXY_CA_VARIABLE)):
        return ""
    path = Path(name).expanduser().absolute()
    try:
        certificates = x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it holds no PEM certificate"
        raise InputError(
            "ca_file_invalid",
            f"Cannot use {path}, which {PROXY_CA_VARIABLE} names: {reason}.",
            'Ask for the proxy\'s certificate authority as PEM ("Base-64" on Windows).',
        ) from None
    # The hop to an https:// proxy and the backbone's download look only here, in this process and its children.
    os.environ["SSL_CERT_FILE"] = str(path)
    return "".join(each.public_bytes(Encoding.PEM).decode() for each in certificates)
