"""Random changes to training pictures that leave the diagnosis as it is."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from wardround.protocol.study import Study

_MAX_TURN_DEGREES = 10
_MAX_SHIFT_SHARE = 0.04
_ZOOM = (0.8, 1.05)
_MAX_COLOUR_GAIN = 0.05
_EDGE_WEIGHT = 0.1


def augment(pixels: Tensor, study: Study, generator: Generator) -> Tensor:
    """A random variant of each case in [cases, inputs, views, 3, size, size], in floats.

    A volume keeps only some of its views. A picture that may be mirrored has no up or down, and no fixed scale.
    """
    pixels = choose_views(pixels, generator, study.whole.close_ups if study.whole else 0)
    if study.kind == "image" and study.may_mirror:
        pictures = _spin(pixels.flatten(0, 2), generator)
    else:
        pictures = jitter(pixels.flatten(0, 2), study.may_mirror, generator)
    return pictures.unflatten(0, pixels.shape[:3])


def choose_views(pixels: Tensor, generator: Generator, close_ups: int = 0) -> Tensor:
    """[cases, inputs, views, 3, size, size], with a volume cut down to its `close_ups` and three other views.

    Those are a random slice of each plane, or a random slab picture of each third.
    """
    cases, _, views = pixels.shape[:3]
    per_third = (views - close_ups) // 3
    if per_third <= 1:
        return pixels
    chosen = torch.randint(per_third, (cases, 3), generator=generator) + per_third * torch.arange(3)
    chosen = torch.cat([chosen, torch.arange(views - close_ups, views).expand(cases, -1)], dim=1)
    return pixels.take_along_dim(chosen.view(cases, 1, -1, 1, 1, 1).to(pixels.device, non_blocking=True), dim=2)


def jitter(pictures: Tensor, may_mirror: bool, generator: Generator) -> Tensor:
    """Turn, shift and perhaps mirror [pictures, 3, size, size]. Size is kept, because it can be the finding."""
    turn, right, down, side = 2 * torch.rand(4, len(pictures), generator=generator) - 1
    mirror = side.sign() if may_mirror else torch.ones_like(side)
    return _warp(pictures, turn * math.radians(_MAX_TURN_DEGREES), mirror, torch.ones_like(side), right, down)


def _spin(pictures: Tensor, generator: Generator) -> Tensor:
    """Turn by any angle, mirror, zoom and tint [pictures, 3, size, size]."""
    turn, right, down, side = 2 * torch.rand(4, len(pictures), generator=generator) - 1
    shown = torch.empty(len(pictures)).uniform_(*_ZOOM, generator=generator)
    gains = 1 + _MAX_COLOUR_GAIN * (2 * torch.rand(len(pictures), 3, 1, 1, generator=generator) - 1)
    warped = _warp(pictures, turn * math.pi, side.sign(), shown, right, down)
    return (warped * gains.to(pictures.device, non_blocking=True)).clamp(max=255)


def _warp(pictures: Tensor, angle: Tensor, mirror: Tensor, shown: Tensor, right: Tensor, down: Tensor) -> Tensor:
    """All but `pictures` are [pictures]. `shown` is the share of the side that stays in view; shifts are -1 to 1."""
    cos, sin = shown * angle.cos(), shown * angle.sin()
    rows = [mirror * cos, -sin, right * 2 * _MAX_SHIFT_SHARE, mirror * sin, cos, down * 2 * _MAX_SHIFT_SHARE]
    affine = torch.stack(rows, dim=1).view(-1, 2, 3).to(pictures.device, non_blocking=True)
    grid = F.affine_grid(affine, list(pictures.shape), align_corners=False)
    return F.grid_sample(pictures.float(), grid, padding_mode="border", align_corners=False)


def choose_patches(centre_weights: Tensor, share: float, generator: Generator) -> Tensor:
    """The indices of a random `share` of each picture's patches, from their weights [pictures, patches].

    Central ones are likelier, or a small finding would be missing from half of the steps.
    """
    count = math.ceil(share * centre_weights.shape[1])
    return torch.multinomial(centre_weights + _EDGE_WEIGHT, count, generator=generator)
