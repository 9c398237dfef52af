"""A frozen vision transformer, and the embedding that the prototypes are made of."""

import copy
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = ("qkv", "proj", "fc1", "fc2")
_CENTRE_SPREAD = 0.17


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


def centre_weights(grid: int) -> Tensor:
    """[grid * grid]: a bell around the centre, whose standard deviation is a share of the picture's side."""
    offsets = (torch.arange(grid) - (grid - 1) / 2) / (grid * _CENTRE_SPREAD)
    return (-(offsets[:, None] ** 2 + offsets**2) / 2).exp().flatten()


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = shape.heads
        self.norm1 = nn.LayerNorm(shape.width, eps=1e-6)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.proj = nn.Linear(shape.width, shape.width)
        self.norm2 = nn.LayerNorm(shape.width, eps=1e-6)
        self.fc1 = nn.Linear(shape.width, shape.hidden)
        self.activation = nn.GELU()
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
        return x + self.fc2(self.activation(self.fc1(self.norm2(x))))


class Encoder(nn.Module):
    """Joins four parts, each of length 1: the class token, the mean patch token half way up, and a mean that
    favours the picture's centre both there and three quarters of the way up.
    """

    PARTS = 4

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
        self, pixels: Tensor, a: Tensor | None = None, b: Tensor | None = None, kept: Tensor | None = None
    ) -> Tensor:
        """[pictures, 3, size, size] from 0 to 255 to [pictures, PARTS * width]. `a` and `b` are as in `Adapter`.

        `kept` [pictures, some] holds the indices of the patches to see, if not all.
        """
        depth = self.shape.depth
        patches = self._patch_tokens(pixels)
        weights = centre_weights(pixels.shape[-1] // self.shape.patch_px).to(self.device, non_blocking=True)[None]
        if kept is not None:
            patches, weights = patches.take_along_dim(kept[..., None], dim=1), weights.take_along_dim(kept, dim=1)
        class_token = (self.class_token + self.positions[:, :1]).expand(len(pixels), -1, -1)
        x = torch.cat([class_token, patches], dim=1)
        pooled = []
        for index, block in enumerate(self.blocks):
            if index == depth // 2:
                pooled.append(x[:, 1:].mean(dim=1))
            pooled += [(weights[:, None] @ x[:, 1:])[:, 0] for tap in (depth // 2, 3 * depth // 4) if index == tap]
            # Nothing reads the last block's patch tokens.
            queries = 1 if index == depth - 1 else x.shape[1]
            x = block(x, None if a is None else a[index], None if b is None else b[index], queries)
        return torch.cat([F.normalize(part.float(), dim=-1) for part in (self.norm(x[:, 0]), *pooled)], dim=-1)

    def _patch_tokens(self, pixels: Tensor) -> Tensor:
        shape = self.shape
        mean, std = torch.tensor([shape.pixel_mean, shape.pixel_std])[..., None, None].to(
            self.device, non_blocking=True
        )
        patches = self.patches((pixels / 255 - mean) / std)
        positions = self.positions[:, 1:].view(1, shape.grid, shape.grid, -1).permute(0, 3, 1, 2)
        if positions.shape[2:] != patches.shape[2:]:
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic")
        return (patches + positions).flatten(2).transpose(1, 2)
