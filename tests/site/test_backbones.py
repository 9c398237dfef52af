"""A site that lacks a study's backbone fetches it from the coordinator."""

import shutil

import huggingface_hub.constants
import pytest

from tests.site.hospital import study_state
from wardround.errors import Cancelled, WardroundError
from wardround.model.vit.backbone import backbone_sha256, load_backbone, pinned_folder
from wardround_client.backbones import fetch_backbone


@pytest.fixture
def study(joined, tiny_backbone, tmp_path, monkeypatch):
    """Its backbone is on the Hub by name, and in fact at the coordinator alone."""
    monkeypatch.delenv("WARDROUND_BACKBONE", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    joined.coordinator.backbone = shutil.copytree(tiny_backbone, tmp_path / "at-the-coordinator")
    return study_state(backbone="hub/name", backbone_sha256=backbone_sha256(str(tiny_backbone)))


def fetch(site, study):
    """Returns the progress that was reported."""
    progress = []
    fetch_backbone(site.state, study, progress.append)
    return progress


def kept(site):
    return {path.name for path in site.state.backbones.iterdir() if path.is_dir()}


def test_it_is_fetched_once_and_again_when_the_copy_is_damaged(joined, study):
    assert {each.activity for each in fetch(joined, study)} == {"downloading"}
    folder = pinned_folder("hub/name", study.backbone_sha256)
    assert folder.parent == joined.state.backbones
    assert fetch(joined, study) == []
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert fetch(joined, study)
    assert load_backbone("hub/name", study.backbone_sha256).shape.depth == 4


def test_a_folder_on_this_machine_is_used_only_if_it_is_the_studys(joined, study, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_BACKBONE", str(tiny_backbone))
    assert fetch(joined, study) == []
    other = shutil.copytree(tiny_backbone, tmp_path / "other")
    (other / "config.json").write_text("{}")
    monkeypatch.setenv("WARDROUND_BACKBONE", str(other))
    assert fetch(joined, study)
    assert pinned_folder("hub/name", study.backbone_sha256).parent == joined.state.backbones


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_other_files_than_the_studys_are_refused_and_not_kept(joined, study, file):
    with (joined.coordinator.backbone / file).open("ab") as changed:
        changed.write(b" ")
    with pytest.raises(WardroundError) as refusal:
        fetch(joined, study)
    assert (refusal.value.code, kept(joined)) == ("backbone_mismatch", set())


def test_a_file_of_another_name_is_never_written(joined, study):
    (joined.coordinator.backbone / "site.json").write_text("{}")
    with pytest.raises(WardroundError) as refusal:
        fetch(joined, study)
    assert (refusal.value.code, kept(joined)) == ("backbone_missing", set())


def test_a_cancelled_or_killed_download_leaves_nothing(joined, study):
    def cancel(progress):
        raise Cancelled

    (joined.state.backbones / ".partial-of-a-killed-process").mkdir(parents=True)
    with pytest.raises(Cancelled):
        fetch_backbone(joined.state, study, cancel)
    assert kept(joined) == set()
