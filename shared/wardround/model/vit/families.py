"""Reads the vision transformers that timm and transformers save, each into our one encoder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor

from wardround.model.vit.encoder import ACTIVATIONS, Architecture, Encoder

Json = dict[str, Any]
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class _Family:
    """A kind of transformers model: the settings that its config.json may leave out, and what is always so."""

    heads: int
    norm_eps: float
    activation: str
    architecture: Mapping[str, Any] = field(default_factory=dict)


_SIGLIP = _Family(12, 1e-6, "gelu_pytorch_tanh", {"class_tokens": 0})
_CLIP = _Family(12, 1e-5, "quick_gelu", {"norms_stem": True})
_FAMILIES = {
    "vit": _Family(12, 1e-12, "gelu"),
    "dinov2": _Family(12, 1e-6, "gelu"),
    "dinov2_with_registers": _Family(12, 1e-6, "gelu", {"antialias": True}),
    "dinov3_vit": _Family(6, 1e-5, "gelu", {"rotary_base": 100.0}),
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
}
# timm keeps the number of heads in its code, by the name of the architecture.
_TIMM_ARCHITECTURE = re.compile(r"(?:vit|deit)_([a-z]+)_patch\d+_\d+")
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16, "giant": 16, "gigantic": 16}

# Text towers, classifiers, and what only pretraining needs.
_UNUSED = re.compile(
    r"text_model\.|text_projection\.|visual_projection\.|logit_(scale|bias)$|classifier\.|pooler\.|head\.(weight|bias)$"
    r"|.*\.(mask_token|position_ids)$"
)
# Stored names to ours, applied in order.
_NAMES = {
    r"^(vision_model|vit|dinov2|dinov2_with_registers|model)\.": "",
    r"^(embeddings\.)?(cls_token|class_embedding)$": "stem.class_token",
    r"^embeddings\.register_tokens$": "stem.registers",
    r"^(pos_embed|embeddings\.position_embeddings|embeddings\.position_embedding\.weight)$": "stem.positions",
    r"^(patch_embed\.proj|embeddings\.patch_embeddings?(\.projection)?)\.": "stem.patches.",
    r"^pre_layrnorm\.": "stem.norm.",
    r"^(post_)?layernorm\.": "norm.",
    r"^head\.layernorm\.": "summary.norm.",
    r"^head\.": "summary.",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"\.(layer_norm1|layernorm_before)\.": ".norm1.",
    r"\.(layer_norm2|layernorm_after)\.": ".norm2.",
    r"(?<=\d)\.(attn|self_attn|attention(\.attention)?)\.output\.dense\.": ".proj.",
    r"(?<=\d)\.(attn|self_attn|attention(\.attention)?)\.": ".",
    r"\.mlp\.": ".",
    r"\.q(uery|_proj)\.": ".q.",
    r"\.k(ey|_proj)\.": ".k.",
    r"\.v(alue|_proj)\.": ".v.",
    r"(?<=\d)\.o(ut)?_proj\.": ".proj.",
    r"\.(intermediate\.dense|up_proj|weights_in)\.": ".fc1.",
    r"\.(output\.dense|down_proj|weights_out)\.": ".fc2.",
}


class _Settings(BaseModel, allow_inf_nan=False):
    """What the weights' shapes cannot say, under transformers' names."""

    num_attention_heads: PositiveInt
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "gelu"
    use_swiglu_ffn: bool = False
    use_gated_mlp: bool = False
    rope_theta: PositiveFloat | None = None
    image_mean: tuple[float, ...] = Field(min_length=3, max_length=3)
    image_std: tuple[PositiveFloat, ...] = Field(min_length=3, max_length=3)

    @property
    def activation(self) -> str:
        if self.use_swiglu_ffn or (self.use_gated_mlp and self.hidden_act == "silu"):
            return "swiglu"
        if self.use_gated_mlp or self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"its MLP's activation, {self.hidden_act[:40]}, is not supported")
        return self.hidden_act


def is_from_transformers(config: Json) -> bool:
    """Whether a backbone keeps its pixels' mean and deviation in preprocessor_config.json. timm's is in `config`."""
    return str(config.get("model_type")) in _FAMILIES


def read_encoder(config: Json, preprocessor: Json, stored: Weights) -> Encoder:
    """The encoder that a backbone's three files describe. Whatever it would have to guess, it refuses."""
    if is_from_transformers(config):
        family = _FAMILIES[config["model_type"]]
        settings = _transformers_settings(family, config.get("vision_config", config), preprocessor)
        departures = dict(family.architecture)
    elif "pretrained_cfg" in config:
        settings, departures = _timm_settings(config), {}
    else:
        raise ValueError("config.json describes no vision transformer of a supported kind")
    if "rotary_base" in departures and settings.rope_theta:
        departures["rotary_base"] = settings.rope_theta
    weights = _renamed(stored)
    shape = _architecture(weights, settings, departures)
    _complete_stem(weights, shape)
    for index in range(shape.depth):
        _complete_block(weights, f"blocks.{index}.")
    with torch.device("meta"):
        encoder = Encoder(shape)
    misfits = sorted(weights.keys() ^ encoder.state_dict().keys())
    if misfits:
        raise ValueError(f"it lacks a layer or has one that is not supported ({misfits[0][:80]})")
    encoder.load_state_dict(weights, assign=True)
    return encoder


def _transformers_settings(family: _Family, config: Json, preprocessor: Json) -> _Settings:
    if not preprocessor:
        raise ValueError("it has no preprocessor_config.json, which gives the pixels' mean and deviation")
    defaults = {"num_attention_heads": family.heads, "layer_norm_eps": family.norm_eps, "hidden_act": family.activation}
    pixels = {name: preprocessor.get(name) for name in ("image_mean", "image_std")}
    if not preprocessor.get("do_normalize", True):
        pixels = {"image_mean": (0, 0, 0), "image_std": (1, 1, 1)}
    if not preprocessor.get("do_rescale", True) or round(1 / preprocessor.get("rescale_factor", 1 / 255)) != 255:
        raise ValueError("preprocessor_config.json does not scale pixels from 0 to 1")
    return _Settings.model_validate(defaults | config | pixels)


def _timm_settings(config: Json) -> _Settings:
    arguments, pixels = config.get("model_args", {}), config["pretrained_cfg"]
    named = _TIMM_ARCHITECTURE.fullmatch(config.get("architecture", ""))
    heads = arguments.get("num_heads") or (named and _TIMM_HEADS.get(named[1]))
    if not heads:
        raise ValueError("config.json does not give the number of attention heads, as model_args.num_heads")
    if arguments.keys() & {"act_layer", "norm_layer"}:
        raise ValueError("its activation or norm is not that of a plain ViT")
    return _Settings(num_attention_heads=heads, image_mean=pixels["mean"], image_std=pixels["std"])


def _renamed(stored: Weights) -> Weights:
    weights = {}
    for name, weight in stored.items():
        if _UNUSED.match(name):
            continue
        for theirs, ours in _NAMES.items():
            name = re.sub(theirs, ours, name)
        weights[name] = weight.float()
    return weights


def _architecture(weights: Weights, settings: _Settings, departures: Json) -> Architecture:
    width, _, patch_px, _ = weights["stem.patches.weight"].shape
    depth = sum(name.endswith(".norm1.weight") for name in weights)
    # A rotary backbone learns no positions, and gets zeros for one patch.
    positions = 1 if "rotary_base" in departures else weights["stem.positions"].shape[-2]
    if width % settings.num_attention_heads or depth < 2:
        raise ValueError(f"it has {depth} block(s), {width} wide, with {settings.num_attention_heads} heads")
    return Architecture(
        width=width,
        depth=depth,
        heads=settings.num_attention_heads,
        hidden=weights["blocks.0.fc2.weight"].shape[1],
        patch_px=patch_px,
        grid=int(positions**0.5),
        pixel_mean=settings.image_mean,
        pixel_std=settings.image_std,
        activation=settings.activation,
        norm_eps=settings.layer_norm_eps,
        registers=weights["stem.registers"].shape[1] if "stem.registers" in weights else 0,
        **departures,
    )


def _complete_stem(weights: Weights, shape: Architecture) -> None:
    """Gives every family's stem the same weights, with zeros for what it lacks."""
    weights.setdefault("stem.patches.bias", torch.zeros(shape.width))
    weights.setdefault("stem.registers", torch.zeros(0, shape.width))
    if not shape.class_tokens:
        weights["stem.class_token"] = torch.zeros(0, shape.width)
    if shape.rotary_base:
        weights["stem.positions"] = torch.zeros(2, shape.width)
    for name in ("stem.class_token", "stem.registers", "stem.positions"):
        weights[name] = weights[name].view(1, weights[name].numel() // shape.width, shape.width)


def _complete_block(weights: Weights, block: str) -> None:
    """Gives each layer a bias, joins the layers that read the same input, and folds layer scales in."""
    for layer in ("q", "k", "v", "qkv", "proj", "gate_proj", "fc1", "fc2"):
        if f"{block}{layer}.weight" in weights:
            weights.setdefault(f"{block}{layer}.bias", torch.zeros(len(weights[f"{block}{layer}.weight"])))
    for joined, layers in (("qkv", ("q", "k", "v")), ("fc1", ("gate_proj", "fc1"))):
        if f"{block}{layers[0]}.weight" in weights:
            for part in ("weight", "bias"):
                separate = [weights.pop(f"{block}{layer}.{part}") for layer in layers]
                weights[f"{block}{joined}.{part}"] = torch.cat(separate)
    for layer, name in (("proj", "layer_scale1"), ("fc2", "layer_scale2")):
        scale = weights.pop(f"{block}{name}.lambda1", None)
        if scale is not None:
            weights[f"{block}{layer}.weight"] = weights[f"{block}{layer}.weight"] * scale[:, None]
            weights[f"{block}{layer}.bias"] = weights[f"{block}{layer}.bias"] * scale
