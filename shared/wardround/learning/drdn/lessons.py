"""What a network is shown in training: the cases, the exemplars among them, and the distortions of their pictures.

A buffer of exemplars is a choice of indices: no picture is copied, and none leaves.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

_MAX_SHIFT_SHARE = 0.25
_MAX_TINT = 0.4
_BLANK_SHARE = 0.5
_GREY = 127.5


@dataclass(frozen=True)
class Lessons:
    """`read` gives [cases, inputs, views, 3, size, size] for indices into `labels`, which holds label ids.

    `balanced` indexes those of the second stage, and is empty if there is none.
    """

    read: Callable[[Sequence[int]], Tensor]
    labels: Tensor
    balanced: Tensor
    may_mirror: bool


def choose_exemplars(labels: Tensor, ranks: Tensor, capacity: int) -> Tensor:
    """Indices into `labels` [cases]: an equal share of `capacity` for each class, lowest `ranks` [cases] first.

    A smaller share is a part of a larger one, so a case that has left the buffer never returns.
    """
    classes, order = labels.unique(), ranks.argsort(stable=True)
    share = capacity // max(len(classes), 1)
    return torch.cat([order[:0], *(order[labels[order] == label][:share] for label in classes)])


def rank_cases(labels: Tensor, patients: Tensor, draws: Tensor) -> Tensor:
    """[cases], in the order of `draws` from 0 to 1, except that no patient has a second turn in a class before all
    have had one.
    """
    ranks, turns = draws.double().clone(), Counter[tuple[int, int]]()
    groups = list(zip(labels.tolist(), patients.tolist(), strict=True))
    for index in draws.argsort(stable=True).tolist():
        ranks[index] += turns[groups[index]]
        turns[groups[index]] += 1
    return ranks


def distort(pictures: Tensor, strength: float, generator: Generator) -> Tensor:
    """Shift, tint and partly blank [pictures, 3, size, size], by a `strength` from 0 to 1.

    It suits studies in which neither place nor colour is the finding.
    """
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
