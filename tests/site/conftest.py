import os

import pytest

from tests.site.hospital import Coordinator, Hospital, study_state


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("WARDROUND_"):
            monkeypatch.delenv(name)


@pytest.fixture
def coordinator():
    yield (server := Coordinator())
    server.stop()


@pytest.fixture
def newcomer(coordinator, tmp_path):
    return Hospital(tmp_path, coordinator)


@pytest.fixture
def joined(newcomer, coordinator):
    newcomer.run("join", coordinator.invitation())
    return newcomer


@pytest.fixture
def offered(joined):
    joined.add()
    return joined


@pytest.fixture
def approved(offered):
    offered.approve()
    return offered


@pytest.fixture
def working(joined, tiny_backbone):
    """It has offered its folder, and has a real worker."""
    from wardround.model.vit.backbone import backbone_sha256

    backbone = str(tiny_backbone)
    joined.coordinator.studies["spots"] = study_state(backbone=backbone, backbone_sha256=backbone_sha256(backbone))
    joined.restart()
    joined.add()
    return joined
