import pytest

from tests.dataset.folders import Site


@pytest.fixture
def empty_site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def site(empty_site):
    return empty_site.fill()
