import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("WARDROUND_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "dicom").is_dir():
        pytest.skip(f"the real data sets are not in {folder}; name their folder in WARDROUND_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """A random ViT of 4 blocks for 32 px, saved as timm saves one."""
    import safetensors.torch
    import torch

    width, generator = 32, torch.Generator().manual_seed(0)
    layers = {"patch_embed.proj": (width, 3, 8, 8), "norm": (width,)}
    for index in range(4):
        block = {"norm1": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        block |= {"norm2": (width,), "mlp.fc1": (64, width), "mlp.fc2": (width, 64)}
        layers |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 17, width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    for name in layers:
        if "norm" in name:
            weights[f"{name}.weight"] += 1
    folder = tmp_path_factory.mktemp("tiny-backbone")
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = {"model_args": {"num_heads": 2}, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
