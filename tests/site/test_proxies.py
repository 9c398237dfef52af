"""A hospital's proxy settings, for the commands, a running site and the backbone's download."""

import hashlib
import ssl
from http.server import BaseHTTPRequestHandler

import huggingface_hub
import pytest
import trustme
from huggingface_hub.utils._http import default_client_factory

import wardround
from tests.flower.fleet import eventually
from tests.site.hospital import NAME, serving_context
from tests.site.proxy import Proxy
from tests.site.test_doctor import assert_fault, by_name, plain_machine  # noqa: F401
from wardround.model.vit.backbone import find_backbone
from wardround.rest.proxies import proxy_for
from wardround_client.running import running

COMMON_EXEMPTIONS = "localhost,[::1],fd00::/8,10.0.0.0/8,*.hospital.invalid,<local>"
KINDS = [{}, {"inspects": True}, {"secure": True, "inspects": True}, {"socks": True}]


@pytest.fixture(autouse=True)
def strict_tls(monkeypatch):
    """Python's default from 3.13."""
    create = ssl.create_default_context

    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


@pytest.fixture(params=KINDS, ids=lambda kind: "-".join(kind) or "tunnel")
def proxy(request, tmp_path, monkeypatch):
    """The only way to the coordinator's name."""
    with Proxy(tmp_path, **request.param) as it:
        monkeypatch.setenv("NO_PROXY", COMMON_EXEMPTIONS)
        monkeypatch.setenv("ALL_PROXY", "socks4://unused.invalid:1080")
        monkeypatch.setenv("ALL_PROXY" if request.param.get("socks") else "HTTPS_PROXY", it.url)
        monkeypatch.setenv("WARDROUND_PROXY_CA_FILE", str(it.ca_file))
        yield it


@pytest.mark.parametrize(
    ("exemptions", "exempt", "proxied"),
    [
        ("[::1], [fd00::5]", "[fd00::5]", "[fd00::6]"),
        ("fd00::/8", "[fd12::1]:8443", "[fe12::1]"),
        ("[fd00::]/8", "[fd12::1]", "10.0.0.1"),
        ("[fd00::5]:8443", "[fd00::5]:8443", "[fd00::5]"),
        ("10.0.0.0/8", "10.2.3.4", "11.2.3.4"),
        ("10.2.3.4:443", "10.2.3.4", "10.2.3.4:8443"),
        ("a.invalid", "b.a.invalid", "ba.invalid"),
        (".A.invalid b.invalid", "a.invalid:8443", "a.invalid.c.invalid"),
        ("*.a.invalid", "b.a.invalid", "b.invalid"),
        ("https://a.invalid/", "a.invalid", "b.invalid"),
        (",.,[,/,:,10.0.0.0/99,é", "localhost", "10.0.0.1"),
    ],
)
def test_no_proxy_takes_names_addresses_and_networks(monkeypatch, exemptions, exempt, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", exemptions)
    assert (proxy_for(f"https://{exempt}"), proxy_for(f"https://{proxied}")) == (None, "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", f"{exemptions},*")
    assert proxy_for(f"https://{proxied}") is None


def test_a_site_joins_and_runs_behind_each_kind_of_proxy(newcomer, coordinator, proxy):
    newcomer.run("join", by_name(coordinator))
    assert "passes calls on" in newcomer.run("doctor").text
    with running(newcomer.state):
        eventually(lambda: any(path.startswith("/v1/fleet/") for _, path, _ in coordinator.received))


def test_the_coordinators_commands_use_the_proxy_too(coordinator, proxy, tmp_path):
    coordinator.authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with wardround.connect(f"https://{NAME}:{coordinator.server_port}", "token", tmp_path / "ca.pem") as client:
        assert client.study_to_approve("spots") == coordinator.studies["spots"]


def test_the_backbone_is_downloaded_through_the_proxy(coordinator, proxy, tiny_backbone, tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            content = (tiny_backbone / self.path.split("/")[-1]).read_bytes()
            self.send_response_only(200)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    coordinator.RequestHandlerClass = Hub
    coordinator.authority.cert_pem.write_to_path(tmp_path / "public.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "public.pem"))
    template = f"https://{NAME}:{coordinator.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    try:
        weights = find_backbone("owner/name") / "model.safetensors"
    finally:
        huggingface_hub.set_client_factory(default_client_factory)
    assert weights.read_bytes() == (tiny_backbone / "model.safetensors").read_bytes()


def test_a_certificate_that_no_named_authority_signed_is_still_refused(newcomer, coordinator, tmp_path, monkeypatch):
    with Proxy(tmp_path) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("WARDROUND_PROXY_CA_FILE", str(proxy.ca_file))
        for tls in serving_context(trustme.CA(), NAME), serving_context(coordinator.authority, "other.invalid"):
            coordinator.tls = tls
            assert "is not trusted" in newcomer.run("join", by_name(coordinator), status=1).text
    assert not coordinator.received


@pytest.mark.parametrize(
    "address", ["socks4://p.invalid", "socks://p.invalid:1080/", "http://", "p.invalid:99999", "u:1#secret@p.invalid"]
)
def test_a_proxy_address_that_cannot_be_used_is_refused_by_name(newcomer, coordinator, monkeypatch, address):
    monkeypatch.setenv("ALL_PROXY", address)
    said = newcomer.run("join", by_name(coordinator), status=2).text
    assert ("ALL_PROXY is no address" in said, "secret" in said) == (True, False)
    assert_fault(newcomer, "proxy", "socks5://host:port", by_name(coordinator))
    with pytest.raises(wardround.InputError, match="ALL_PROXY is no address"):
        find_backbone("owner/name")
    newcomer.run("join", coordinator.invitation())


def test_something_else_at_the_address_of_a_socks_proxy(newcomer, coordinator, monkeypatch):
    coordinator.finish_request = lambda connection, _: connection.recv(99)
    coordinator.tls = None
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{coordinator.server_port}")
    assert "does not speak SOCKS 5" in newcomer.run("join", by_name(coordinator), status=1).text
    assert_fault(newcomer, "proxy", "ALL_PROXY", by_name(coordinator))
