import pytest

from tests.rounds.federation import simulation_of


@pytest.fixture(scope="module")
def simulation(data, tmp_path_factory):
    """Of the module's own `data`, with no noise."""
    return simulation_of(data, tmp_path_factory.mktemp("state"), "trusting")
