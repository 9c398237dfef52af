"""From a case's pictures to one vector."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.model.vit.encoder import Encoder
from wardround.model.vit.pooling import PARTS, pool

T = TypeVar("T")

# Past this a CPU's caches overflow and each picture takes longer.
_CPU_TOKENS_PER_BATCH = 600
_CUDA_TOKENS_PER_BATCH = 25_000


def autocast(device: torch.device) -> torch.autocast:
    """bfloat16 on a GPU that has it, and float32 elsewhere."""
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=fast)


def halving(work: Callable[[int], T], at_once: int) -> tuple[T, int]:
    """The result of `work` with as many pictures `at_once` as the GPU has room for, and that number."""
    while at_once > 1:
        with suppress(torch.OutOfMemoryError):
            return work(at_once), at_once
        at_once //= 2
    return work(1), 1


def join_views(features: Tensor) -> Tensor:
    """[cases, inputs, views, PARTS * width] to [cases, inputs * PARTS * width]: views are averaged, inputs joined."""
    parts = features.mean(dim=2).unflatten(-1, (PARTS, -1))
    return F.normalize(parts, dim=-1).flatten(1)


def pictures_per_batch(encoder: Encoder, size_px: int) -> int:
    tokens = _CUDA_TOKENS_PER_BATCH if encoder.device.type == "cuda" else _CPU_TOKENS_PER_BATCH
    return max(1, tokens // (1 + (size_px // encoder.shape.patch_px) ** 2))


@torch.no_grad()
def embed(encoder: Encoder, pixels: Tensor) -> Tensor:
    """[cases, inputs, views, 3, size, size] to [cases, inputs * PARTS * width], on the CPU."""

    def encode(at_once: int) -> Tensor:
        with autocast(encoder.device):
            batches = pixels.flatten(0, 2).split(at_once)
            return torch.cat([pool(encoder(batch.to(encoder.device))) for batch in batches])

    features, _ = halving(encode, pictures_per_batch(encoder, pixels.shape[-1]))
    return join_views(features.unflatten(0, pixels.shape[:3])).cpu()
