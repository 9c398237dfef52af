import ipaddress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from wardround.errors import InputError, WardroundError
from wardround_server.state import StateFolder
from wardround_server.tls.address import Origin
from wardround_server.tls.certificates import ensure_certificate


@pytest.fixture
def state(tmp_path):
    return StateFolder(tmp_path)


def verify(state, path, name, at=None):
    authority = x509.load_pem_x509_certificate(state.ca_file.read_bytes())
    policy = PolicyBuilder().store(Store([authority])).time(at or datetime.now(UTC))
    return policy.build_server_verifier(name).verify(x509.load_pem_x509_certificate(path.read_bytes()), [])


def test_the_certificate_passes_the_web_profile_for_its_names_alone(state):
    path = ensure_certificate(state, ["hub.example.org", "192.0.2.7"])
    address = x509.IPAddress(ipaddress.ip_address("192.0.2.7"))
    for name in x509.DNSName("hub.example.org"), x509.DNSName("localhost"), address:
        assert len(verify(state, path, name)) == 2
    with pytest.raises(VerificationError):
        verify(state, path, x509.DNSName("other.example.org"))
    assert b"PRIVATE" not in state.ca_file.read_bytes()


def test_it_is_issued_anew_for_a_new_name_or_near_expiry_under_the_same_authority(state):
    path = ensure_certificate(state, ["old.example.org"])
    first, authority = path.read_bytes(), state.ca_file.read_bytes()
    assert ensure_certificate(state, ["old.example.org"]).read_bytes() == first
    assert verify(state, ensure_certificate(state, ["new.example.org"]), x509.DNSName("new.example.org"))
    assert verify(state, path, x509.DNSName("old.example.org")), "sites that joined under it still use it"
    late = datetime.now(UTC) + timedelta(days=380)
    ensure_certificate(state, ["new.example.org"], now=late)
    assert verify(state, path, x509.DNSName("new.example.org"), at=late + timedelta(days=300))
    assert state.ca_file.read_bytes() == authority


def test_a_lost_authority_is_never_replaced_silently(state):
    ensure_certificate(state, [])
    (state.root / "ca.key").unlink()
    with pytest.raises(WardroundError, match=r"ca\.key is missing"):
        ensure_certificate(state, [])


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("https://Hub.Example.org:8443/", "https://hub.example.org:8443"),
        (" hub.example.org", "https://hub.example.org"),
        ("https://[2001:db8::1]:9000", "https://[2001:db8::1]:9000"),
        ("https://hôpital.example", "https://xn--hpital-ixa.example"),
    ],
)
def test_a_public_url_is_read_as_people_type_it(typed, url):
    assert Origin.parse(typed).url == url


@pytest.mark.parametrize("typed", ["http://hub", "https://hub/api", "https://0.0.0.0:1", "hub:port", "a b", "https://"])
def test_a_public_url_that_sites_could_not_use_is_refused(typed):
    with pytest.raises(InputError, match="https://host:port"):
        Origin.parse(typed)
