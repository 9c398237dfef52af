"""The compose files' services as plain processes: the demo to its last round, and then a hospital."""

import json

import pytest
from sqlalchemy import make_url

from benchmarks.tiny import write_pictures, write_study
from tests.deploy.containers import Host, compose_config
from tests.operations.databases import database_url

LABELS = ["solid mass", "cyst", "ring lesion"]


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def demo(tmp_path_factory, tiny_backbone):
    """The tests' own database stands in for the service. Pictures stand in for the phantoms, and nothing trains."""
    services, host = compose_config("docker-compose.yml"), Host(tmp_path_factory.mktemp("host"), tiny_backbone)
    del services["coordinator"]["depends_on"]["database"]
    database = database_url(host.volume("coordinator"))
    # A socket's path leads out of a namespace, and an address does not. With no URL, it is SQLite.
    services["coordinator"]["environment"]["WARDROUND_DATABASE_URL"] = "" if make_url(database).host else database
    data = host.volume("phantoms")
    write_pictures(data / "1-north", LABELS[:2], seed=1)
    write_pictures(data / "2-east", LABELS, seed=2)
    write_study(data / "study.toml", "phantoms", [], epochs=0)
    before = files_in(data)
    try:
        host.up(services, "rounds").wait_until("service_completed_successfully")
        yield host, services
    finally:
        statuses = host.down()
    assert set(statuses.values()) == {0}, "SIGTERM stops every container in order"
    assert files_in(data) == before, "the data is mounted read-only"


def at_coordinator(host, *arguments):
    status, output = host.containers["coordinator"].execute("wardround", *arguments)
    assert status == 0, output
    return output


def test_the_demo_sites_enrol_and_teach_and_a_second_up_repeats_nothing(demo):
    host, services = demo
    for one_shot in ("setup", "rounds"):
        del host.containers[one_shot]
        host.up(services, one_shot).wait_until("service_completed_successfully")
    rounds = json.loads(at_coordinator(host, "round", "list", "phantoms", "--json"))
    assert [(each["domains"], each["state"]) for each in rounds] == [
        (["north/mri"], "succeeded"),
        (["east/mri"], "succeeded"),
    ]
    assert len(list(host.volume("north").glob("backbones/*/model.safetensors"))) == 1


def test_a_hospital_is_up_with_one_invitation_and_consents_to_nothing_by_itself(demo, tmp_path):
    host, _ = demo
    write_pictures(tmp_path / "scans", LABELS, seed=3)
    invitation = at_coordinator(host, "invite", "west").splitlines()[0]
    variables = {"WARDROUND_DATA": str(tmp_path / "scans"), "WARDROUND_INVITATION": invitation}
    site = host.up(compose_config("docker-compose.hospital.yml", **variables), "site")
    site.wait_until("service_healthy")
    status, output = site.execute("wardround", "site", "add", "/data", "--study", "phantoms", "--name", "mri")
    assert status == 0, output
    domains = json.loads(at_coordinator(host, "study", "domains", "phantoms", "--json"))
    assert [(each["approved"], each["classes"]) for each in domains if each["site"] == "west"] == [(False, {})]
    assert (site.stop(), site.is_healthy()) == (0, False)
