"""Random changes to training pictures that leave the diagnosis as it is."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

_PLANES = 3
_MAX_TURN_DEGREES = 10
_MAX_SHIFT_SHARE = 0.04
_EDGE_WEIGHT = 0.1


def choose_views(pixels: Tensor, generator: Generator) -> Tensor:
    """[cases, inputs, views, 3, size, size], with a volume cut down to one random slice of each plane."""
    cases, _, views = pixels.shape[:3]
    if views <= _PLANES:
        return pixels
    per_plane = views // _PLANES
    chosen = torch.randint(per_plane, (cases, _PLANES), generator=generator) + per_plane * torch.arange(_PLANES)
    return pixels.take_along_dim(chosen.view(cases, 1, _PLANES, 1, 1, 1), dim=2)


def augment(pictures: Tensor, may_mirror: bool, generator: Generator) -> Tensor:
    """Turn, shift and perhaps mirror [pictures, 3, size, size]. Size is kept, because it can be the finding."""
    turn, right, down, side = 2 * torch.rand(4, len(pictures), generator=generator) - 1
    angle = turn * math.radians(_MAX_TURN_DEGREES)
    mirror = side.sign() if may_mirror else torch.ones_like(side)
    rows = [
        *(mirror * angle.cos(), -angle.sin(), right * 2 * _MAX_SHIFT_SHARE),
        *(mirror * angle.sin(), angle.cos(), down * 2 * _MAX_SHIFT_SHARE),
    ]
    affine = torch.stack(rows, dim=1).view(-1, 2, 3).to(pictures.device, non_blocking=True)
    grid = F.affine_grid(affine, list(pictures.shape), align_corners=False)
    return F.grid_sample(pictures.float(), grid, padding_mode="border", align_corners=False)


def choose_patches(centre_weights: Tensor, share: float, generator: Generator) -> Tensor:
    """The indices of a random `share` of each picture's patches, from their weights [pictures, patches].

    Central ones are likelier, or a small finding would be missing from half of the steps.
    """
    count = math.ceil(share * centre_weights.shape[1])
    return torch.multinomial(centre_weights + _EDGE_WEIGHT, count, generator=generator)
