"""A frozen vision transformer, and the embedding that the prototypes are made of."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Architecture:
    width: int
    depth: int
    heads: int
    hidden: int
    patch_px: int
    grid: int
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = shape.heads
        self.norm1 = nn.LayerNorm(shape.width, eps=1e-6)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.proj = nn.Linear(shape.width, shape.width)
        self.norm2 = nn.LayerNorm(shape.width, eps=1e-6)
        self.fc1 = nn.Linear(shape.width, shape.hidden)
        self.fc2 = nn.Linear(shape.hidden, shape.width)

    def forward(self, x: Tensor, a: Tensor | None, b: Tensor | None, queries: int) -> Tensor:
        """[pictures, tokens, width] to the first `queries` tokens; `a` and `b` are this block's adapter."""
        pictures, tokens, width = x.shape
        normed = self.norm1(x)
        qkv = self.qkv(normed)
        if a is not None and b is not None:
            qkv = qkv + F.linear(F.linear(normed, a[0]), b[:3].flatten(0, 1))
        q, k, v = qkv.view(pictures, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q[:, :, :queries], k, v)
        attended = attended.transpose(1, 2).reshape(pictures, queries, width)
        x = x[:, :queries] + self.proj(attended)
        if a is not None and b is not None:
            x = x + F.linear(F.linear(attended, a[1]), b[3])
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class Encoder(nn.Module):
    """Joins the class token with the mean patch token half and three quarters of the way up, each of length 1."""

    PARTS = 3

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.patches = nn.Conv2d(3, shape.width, shape.patch_px, stride=shape.patch_px)
        self.class_token = nn.Parameter(torch.empty(1, 1, shape.width))
        self.positions = nn.Parameter(torch.empty(1, 1 + shape.grid**2, shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width, eps=1e-6)
        self.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.class_token.device

    def sharing_weights(self) -> Self:
        """A copy whose layers can be replaced, and which takes no memory until they are."""
        return copy.deepcopy(self, memo={id(weight): weight for weight in self.parameters()})

    def forward(
        self,
        pixels: Tensor,
        a: Tensor | None = None,
        b: Tensor | None = None,
        choose_patches: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """[pictures, 3, size, size] from 0 to 255 to [pictures, 3 * width]. `a` and `b` are as in `Adapter`."""
        depth = self.shape.depth
        patches = self._patch_tokens(pixels)
        if choose_patches:
            patches = choose_patches(patches)
        class_token = (self.class_token + self.positions[:, :1]).expand(len(pixels), -1, -1)
        x = torch.cat([class_token, patches], dim=1)
        taps = (depth // 2, 3 * depth // 4)
        pooled = {}
        for index, block in enumerate(self.blocks):
            if index in taps:
                pooled[index] = x[:, 1:].mean(dim=1)
            # Nothing reads the last block's patch tokens.
            queries = 1 if index == depth - 1 else x.shape[1]
            x = block(x, None if a is None else a[index], None if b is None else b[index], queries)
        parts = [self.norm(x[:, 0]), *(pooled[tap] for tap in taps)]
        return torch.cat([F.normalize(part.float(), dim=-1) for part in parts], dim=-1)

    def _patch_tokens(self, pixels: Tensor) -> Tensor:
        shape = self.shape
        mean, std = self.positions.new_tensor([shape.pixel_mean, shape.pixel_std]).view(2, 3, 1, 1)
        patches = self.patches((pixels / 255 - mean) / std)
        positions = self.positions[:, 1:].view(1, shape.grid, shape.grid, -1).permute(0, 3, 1, 2)
        if positions.shape[2:] != patches.shape[2:]:
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic")
        return (patches + positions).flatten(2).transpose(1, 2)
