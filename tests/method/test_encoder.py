"""Our encoder against transformers', from the same stored weights."""

import math

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

from tests.method.saved_models import random_a
from wardround.model.vit.adapter import fold
from wardround.model.vit.backbone import backbone_sha256, load_backbone
from wardround.model.vit.embedding import embed
from wardround.model.vit.pooling import join_views, pool


def load(folder):
    return load_backbone(str(folder), backbone_sha256(str(folder)))


def pictures(size_px):
    return torch.randint(256, (3, 3, size_px, size_px), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


def joined(output):
    middle, late = (output.hidden_states[block][:, 1:] for block in (2, 3))
    side = math.isqrt(middle.shape[1])
    bell = torch.signal.windows.gaussian(side, std=0.17 * side)
    weights = torch.outer(bell, bell).flatten()
    parts = output.last_hidden_state[:, 0], middle.mean(dim=1), weights @ middle, weights @ late
    return torch.cat([F.normalize(part, dim=1) for part in parts], dim=1)


def as_transformers_vit(timm_folder, folder):
    timm = safetensors.torch.load_file(timm_folder / "model.safetensors")
    weights = {"embeddings.cls_token": timm["cls_token"], "embeddings.position_embeddings": timm["pos_embed"]}
    layers = {
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "attn.proj": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    }
    for part in ("weight", "bias"):
        weights[f"embeddings.patch_embeddings.projection.{part}"] = timm[f"patch_embed.proj.{part}"]
        weights[f"layernorm.{part}"] = timm[f"norm.{part}"]
        for block in range(4):
            for ours, theirs in layers.items():
                weights[f"encoder.layer.{block}.{theirs}.{part}"] = timm[f"blocks.{block}.{ours}.{part}"]
            thirds = timm[f"blocks.{block}.attn.qkv.{part}"].chunk(3)
            for name, third in zip(("query", "key", "value"), thirds, strict=True):
                weights[f"encoder.layer.{block}.attention.attention.{name}.{part}"] = third.clone()
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.ViTConfig(**sizes, image_size=32, patch_size=8, layer_norm_eps=1e-6).save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return transformers.ViTModel.from_pretrained(folder, add_pooling_layer=False)


@pytest.mark.parametrize("size_px", [32, 16, 48])
def test_a_timm_vit_equals_transformers(tiny_backbone, tmp_path, size_px):
    pixels = pictures(size_px)
    reference = as_transformers_vit(tiny_backbone, tmp_path)
    output = reference(pixels / 127.5 - 1, output_hidden_states=True, interpolate_pos_encoding=True)
    torch.testing.assert_close(pool(load(tiny_backbone)(pixels)), joined(output), atol=1e-5, rtol=0)


@pytest.mark.parametrize("layer", range(4), ids=["q", "k", "v", "projection"])
def test_a_folded_adapter_equals_its_branch_and_leaves_the_backbone_alone(tiny_backbone, layer):
    encoder, pixels = load(tiny_backbone), pictures(32)
    before = pool(encoder(pixels))
    a, b = random_a(encoder.shape, 8), torch.zeros(4, 4, 32, 8)
    b[:, layer] = torch.randn(4, 32, 8, generator=torch.Generator().manual_seed(2))
    folded = pool(fold(encoder, a, b)(pixels))
    torch.testing.assert_close(folded, pool(encoder(pixels, a, b)), atol=1e-5, rtol=0)
    assert (folded - before).abs().max() > 1e-3
    assert torch.equal(pool(encoder(pixels)), before)


def test_views_are_averaged_and_inputs_joined():
    first = [[1.0, 0, 1, 0, 0, 1, 1, 0], [0, 1, 1, 0, 0, 1, 1, 0]]
    second = [[0.0, 1, 0, 1, 0, 1, 0, 1]] * 2
    half = 0.5**0.5
    expected = torch.tensor([[half, half, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 0, 1]])
    torch.testing.assert_close(join_views(torch.tensor([[first, second]])), expected)


def test_a_case_embeds_the_same_alone_and_in_a_batch(tiny_backbone):
    encoder, cases = load(tiny_backbone), pictures(32)[:, None, None]
    torch.testing.assert_close(embed(encoder, cases)[1:2], embed(encoder, cases[1:2]), atol=1e-5, rtol=0)
