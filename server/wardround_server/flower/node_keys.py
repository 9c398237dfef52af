"""A node's id is the hash of its public key, so our database alone says who may connect."""

import hashlib
from contextlib import suppress

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wardround.errors import InputError


def node_id_of(public_key_pem: str) -> str:
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(public_key_pem.encode())
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1):
            as_sent = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
            return fingerprint(as_sent)
    raise InputError(
        "key_invalid",
        "The site's public key is no ECDSA P-384 key in PEM.",
        "Run `wardround site join` again, which makes a new key.",
    )


def fingerprint(public_key: bytes) -> str:
    """The id of the node that sends these bytes with each call."""
    return hashlib.sha256(public_key).hexdigest()


def flower_number(node_id: str) -> int:
    """Flower's own ids have 64 bits."""
    return int(node_id[:16], 16)
