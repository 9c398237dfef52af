"""Weights that favour the centre. A `spread` is a standard deviation, as a share of the side."""

import torch
from torch import Tensor

CENTRE_SPREAD = 0.17


def bell(count: int, spread: float) -> Tensor:
    """[count]"""
    return (-(_offsets(count, spread) ** 2) / 2).exp()


def centre_weights(grid: int, spread: float = CENTRE_SPREAD) -> Tensor:
    """[grid * grid]"""
    offsets = _offsets(grid, spread)
    return (-(offsets[:, None] ** 2 + offsets**2) / 2).exp().flatten()


def _offsets(count: int, spread: float) -> Tensor:
    return (torch.arange(count) - (count - 1) / 2) / (count * spread)
