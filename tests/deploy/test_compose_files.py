"""What the compose files and the Dockerfile declare."""

import re

import pytest
from sqlalchemy import make_url

from tests.deploy.containers import REPOSITORY, compose_config, read_images

DEMO, HOSPITAL = "docker-compose.yml", "docker-compose.hospital.yml"


@pytest.fixture(scope="module")
def services():
    return compose_config(DEMO) | compose_config(HOSPITAL, WARDROUND_DATA="/srv/scans")


def sites_of(services):
    return {name: each for name, each in services.items() if each.get("build", {}).get("target") == "site"}


def test_our_containers_have_no_root_and_a_health_check(services):
    images = read_images()
    for service in (each for each in services.values() if "build" in each):
        image = images[service["build"]["target"]]
        assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", service.get("user", image.user))
        assert (service["read_only"], service["cap_drop"], bool(image.health_check)) == (True, ["ALL"], True)


def test_a_site_opens_no_port_and_writes_only_its_state(services):
    assert set(sites_of(services)) == {"north", "east", "site"}
    for site in sites_of(services).values():
        assert "ports" not in site
        assert [mount["target"] for mount in site["volumes"] if not mount.get("read_only")] == ["/state"]


def test_no_file_holds_a_secret(services):
    environments = [each.get("environment", {}) for each in services.values()]
    environments += [image.environment for image in read_images().values()]
    given = {name for environment in environments for name, value in environment.items() if value}
    assert not [name for name in given if re.search("PASSWORD|SECRET|TOKEN|INVITATION", name)]
    assert make_url(services["coordinator"]["environment"]["WARDROUND_DATABASE_URL"]).password is None


def test_only_the_coordinator_can_reach_the_database(services):
    url = make_url(services["coordinator"]["environment"]["WARDROUND_DATABASE_URL"])
    mounts = [(name, mount) for name, each in services.items() for mount in each["volumes"]]
    sockets = {name: mount["target"] for name, mount in mounts if mount["source"] == "database-socket"}
    assert sockets == {"database": "/var/run/postgresql", "coordinator": url.query["host"]}
    assert services["database"]["network_mode"] == "none"
    assert url.username == url.database == services["database"]["environment"]["POSTGRES_USER"]


@pytest.mark.parametrize("files", [(DEMO, "docker-compose.gpu.yml"), (HOSPITAL, "docker-compose.hospital-gpu.yml")])
def test_a_gpu_override_gives_every_site_cuda_and_a_device(files):
    services = compose_config(*files, WARDROUND_DATA="/srv/scans")
    with_gpu = {name: each for name, each in services.items() if "gpus" in each}
    assert with_gpu == sites_of(services) != {}
    assert all(each["build"]["args"]["TORCH"].startswith("cu") for each in with_gpu.values())


def test_a_hospital_is_told_to_name_its_folder():
    with pytest.raises(ValueError, match=r"WARDROUND_DATA.*labelled folder"):
        compose_config(HOSPITAL)


def test_the_build_context_holds_what_the_images_copy():
    lines = (REPOSITORY / ".dockerignore").read_text().splitlines()
    let_in = [REPOSITORY / line[1:] for line in lines if line.startswith("!")]
    assert all(path.exists() for path in let_in)
    for source in (source for image in read_images().values() for source in image.copied):
        assert any(path.is_relative_to(REPOSITORY / source) for path in let_in), source
