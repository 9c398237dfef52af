"""Embeds in 8-bit integers, and needs no image to calibrate on.

A transformer keeps a few very large channels, beside which the rest would round to nothing. A rotation spreads them
over all channels, and changes no result. So the whole residual stream is turned once, in the weights, and the MLP's
hidden units are turned in small groups as they pass.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from scipy.linalg import hadamard
from torch import Tensor, nn

from wardround.model.vit import int8
from wardround.model.vit.encoder import LAYERS, Encoder, attend

# A normed and turned token is as good as Gaussian, so one scale serves all. This clip gives the least error.
_CLIP_DEVIATIONS = 3.9
_GROUP, _SMALLEST_GROUP = 32, 16


def in_integers(encoder: Encoder) -> Encoder:
    """An encoder that gives nearly the same tokens faster, or this one where integers would be no gain."""
    if not int8.pays_off(encoder):
        return encoder
    if encoder.shape.hidden % _SMALLEST_GROUP:
        return in_floats(encoder)
    return _IntegerEncoder(in_floats(encoder))


def in_floats(encoder: Encoder) -> Encoder:
    """An encoder that gives the same tokens and no gradients. It shares its weights with this one."""
    if not int8.pays_off(encoder):
        return encoder
    exact = encoder.sharing_weights()
    for block in exact.blocks:
        for name in LAYERS:
            setattr(block, name, _Exact(getattr(block, name)))
    return exact


class _IntegerEncoder(Encoder):
    """Its first block turns the stream, the others work on it as it is, and what is read from it is turned back."""

    def __init__(self, encoder: Encoder) -> None:
        nn.Module.__init__(self)
        self.shape, self.stem, self.norm, self.summary = encoder.shape, encoder.stem, encoder.norm, encoder.summary
        self._turn = _rotation(encoder.shape.width)
        self.blocks = nn.ModuleList([_FirstBlock(encoder.blocks[0], self._turn)])
        self.blocks.extend(_TurnedBlock(block, self._turn, encoder.shape.activation) for block in encoder.blocks[1:])

    def read(self, stream: Tensor) -> Tensor:
        return int8.in_floats(stream, self._turn)


class _FirstBlock(nn.Module):
    """Mostly in floats, because its inputs differ too little from each other to be rounded."""

    def __init__(self, block: Any, turn: Tensor) -> None:
        super().__init__()
        self.heads, self.activation = block.heads, block.activation
        self.norm1, self.norm2 = block.norm1, block.norm2
        self.qkv, self.proj, self.fc1 = block.qkv, block.proj, block.fc1
        self.fc2 = _Writer(block.fc2, torch.eye(len(turn)), mixes=True)
        self._turn = turn.T.contiguous()

    def forward(self, x: Tensor, queries: int, angles: Tensor | None) -> Tensor:
        attended = attend(self.qkv(self.norm1(x)), self.heads, queries, angles)
        x = x[:, :queries] + self.proj(attended)
        x = x + self.fc2(self.activation(self.fc1(self.norm2(x))))
        return int8.in_floats(x, self._turn)


class _TurnedBlock(nn.Module):
    """A block in integers, whose input and output are turned."""

    def __init__(self, block: Any, turn: Tensor, activation: str) -> None:
        super().__init__()
        self.heads = block.heads
        self.qkv = _Reader(block.norm1, block.qkv, turn, activation=None)
        self.proj = _Writer(block.proj, turn, mixes=False)
        self.fc1 = _Reader(block.norm2, block.fc1, turn, activation)
        self.fc2 = _Writer(block.fc2, turn, mixes=True)

    def forward(self, x: Tensor, queries: int, angles: Tensor | None) -> Tensor:
        attended = attend(self.qkv(x), self.heads, queries, angles)
        x = self.proj(attended).add_(x[:, :queries])
        return self.fc2(self.fc1(x)).add_(x)


class _Exact(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return int8.in_floats(x, self.weight, self.bias)


class _Reader(nn.Module):
    """A norm, the layer after it and any activation, on the turned stream."""

    def __init__(self, norm: nn.LayerNorm, layer: nn.Linear, turn: Tensor, activation: str | None) -> None:
        super().__init__()
        gain = int8.INPUT_LEVELS / _CLIP_DEVIATIONS
        self._gains, self._offsets = torch.full_like(norm.weight, gain), torch.full_like(norm.weight, int8.OFFSET)
        self._product = int8.Product(int8.in_floats(layer.weight, turn.T * norm.weight / gain))
        self._bias, self._eps, self._activation = layer(norm.bias), norm.eps, activation

    def forward(self, x: Tensor) -> Tensor:
        levels = F.layer_norm(x, x.shape[-1:], self._gains, self._offsets, self._eps).clamp_(0, 255)
        return self._product.of_levels(levels, self._bias, self._activation)


class _Writer(nn.Module):
    """A layer whose output is added to the turned stream. It `mixes` its inputs if they have outliers."""

    def __init__(self, layer: nn.Linear, turn: Tensor, mixes: bool) -> None:
        super().__init__()
        self._group = math.gcd(_GROUP, layer.weight.shape[1])
        signs = torch.randn(self._group, 1, generator=torch.Generator().manual_seed(0)).sign()
        self._mixer = signs.T * torch.tensor(hadamard(self._group)) / self._group**0.5 if mixes else None
        self._product = int8.Product(self._mixed(int8.in_floats(turn.T, layer.weight.T)))
        self._bias = layer.bias @ turn

    def forward(self, x: Tensor) -> Tensor:
        return self._product(self._mixed(x)).add_(self._bias)

    def _mixed(self, rows: Tensor) -> Tensor:
        if self._mixer is None:
            return rows
        return int8.in_floats(rows.view(-1, self._group), self._mixer).view_as(rows)


def _rotation(width: int) -> Tensor:
    """[width, width], random but for leaving a token's mean as it is, so that a layer norm does not notice it."""
    noise = torch.randn(2, width, width, generator=torch.Generator().manual_seed(0))
    noise[:, :, 0] = 1
    first, second = torch.linalg.qr(noise).Q
    return first @ second.T
