"""A backbone and pictures so small that a round takes seconds."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

_SPLITS = ["train"] * 24 + ["val"] * 8 + ["test"] * 4


def write_backbone(folder: Path) -> Path:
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
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = {"model_args": {"num_heads": 2}, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_pictures(folder: Path, labels: Sequence[str], seed: int, splits: Sequence[str] = _SPLITS) -> None:
    """A labelled folder of noise, whose strength rises from one label to the next."""
    folder.mkdir(parents=True)
    random, rows = np.random.default_rng(seed), ["path,label,patient,split"]
    for rank, label in enumerate(labels):
        for split in splits:
            name = f"{seed}-{len(rows)}"
            pixels = random.normal(random.uniform(90, 160, 3), 12 + 25 * rank, (32, 32, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{name}.png")
            rows.append(f"{name}.png,{label},{name},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))


def write_study(path: Path, name: str, labels: Sequence[str], **recipe: float) -> Path:
    """For the backbone in `WARDROUND_BACKBONE`."""
    settings = {"name": name, "kind": "image", "size_px": 32, "labels": list(labels)}
    settings |= {f"recipe.{key}": value for key, value in {"max_rank": 8, **recipe}.items()}
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return path
