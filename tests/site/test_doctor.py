import shutil
import socket
from datetime import UTC, datetime, timedelta

import huggingface_hub.constants
import pytest
import torch
import trustme

from tests.flower.fleet import eventually
from tests.site.hospital import NAME, serving_context, study_state
from tests.site.proxy import Proxy
from wardround.model.vit.backbone import backbone_sha256
from wardround.protocol.versions import Versions
from wardround_client import doctor
from wardround_client.running import running


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    """It has no GPU, no name server and no model cache."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor, "NVIDIA_DEVICE", tmp_path / "nvidiactl")
    monkeypatch.setattr(doctor, "MIN_FREE_BYTES", 1)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)


def fault(hospital, *invitation):
    """The one check that fails, and its words."""
    [failed] = [each for each in hospital.json("doctor", *invitation, status=1) if not each["ok"]]
    return failed["check"], f"{failed['found']} {failed['remedy']}"


def assert_fault(hospital, check, words, *invitation):
    found, text = fault(hospital, *invitation)
    assert (found, words in text, "password@1" in text) == (check, True, False), text


def by_name(coordinator):
    return coordinator.invitation(url=f"https://{NAME}:{coordinator.server_port}")


def test_a_healthy_site_passes_every_check(joined):
    checks = ["proxy", "name lookup", "TLS", "clock", "version", "key", "disk", "GPU", "backbone"]
    assert [each["check"] for each in joined.json("doctor")] == checks


def test_an_unknown_name_is_found_before_joining(newcomer, coordinator):
    assert "site doctor INVITATION" in newcomer.run("join", by_name(coordinator), status=1).text
    assert_fault(newcomer, "name lookup", NAME, by_name(coordinator))


def test_a_closed_port(joined, coordinator):
    coordinator.shutdown()
    coordinator.socket.shutdown(socket.SHUT_RDWR)
    assert_fault(joined, "connection", "firewall")


def test_certificates_and_their_absence(joined, coordinator):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    for tls, check, words in [
        (serving_context(trustme.CA(), "127.0.0.1"), "TLS", "WARDROUND_PROXY_CA_FILE"),
        (serving_context(coordinator.authority, NAME), "TLS", "--public-url"),
        (serving_context(coordinator.authority, "127.0.0.1", not_before=tomorrow), "clock", "not yet valid"),
    ]:
        coordinator.tls = tls
        assert_fault(joined, check, words)


@pytest.mark.parametrize(("error_s", "words"), [(-3600, "ahead of"), (3600, "behind")])
def test_a_wrong_clock(joined, coordinator, error_s, words):
    coordinator.clock_error_s = error_s
    assert_fault(joined, "clock", f"s {words} the coordinator's")


def test_a_revoked_key(joined, coordinator):
    coordinator.status = 401
    assert_fault(joined, "key", "new invitation")


def test_another_version(joined, coordinator):
    coordinator.versions = Versions(preprocessing=99)
    assert_fault(joined, "version", "preprocessing version 99")


def test_little_room(joined, monkeypatch):
    monkeypatch.setattr(doctor, "MIN_FREE_BYTES", 1 << 60)
    assert_fault(joined, "disk", "GiB free")


def test_a_gpu_that_torch_cannot_use_is_pointed_out(joined):
    doctor.NVIDIA_DEVICE.touch()
    assert "cannot use it" in joined.run("doctor").text


def test_a_gpu_too_old_for_the_build_is_pointed_out(joined, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla P100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (6, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    assert "cannot use Tesla P100" in joined.run("doctor").text


def test_a_backbone_that_is_missing_or_another_and_then_in_a_folder(joined, tiny_backbone, tmp_path, monkeypatch):
    sha256 = backbone_sha256(str(tiny_backbone))
    joined.coordinator.studies["spots"] = study_state(backbone="hub/name", backbone_sha256=sha256)
    joined.add()
    joined.approve()
    assert "fetches it from the coordinator" in joined.run("doctor").text
    other = shutil.copytree(tiny_backbone, tmp_path / "other")
    (other / "model.safetensors").write_bytes(b"other weights")
    monkeypatch.setenv("WARDROUND_BACKBONE", str(other))
    assert "fetches it from the coordinator" in joined.run("doctor").text
    monkeypatch.setenv("WARDROUND_BACKBONE", str(tiny_backbone))
    assert "holds the study's backbone" in joined.run("doctor").text


@pytest.mark.parametrize(("status", "words"), [("403 Forbidden", f"allow {NAME}"), ("407 Login", "Give its login")])
def test_a_proxy_that_refuses(newcomer, coordinator, tmp_path, monkeypatch, status, words):
    with Proxy(tmp_path, status=status) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert_fault(newcomer, "proxy", words, by_name(coordinator))


@pytest.mark.parametrize("address", ["proxy.invalid:3128", "ftp://proxy.invalid"])
def test_a_proxy_that_is_not_there(newcomer, coordinator, monkeypatch, address):
    monkeypatch.setenv("HTTPS_PROXY", address)
    assert_fault(newcomer, "proxy", "HTTPS_PROXY", by_name(coordinator))


@pytest.mark.parametrize(("secure", "inspects"), [(False, True), (True, False), (True, True)])
def test_a_proxy_with_its_own_authority_works_once_named(
    newcomer, coordinator, tmp_path, monkeypatch, secure, inspects
):
    with Proxy(tmp_path, secure, inspects) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        newcomer.run("join", by_name(coordinator), status=1)
        assert_fault(newcomer, "TLS", "WARDROUND_PROXY_CA_FILE", by_name(coordinator))
        monkeypatch.setenv("WARDROUND_PROXY_CA_FILE", str(newcomer.data.study_file))
        assert "no PEM certificate" in newcomer.run("join", by_name(coordinator), status=2).text
        monkeypatch.setenv("WARDROUND_PROXY_CA_FILE", str(proxy.ca_file))
        newcomer.run("join", by_name(coordinator))
        assert "passes calls on" in newcomer.run("doctor").text
        assert (b"POST /v1/sites" in proxy.seen) == inspects


def test_an_operators_certificate_is_trusted_only_as_the_invitation_says(newcomer, coordinator, monkeypatch):
    operator = trustme.CA()
    coordinator.tls = serving_context(operator, "127.0.0.1")
    ours, theirs = (each.cert_pem.bytes().decode() for each in (coordinator.authority, operator))
    newcomer.run("join", coordinator.invitation(public_authorities=True), status=1)
    newcomer.run("join", coordinator.invitation(ca_pem=ours + theirs))
    monkeypatch.setattr("certifi.contents", lambda: theirs)
    newcomer.run("join", coordinator.invitation(), status=1)
    newcomer.run("join", coordinator.invitation(public_authorities=True))


def test_a_running_site_says_when_the_certificate_is_not_trusted(joined, coordinator, caplog):
    coordinator.tls = serving_context(trustme.CA(), "127.0.0.1")
    with running(joined.state):
        eventually(lambda: "certificate is not trusted" in caplog.text)
        assert "running, but not connected" in joined.run("status", "--check", status=1).text
