import json

import pytest

from tests.evaluation.commands import run
from tests.rounds.federation import write_site, write_study


@pytest.fixture(scope="session")
def data(tmp_path_factory, tiny_backbone):
    """Blue and grey look alike, so that the model makes mistakes."""
    folder = tmp_path_factory.mktemp("evaluation")
    write_site(folder / "a", {"red": 16, "green": 16})
    write_site(folder / "b", {"green": 16, "blue": 16, "grey": 16}, looks={"grey": "blue"})
    write_study(folder, tiny_backbone, epochs=0)
    return folder


@pytest.fixture(scope="session")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("simulations")


@pytest.fixture(scope="session")
def simulated(data, state):
    return json.loads(run("simulate", data, "--state", state, "--policy", "trusting", "--json").out)
