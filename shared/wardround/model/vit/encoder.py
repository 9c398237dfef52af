"""A frozen vision transformer, from pixels to tokens."""

import copy
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = ("qkv", "proj", "fc1", "fc2")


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

    @property
    def leading_tokens(self) -> int:
        """How many tokens come before the patches in a block's input and output."""
        return 1


@dataclass(frozen=True)
class Tokens:
    """What an encoder makes of some pictures.

    `summary` [pictures, width] is the backbone's own token for the whole picture, after the last norm. `middle` and
    `late` [pictures, patches, width] are the patch tokens half way and three quarters of the way up. They are the
    patches `kept` [pictures, patches], or else all of a `grid` by `grid` picture, row by row.
    """

    summary: Tensor
    middle: Tensor
    late: Tensor
    grid: int
    kept: Tensor | None = None


def attend(qkv: Tensor, heads: int, queries: int) -> Tensor:
    """Self-attention: [pictures, tokens, 3 * width] to [pictures, queries, width], for the first `queries` tokens."""
    pictures, tokens, _ = qkv.shape
    q, k, v = qkv.view(pictures, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(q[:, :, :queries], k, v)
    return attended.transpose(1, 2).flatten(2)


class Stem(nn.Module):
    """Turns pixels into the first block's input."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.patches = nn.Conv2d(3, shape.width, shape.patch_px, stride=shape.patch_px)
        self.class_token = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.positions = nn.Parameter(torch.zeros(1, 1 + shape.grid**2, shape.width))

    def forward(self, pixels: Tensor, kept: Tensor | None) -> Tensor:
        """[pictures, 3, size, size] from 0 to 255 to [pictures, tokens, width]."""
        shape = self.shape
        mean, std = torch.tensor([shape.pixel_mean, shape.pixel_std]).to(pixels.device, non_blocking=True)
        patches = self.patches((pixels / 255 - mean[:, None, None]) / std[:, None, None])
        positions = self.positions[:, 1:].view(1, shape.grid, shape.grid, -1).permute(0, 3, 1, 2)
        if positions.shape[2:] != patches.shape[2:]:
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic")
        patches = (patches + positions).flatten(2).transpose(1, 2)
        if kept is not None:
            patches = patches.take_along_dim(kept[..., None], dim=1)
        class_token = self.class_token + self.positions[:, :1]
        return torch.cat([class_token.expand(len(pixels), -1, -1), patches], dim=1)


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

    def forward(self, x: Tensor, queries: int, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
        """[pictures, tokens, width] to the first `queries` tokens; `a` and `b` are this block's adapter."""
        normed = self.norm1(x)
        qkv = self.qkv(normed)
        if a is not None and b is not None:
            qkv = qkv + F.linear(F.linear(normed, a[0]), b[:3].flatten(0, 1))
        attended = attend(qkv, self.heads, queries)
        x = x[:, :queries] + self.proj(attended)
        if a is not None and b is not None:
            x = x + F.linear(F.linear(attended, a[1]), b[3])
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class Encoder(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.stem = Stem(shape)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width, eps=1e-6)
        self.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def sharing_weights(self) -> Self:
        """A copy whose layers can be replaced, and which takes no memory until they are."""
        return copy.deepcopy(self, memo={id(weight): weight for weight in self.parameters()})

    def forward(
        self, pixels: Tensor, a: Tensor | None = None, b: Tensor | None = None, kept: Tensor | None = None
    ) -> Tokens:
        """`pixels` is [pictures, 3, size, size], from 0 to 255.

        The adapter is `a` [depth, 2, rank, width] and `b` [depth, 4, width, rank]. `kept` [pictures, some] holds the
        indices of the patches to see, if not all.
        """
        depth, leading = self.shape.depth, self.shape.leading_tokens
        x = self.stem(pixels, kept)
        for index, block in enumerate(self.blocks):
            if index == depth // 2:
                middle = self.read(x)[:, leading:]
            if index == 3 * depth // 4:
                late = self.read(x)[:, leading:]
            # Nothing reads the last block's patch tokens.
            queries = 1 if index == depth - 1 else x.shape[1]
            adapter = () if a is None or b is None else (a[index], b[index])
            x = block(x, queries, *adapter)
        summary = self.norm(self.read(x)[:, 0])
        return Tokens(summary, middle, late, pixels.shape[-1] // self.shape.patch_px, kept)

    def read(self, stream: Tensor) -> Tensor:
        """The tokens that the stream between two blocks stands for. Here they are the same."""
        return stream
