"""A backbone's identity, and what a new study refuses."""

import hashlib
import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch

from tests.method.saved_models import load, normalised, pictures, save_model
from wardround.errors import InputError, MismatchError
from wardround.model.vit import backbone
from wardround.model.vit.backbone import backbone_sha256, find_backbone, load_backbone, pin_backbone
from wardround.protocol.study import DEFAULT_BACKBONE, Study


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Puts a folder in an empty cache of the Hub, as the newest commit of a repository. Nothing is downloaded."""
    monkeypatch.delenv("WARDROUND_BACKBONE", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(folder, repository, commit):
        cached = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (cached / "refs").mkdir(parents=True, exist_ok=True)
        (cached / "refs" / "main").write_text(commit)
        return shutil.copytree(folder, cached / "snapshots" / commit)

    return publish


@pytest.fixture
def timm(tiny_backbone, tmp_path):
    return shutil.copytree(tiny_backbone, tmp_path / "timm")


@pytest.fixture
def dinov2(tmp_path):
    save_model("dinov2", tmp_path / "dinov2")
    return tmp_path / "dinov2"


def pin(name, size_px=32):
    study, sha256 = pin_backbone(Study(name="study", kind="image", size_px=size_px, backbone=str(name)))
    return study.backbone, sha256


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def weights_sha256(folder):
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("file", "settings"),
    [("config.json", {"num_attention_heads": 4}), ("preprocessor_config.json", {"image_std": [1, 1, 1]})],
)
def test_the_same_weights_under_other_settings_are_another_backbone(dinov2, file, settings):
    name, sha256 = pin(dinov2)
    edit(dinov2 / file, **settings)
    with pytest.raises(MismatchError, match="not the study's backbone"):
        load_backbone(name, sha256)


def test_a_folder_that_stands_in_is_recorded_under_its_own_name(timm, monkeypatch):
    monkeypatch.setenv("WARDROUND_BACKBONE", str(timm))
    assert pin(DEFAULT_BACKBONE) == (str(timm), backbone_sha256(str(timm)))


def test_a_folder_that_holds_a_known_release_is_recorded_as_that(timm, monkeypatch):
    monkeypatch.setitem(backbone._RELEASES, "known/model", backbone._Release("a" * 40, backbone_sha256(str(timm))))
    assert pin(timm)[0] == str(timm)
    monkeypatch.setenv("WARDROUND_BACKBONE", str(timm))
    assert pin("known/model")[0] == pin(DEFAULT_BACKBONE)[0] == "known/model"


def test_a_study_keeps_its_commit_when_the_hub_moves_on(hub, timm, dinov2):
    hub(dinov2, "some/model", "a" * 40)
    name, sha256 = pin("some/model")
    hub(timm, "some/model", "b" * 40)
    assert name == "some/model@" + "a" * 40
    assert load_backbone(name, sha256).shape.pixel_mean == (0.4, 0.5, 0.6)
    assert pin("some/model")[0].endswith("b" * 40)


def test_the_default_is_not_whatever_is_newest(hub, timm):
    pinned = hub(timm, DEFAULT_BACKBONE, backbone._RELEASES[DEFAULT_BACKBONE].commit)
    hub(timm, DEFAULT_BACKBONE, "b" * 40)
    assert find_backbone(DEFAULT_BACKBONE) == pinned


def test_heads_follow_timms_name_for_the_architecture_and_are_never_guessed(timm):
    edit(timm / "config.json", model_args={}, architecture="vit_huge_patch14_224")
    assert load(timm).shape.heads == 16
    edit(timm / "config.json", architecture="vit_of_our_own")
    with pytest.raises(InputError, match="number of attention heads"):
        pin(timm)


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("config.json", {"model_type": "resnet"}, "no vision transformer of a supported kind"),
        ("config.json", {"model_type": ["dinov2"]}, "no vision transformer of a supported kind"),
        ("config.json", {"model_type": "siglip"}, "lacks a layer"),
        ("config.json", {"num_attention_heads": 5}, "32 wide, with 5 heads"),
        ("config.json", {"num_attention_heads": 0}, "num_attention_heads"),
        ("config.json", {"hidden_act": "relu"}, "relu, is not supported"),
        ("config.json", {"use_swiglu_ffn": True}, "do not fit"),
        ("preprocessor_config.json", {"image_std": [0, 1, 1]}, "image_std"),
        ("preprocessor_config.json", {"image_mean": None}, "image_mean"),
        ("preprocessor_config.json", {"rescale_factor": 1 / 127.5}, "from 0 to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(dinov2, file, settings, words):
    edit(dinov2 / file, **settings)
    with pytest.raises(InputError, match=words):
        pin(dinov2)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "preprocessor_config.json"])
def test_a_damaged_or_absent_file_is_refused_by_name(dinov2, file):
    (dinov2 / file).write_bytes(b"<html>")
    with pytest.raises(InputError, match=f": {file}"):
        pin(dinov2)
    (dinov2 / file).unlink()
    with pytest.raises(InputError, match=file):
        pin(dinov2)


def test_weights_that_are_no_numbers_are_refused(timm):
    weights = safetensors.torch.load((timm / "model.safetensors").read_bytes())
    weights["norm.bias"][0] = torch.nan
    safetensors.torch.save_file(weights, timm / "model.safetensors")
    with pytest.raises(InputError, match="not finite"):
        pin(timm)


@pytest.mark.parametrize("name", ["absent/model", "/absent", "x" * 1000, "nul\0", "a/b@../..", "@"])
def test_a_name_that_leads_nowhere_is_refused(name):
    with pytest.raises(InputError, match="WARDROUND_BACKBONE"):
        pin(name)


def test_a_size_that_would_lose_the_pictures_edge_is_refused(timm):
    with pytest.raises(InputError, match=r"patches of 8 px.*such as 32"):
        pin(timm, size_px=36)


def test_a_dinov2_study_that_pins_only_weights_keeps_imagenets_pixels_and_needs_no_third_file(hub, tmp_path):
    reference, pixels = save_model("dinov2", tmp_path / "saved"), pictures(32)
    expected = reference(normalised(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))).pooler_output
    (hub(tmp_path / "saved", "some/model", "a" * 40) / "preprocessor_config.json").unlink()
    for name in (str(tmp_path / "saved"), "some/model"):
        encoder = load_backbone(name, weights_sha256(tmp_path / "saved"))
        torch.testing.assert_close(encoder(pixels).summary, expected, atol=2e-5, rtol=0)


def test_a_timm_study_that_pins_only_weights_keeps_the_heads_that_it_was_taught_with(timm):
    stored = safetensors.torch.load((timm / "model.safetensors").read_bytes())
    wider = {
        name: torch.zeros([4 * side if side >= 32 else side for side in each.shape]) for name, each in stored.items()
    }
    safetensors.torch.save_file(wider, timm / "model.safetensors")
    edit(timm / "config.json", model_args={}, architecture="vit_huge_patch14_224")
    assert load_backbone(str(timm), weights_sha256(timm)).shape.heads == 128 // 64
