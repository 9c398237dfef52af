import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from wardround.errors import InputError
from wardround_server.state import StateFolder, keep_line
from wardround_server.tls.address import Origin
from wardround_server.tls.contexts import Tls
from wardround_server.tls.own_certificate import OwnCertificate, invitation_trust

HUB = "hub.example.org"
LOCAL, PUBLIC = Origin("127.0.0.1", 8443), Origin(HUB, 8443)


class Operator:
    def __init__(self, folder):
        self.state, self.root = StateFolder(folder / "state"), trustme.CA()
        self.chain, self.key, self.authority = (folder / name for name in ("chain.pem", "key.pem", "root.pem"))
        self.root.cert_pem.write_to_path(self.authority)
        self.first = self.issue()

    def issue(self, name=HUB, by=None, **dates):
        """Each comes from a new intermediate, as a public authority's may."""
        issued = (by or self.root).create_child_ca().issue_cert(name, **dates)
        self.chain.write_bytes(b"".join(blob.bytes() for blob in issued.cert_chain_pems))
        issued.private_key_pem.write_to_path(self.key)
        return x509.load_pem_x509_certificate(self.chain.read_bytes())

    def start(self, is_private=True, public=PUBLIC):
        own = OwnCertificate.given(self.chain, self.key, self.authority if is_private else None)
        (tls := Tls(self.state, LOCAL, public, own)).remember()
        return tls


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


def shown(tls, host, trusted):
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl.create_default_context(cadata=trusted).wrap_bio(back, there, server_hostname=host)
    for side in (client, tls.context.wrap_bio(there, back, server_side=True)) * 3:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


def test_the_public_name_gets_the_operators_and_every_other_gets_ours(operator):
    Tls(operator.state, LOCAL, Origin("earlier.example.org", 8443), None)
    tls, ours = operator.start(), operator.state.ca_file.read_text()
    assert invitation_trust(operator.state) == {
        "ca_pem": ours + operator.authority.read_text(),
        "public_authorities": False,
    }
    assert shown(tls, HUB.upper(), operator.authority.read_text()) == operator.first
    for host in "127.0.0.1", "localhost", "earlier.example.org":
        assert "wardround" in shown(tls, host, ours).issuer.rfc4514_string()
    assert shown(Tls(operator.state, LOCAL, PUBLIC, None), HUB, operator.authority.read_text()) == operator.first


@pytest.mark.parametrize("authority", ["ours", "private", "public"])
def test_a_command_beside_the_state_folder_trusts_what_each_address_shows(operator, monkeypatch, authority):
    if authority == "public":
        monkeypatch.setenv("SSL_CERT_FILE", str(operator.authority))
    tls = Tls(operator.state, LOCAL, PUBLIC, None) if authority == "ours" else operator.start(authority == "private")
    keep_line(operator.state.public_url_file, PUBLIC.url)
    assert shown(tls, LOCAL.host, operator.state.authority_at(LOCAL.url)) != operator.first
    is_the_operators = shown(tls, HUB, operator.state.authority_at(PUBLIC.url)) == operator.first
    assert is_the_operators == (authority != "ours")


def test_a_public_authority_is_not_pinned(operator, monkeypatch):
    with pytest.raises(InputError, match="--tls-ca"):
        operator.start(is_private=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(operator.authority))
    assert shown(operator.start(is_private=False), HUB, None) == operator.first
    assert invitation_trust(operator.state) == {
        "ca_pem": operator.state.ca_file.read_text(),
        "public_authorities": True,
    }


def test_both_kinds_are_renewed_in_the_running_process_under_the_trust_of_old_invitations(operator):
    tls, trusted = operator.start(), invitation_trust(operator.state)["ca_pem"]
    renewed, ours = operator.issue(), shown(tls, "localhost", trusted)
    tls.renew()
    assert (shown(tls, HUB, trusted), shown(tls, "localhost", trusted)) == (renewed, ours)
    tls.renew(datetime.now(UTC) + timedelta(days=380))
    assert tls.expiry["private"] > ours.not_valid_after_utc + timedelta(days=300)
    with pytest.raises(ssl.SSLCertVerificationError, match="not yet valid"):
        shown(tls, "localhost", trusted)


def locked(operator):
    key = serialization.load_pem_private_key(operator.key.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    operator.key.write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"secret")))


def without_intermediate(operator):
    operator.chain.write_bytes(operator.issue().public_bytes(serialization.Encoding.PEM))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda it: it.issue("other.example.org"), "Hostname mismatch"),
        (lambda it: it.issue(not_after=datetime(2001, 1, 1)), "has expired"),
        (lambda it: it.issue(by=trustme.CA()), "unable to get local issuer"),
        (without_intermediate, "unable to get local issuer"),
        (lambda it: trustme.CA().private_key_pem.write_to_path(it.key), "does not hold the key"),
        (locked, "no passphrase"),
        (lambda it: it.chain.write_bytes(b""), "PEM files"),
        (lambda it: it.key.unlink(), "No such file"),
    ],
)
def test_a_certificate_that_sites_would_refuse_stops_a_start_and_replaces_no_good_one(operator, spoil, words):
    tls = operator.start()
    spoil(operator)
    for attempt in tls.renew, operator.start:
        with pytest.raises(InputError, match=words):
            attempt()
    assert shown(tls, HUB, operator.authority.read_text()) == operator.first


def test_files_as_windows_saves_them_work_and_no_key_reaches_an_invitation(operator):
    clean = operator.authority.read_text()
    operator.root.private_key_pem.write_to_path(operator.authority, append=True)
    for file in operator.chain, operator.key, operator.authority:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert shown(operator.start(), HUB, clean) == operator.first
    assert invitation_trust(operator.state)["ca_pem"] == operator.state.ca_file.read_text() + clean


@pytest.mark.parametrize("public", [None, Origin("127.0.0.2", 8443), Origin("::1", 8443)])
def test_it_needs_a_host_name(operator, public):
    with pytest.raises(InputError, match="host name"):
        operator.start(public=public)
