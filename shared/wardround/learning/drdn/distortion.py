"""Stronger changes to training pictures, for studies in which neither place nor colour is the finding."""

import torch
from torch import Generator, Tensor

_MAX_SHIFT_SHARE = 0.25
_MAX_TINT = 0.4
_BLANK_SHARE = 0.5
_GREY = 127.5


def distort(pictures: Tensor, strength: float, generator: Generator) -> Tensor:
    """Shift, tint and partly blank [pictures, 3, size, size], by a `strength` from 0 to 1."""
    if not strength:
        return pictures
    draws = (2 * torch.rand(7, len(pictures), generator=generator) - 1).to(pictures.device, non_blocking=True)
    shifted = _shift(pictures, strength * _MAX_SHIFT_SHARE * draws[:2])
    return _blank(_tint(shifted, 1 + strength * _MAX_TINT * draws[2:5]), draws[5:], strength * _BLANK_SHARE)


def _shift(pictures: Tensor, shares: Tensor) -> Tensor:
    size = pictures.shape[-1]
    rows, columns = (torch.arange(size, device=shares.device) + (size * shares[..., None]).round()).clamp(0, size - 1)
    places = (size * rows[:, :, None] + columns[:, None]).long().flatten(1)
    return pictures.flatten(2).gather(2, places[:, None].expand(-1, 3, -1)).view_as(pictures)


def _tint(pictures: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors[..., None, None, None]
    coloured = torch.lerp(pictures.mean(dim=1, keepdim=True), pictures, saturation)
    return (brightness * torch.lerp(coloured.mean(dim=(1, 2, 3), keepdim=True), coloured, contrast)).clamp(0, 255)


def _blank(pictures: Tensor, centres: Tensor, side_share: float) -> Tensor:
    rows, columns = (torch.linspace(-1, 1, pictures.shape[-1], device=centres.device) - centres[..., None]).abs()
    return pictures.masked_fill(((rows < side_share)[:, :, None] & (columns < side_share)[:, None])[:, None], _GREY)
