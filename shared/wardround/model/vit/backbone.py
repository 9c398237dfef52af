"""Finds a backbone's weights, on the Hugging Face Hub or in a folder, and loads them into our encoder."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from wardround.errors import InputError, MismatchError
from wardround.model.vit.encoder import Architecture, Encoder
from wardround.protocol.study import NO_BACKBONE, NO_BACKBONE_SHA256

_FILES = ("config.json", "model.safetensors")
_HEAD_WIDTH = 64
_TIMM_NAMES = {
    "cls_token": "stem.class_token",
    "pos_embed": "stem.positions",
    "patch_embed.proj.": "stem.patches.",
    ".attn.": ".",
    ".mlp.": ".",
}
_DINOV2_NAMES = {
    "embeddings.cls_token": "stem.class_token",
    "embeddings.position_embeddings": "stem.positions",
    "embeddings.patch_embeddings.projection.": "stem.patches.",
    "encoder.layer.": "blocks.",
    ".attention.attention.": ".",
    ".attention.output.dense.": ".proj.",
    ".mlp.": ".",
    "layernorm.": "norm.",
}


def find_backbone(name: str) -> Path:
    """The folder with the weights: `WARDROUND_BACKBONE` if set, else the folder `name`, else a download."""
    folder = Path(os.environ.get("WARDROUND_BACKBONE") or name)
    if all((folder / file).is_file() for file in _FILES):
        return folder
    remedy = f"Put {' and '.join(_FILES)} in a folder, and name it in WARDROUND_BACKBONE."
    if folder.is_absolute() or folder != Path(name):
        raise InputError("backbone_missing", f"{folder} holds no backbone.", remedy)
    try:
        return [_download(name, file) for file in _FILES][-1].parent
    except Exception as error:
        cause = f"The backbone {name} is no folder here, and cannot be downloaded ({type(error).__name__})."
        raise InputError("backbone_missing", cause, remedy) from error


def _download(repository: str, file: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub

    # The cache comes first, so that a machine behind a firewall never waits for the Hub.
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return Path(cached)
    # A download would retry for many minutes where a firewall drops packets.
    huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, file), timeout=10)
    return Path(huggingface_hub.hf_hub_download(repository, file))


def backbone_sha256(name: str) -> str:
    if name == NO_BACKBONE:
        return NO_BACKBONE_SHA256
    weights = find_backbone(name) / "model.safetensors"
    return _file_sha256(weights, weights.stat().st_mtime_ns)


@functools.cache
def _file_sha256(path: Path, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_backbone(name: str, sha256: str) -> Encoder:
    """The frozen encoder, on CUDA when there is one. Callers share it, and must not change it."""
    if backbone_sha256(name) != sha256:
        raise MismatchError(
            "backbone_mismatch",
            f"The weights in {find_backbone(name)} are not the study's backbone (SHA-256 {sha256[:12]}).",
            "Copy the coordinator's backbone folder here, and name it in WARDROUND_BACKBONE.",
        )
    return _load(find_backbone(name), sha256).to(best_device())


@functools.lru_cache(maxsize=2)
def _load(folder: Path, sha256: str) -> Encoder:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        read = _read_dinov2 if config.get("model_type") == "dinov2" else _read_timm
        shape, weights = read(config, weights)
        with torch.device("meta"):
            encoder = Encoder(shape)
        encoder.load_state_dict({key: value.float() for key, value in weights.items()}, assign=True)
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(
            "backbone_missing",
            f"{folder} holds no backbone that wardround can read.",
            "Use a plain timm ViT with a class token, or DINOv2 as transformers saves it.",
        ) from error
    return encoder


def _read_timm(config: dict[str, Any], stored: dict[str, Tensor]) -> tuple[Architecture, dict[str, Tensor]]:
    weights = {key: value for key, value in _rename(stored, _TIMM_NAMES).items() if not key.startswith("head.")}
    heads = config.get("model_args", {}).get("num_heads", weights["stem.positions"].shape[-1] // _HEAD_WIDTH)
    pixels = config["pretrained_cfg"]
    return _architecture(weights, heads, tuple(pixels["mean"]), tuple(pixels["std"])), weights


def _read_dinov2(config: dict[str, Any], stored: dict[str, Tensor]) -> tuple[Architecture, dict[str, Tensor]]:
    weights = _rename(stored, _DINOV2_NAMES)
    weights.pop("embeddings.mask_token", None)
    for index in range(config["num_hidden_layers"]):
        block = f"blocks.{index}."
        for part in ("weight", "bias"):
            separate = [weights.pop(f"{block}{name}.{part}") for name in ("query", "key", "value")]
            weights[f"{block}qkv.{part}"] = torch.cat(separate)
        for layer, name in (("proj", "layer_scale1"), ("fc2", "layer_scale2")):
            scale = weights.pop(f"{block}{name}.lambda1")
            weights[f"{block}{layer}.weight"] = weights[f"{block}{layer}.weight"] * scale[:, None]
            weights[f"{block}{layer}.bias"] = weights[f"{block}{layer}.bias"] * scale
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return _architecture(weights, config["num_attention_heads"], *imagenet), weights


def _rename(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    for old, new in names.items():
        weights = {key.replace(old, new): value for key, value in weights.items()}
    return weights


def _architecture(
    weights: dict[str, Tensor], heads: int, mean: tuple[float, ...], std: tuple[float, ...]
) -> Architecture:
    _, positions, width = weights["stem.positions"].shape
    return Architecture(
        width=width,
        depth=sum(key.endswith(".qkv.weight") for key in weights),
        heads=heads,
        hidden=len(weights["blocks.0.fc1.bias"]),
        patch_px=weights["stem.patches.weight"].shape[-1],
        grid=round((positions - 1) ** 0.5),
        pixel_mean=mean,
        pixel_std=std,
    )
