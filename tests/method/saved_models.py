"""Small random vision transformers of each family, as transformers builds and saves them."""

import json

import torch
import transformers

from wardround.model.vit.backbone import backbone_sha256, load_backbone

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
_TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# The class that transformers saves, and the settings that set the family apart.
FAMILIES = {
    "vit": ("ViTModel", {}),
    "vit classifier": ("ViTForImageClassification", {}),
    "dinov2": ("Dinov2Model", {}),
    "dinov2 giant": ("Dinov2Model", {"use_swiglu_ffn": True}),
    "dinov2 with registers": ("Dinov2WithRegistersModel", {}),
    "dinov3": ("DINOv3ViTModel", {"num_register_tokens": 4}),
    "dinov3 plus": ("DINOv3ViTModel", {"use_gated_mlp": True, "hidden_act": "silu", "rope_theta": 30.0}),
    "clip": ("CLIPVisionModel", {}),
    "clip with text": ("CLIPModel", {"hidden_act": "gelu", "layer_norm_eps": 1e-2}),
    "siglip": ("SiglipVisionModel", {}),
    "siglip with text": ("SiglipModel", {}),
}


def save_model(family, folder, width=32, hidden=64):
    """The model's vision part. It is made for 32 px, in patches of 8."""
    name, settings = FAMILIES[family]
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": 4, "num_attention_heads": 2}
    settings = settings | sizes | {"image_size": 32, "patch_size": 8}
    if family.endswith("with text"):
        settings = {"vision_config": settings, "text_config": _TEXT}
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.5 * width**-0.5 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return getattr(model, "vision_model", None) or getattr(model, "vit", model)


def load(folder):
    return load_backbone(str(folder), backbone_sha256(str(folder)))


def pictures(size_px):
    return torch.randint(256, (3, 3, size_px, size_px), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


def normalised(pixels, mean=MEAN, std=STD):
    return (pixels / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


def random_a(shape, rank):
    """An adapter's input side, with orthonormal rows."""
    noise = torch.randn(shape.depth, 2, shape.width, rank, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(noise).Q.mT.contiguous()
