import pytest

from tests.flower.fleet import Fleet, doubled
from wardround.processes import free_port


@pytest.fixture(scope="module")
def running_fleet(tmp_path_factory):
    """North and south are online, with no PATH, and with a proxy that loopback calls have to ignore."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{free_port()}")
        patch.setenv("no_proxy", "")
        patch.setenv("PATH", "")
        fleet = Fleet(tmp_path_factory.mktemp("fleet"))
        try:
            for site in [fleet.enrol("north"), fleet.enrol("south")]:
                site.start()
            yield fleet
        finally:
            fleet.close()


@pytest.fixture
def fleet(running_fleet):
    running_fleet.waits.clear()
    for name in ("north", "south"):
        running_fleet.sites[name].perform = doubled
        running_fleet.sites[name].wait_until_online()
    return running_fleet
