"""A few classical measurements of a volume, which end its embedding.

Privacy noise grows with the number of things that are told. A small site can tell a dozen numbers well, and thousands
hardly at all. Nothing here is learnt. The weights make each measurement vary about equally between patients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.model.bells import bell, centre_weights

# Fewer measurements leak less, so further inputs have none.
MAX_MEASURED_INPUTS = 4
# Each step halves the picture or not, and then removes whatever is narrower than so many pixels.
_SIEVES = ((False, 3), (True, 3), (True, 3), (False, 5), (False, 9))
_CENTRE_SPREAD = 0.14
_DEPTH_SPREAD = 0.3
_BODY_GREY = 0.12
_BRIGHT_GREY = 0.9
_GREY_SOFTNESS = 0.03
_BODY_WEIGHT = 0.6
_SPOT_WEIGHT = 0.1
# Circles inside and around a spot, as shares of its close-up's side. Its rim may fail in so many of the directions.
_CORE_AND_RIM = (0.09, 0.25)
_DIRECTIONS = 16
_FAILING_DIRECTIONS = 3
# The contrast of a clear bright spot, and of a dark one. Vessels make the first common.
_CLEAR_CONTRASTS = (0.6, 0.12)
# Being solid multiplies the odds that a spot counts by this much.
_SOLID_ODDS = 5.0
_SURROUNDINGS_SHARE = 0.25
_FINDING_WEIGHTS = (0.15, 0.4, 0.25, 0.6, 0.25, 0.4)
_TINY = 1e-6

OF_A_WHOLE_VOLUME = 2 * len(_SIEVES) + 2
OF_A_FINDING = len(_FINDING_WEIGHTS) + 1


def measure_slabs(slabs: Tensor) -> Tensor:
    """[volumes, OF_A_WHOLE_VOLUME - 1], from `slabs` [volumes, slabs, size, size] with greys from 0 to 1.

    They are how the bright and the dark structures are spread over five widths, whatever their contrast, and the size
    of the body.
    """
    spectrum = torch.cat([_granulometry(slabs), _granulometry(-slabs)], dim=1)
    body = torch.sigmoid((slabs - _BODY_GREY) / _GREY_SOFTNESS).mean(dim=(1, 2, 3))
    return torch.cat([F.normalize((spectrum + _TINY).sqrt()), _BODY_WEIGHT * body.sqrt()[:, None]], dim=1)


def measure_whole(of_slabs: Tensor, clarities: Tensor) -> Tensor:
    """[..., OF_A_WHOLE_VOLUME], of length 1: those `of_slabs` [..., any], and the best of `clarities` [..., spots]."""
    return F.normalize(torch.cat([of_slabs, _SPOT_WEIGHT * clarities.amax(dim=-1, keepdim=True)], dim=-1), dim=-1)


def spot_clarities(close_ups: Tensor, weights: Tensor) -> Tensor:
    """[volumes, spots], from 0 to 1, for grey `close_ups` [volumes, spots, size, size] and their `weights`.

    A solid spot has one edge where a ring has two, and so stands out less. Its contrast all around makes up for that.
    """
    angles = torch.arange(_DIRECTIONS) * 2 * torch.pi / _DIRECTIONS
    circles = 2 * torch.tensor(_CORE_AND_RIM).view(2, 1, 1) * torch.stack([angles.cos(), angles.sin()], dim=1)
    points = circles.to(close_ups.device).expand(close_ups.shape[0], -1, -1, -1)
    core, rim = F.grid_sample(close_ups, points, align_corners=False).unbind(dim=2)
    contrasts = (core - rim).sort().values
    bright = contrasts[..., _FAILING_DIRECTIONS].relu() / _CLEAR_CONTRASTS[0]
    dark = (-contrasts[..., -1 - _FAILING_DIRECTIONS]).relu() / _CLEAR_CONTRASTS[1]
    if_solid = _SOLID_ODDS * weights / (_SOLID_ODDS * weights + 1 - weights)
    solid = (if_solid**2 * (bright**2 + dark**2)).tanh()
    return torch.maximum(weights, solid)


def measure_finding(grey: Tensor, inside: Tensor) -> Tensor:
    """[findings, OF_A_FINDING], of length 1, from `grey` [findings, views, size, size] and its part `inside` a mask.

    They are the finding's width, how ragged its outline is, its mean grey, how uneven that is, how much of it is white,
    and the grey around it.
    """
    mask = inside / grey.clamp(min=_TINY)
    area = mask.sum(dim=(1, 2, 3)) + 1
    steps = torch.stack([mask.diff(dim=2)[..., 1:], mask.diff(dim=3)[..., 1:, :]])
    outline = steps.norm(dim=0).sum(dim=(1, 2, 3)) + 1
    mean = _mean_over(mask, grey)
    unevenness = _mean_over(mask, (grey - mean.view(-1, 1, 1, 1)).square()).sqrt()
    white = _mean_over(mask, torch.sigmoid((grey - _BRIGHT_GREY) / _GREY_SOFTNESS)).sqrt()
    reach = 2 * int(_SURROUNDINGS_SHARE * grey.shape[-1] / 2) + 1
    around = _mean_over(_dilated(mask, reach) - mask, grey)
    width = (area / mask[0].numel()).log() / 2 + 2
    raggedness = (outline / (4 * torch.pi * area * mask.shape[1]).sqrt()).log()
    measured = torch.stack([width, raggedness, mean - 0.5, unevenness, white, around], dim=1)
    return F.normalize(F.pad(measured * measured.new_tensor(_FINDING_WEIGHTS), (0, 1), value=1.0))


def _granulometry(slabs: Tensor) -> Tensor:
    """[volumes, sieves]: the brightness near the centre that each wider opening removes, for each pixel of its width.

    This is the pattern spectrum of Maragos (1989).
    """
    by_depth = bell(slabs.shape[1], _DEPTH_SPREAD).to(slabs.device)
    removed, pixel = [], 1
    for halves, width in _SIEVES:
        if halves:
            slabs, pixel = F.avg_pool2d(slabs, 2), 2 * pixel
        opened = _dilated(-_dilated(-slabs, width), width)
        weights = by_depth[:, None] * centre_weights(slabs.shape[-1], _CENTRE_SPREAD).to(slabs.device)
        removed.append((slabs - opened).flatten(1) @ (weights / weights.sum()).flatten() / (pixel * width))
        slabs = opened
    return torch.stack(removed, dim=1)


def _dilated(pictures: Tensor, width: int) -> Tensor:
    down = F.max_pool2d(pictures, (width, 1), stride=1, padding=(width // 2, 0))
    return F.max_pool2d(down, (1, width), stride=1, padding=(0, width // 2))


def _mean_over(weights: Tensor, values: Tensor) -> Tensor:
    return (weights * values).sum(dim=(1, 2, 3)) / (weights.sum(dim=(1, 2, 3)) + _TINY)
