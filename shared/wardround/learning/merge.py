"""How B matrices combine: across domains at the coordinator, and with the inherited B during training.

A B is held as its two factors: `a` [depth, 2, rank, width] and `b` [depth, 4, width, rank].
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wardround.learning.statistics import leading_mixes

Update = tuple[Tensor, Tensor]

MAX_MERGED_RANK = 64
_NEGLIGIBLE = 1e-4


def merge_b(updates: Sequence[Update], cases: Sequence[int], max_gain: float) -> Update:
    """The mean weighted by cases, times min(max_gain, sqrt(domains)). It is exact up to `MAX_MERGED_RANK`.

    Independent updates are nearly orthogonal, so their mean is shorter than each by about sqrt(domains).
    """
    weight = min(max_gain, math.sqrt(len(cases))) / sum(cases)
    a = torch.cat([a for a, _ in updates], dim=2)
    b = torch.cat([b * count * weight for (_, b), count in zip(updates, cases, strict=True)], dim=3)
    return compact(a, b)


def compact(a: Tensor, b: Tensor) -> Update:
    """The same update at the least rank that holds it, or the nearest one of `MAX_MERGED_RANK`."""
    layers = [_strongest_first(a[:, 0], b[:, :3].flatten(1, 2)), _strongest_first(a[:, 1], b[:, 3])]
    a = torch.stack([inputs for inputs, _ in layers], dim=1)
    b = torch.cat([outputs for _, outputs in layers], dim=1).unflatten(1, (4, -1))
    strengths = b.norm(dim=2).amax(dim=(0, 1))
    rank = min(max(int((strengths > _NEGLIGIBLE * strengths[0]).sum()), 1), MAX_MERGED_RANK)
    return a[:, :, :rank], b[..., :rank]


def fusion_alpha(progress: float, initial: float) -> float:
    """Rises on a half cosine from `initial` at progress 0 to 1 at progress 1."""
    return 1 + (initial - 1) * (1 + math.cos(math.pi * progress)) / 2


def fuse(own: Update, merged: Update, alpha: float) -> Update:
    """The inherited part fades out, so a domain's own B never holds a copy of another's."""
    return torch.cat([own[0], merged[0]], dim=2), torch.cat([own[1], (1 - alpha) * merged[1]], dim=3)


def _strongest_first(inputs: Tensor, outputs: Tensor) -> Update:
    """The product of `outputs` [depth, any, rank] and `inputs` [depth, rank, width], with orthonormal inputs."""
    axes, triangle = torch.linalg.qr(inputs.mT)
    by_axis = outputs @ triangle.mT
    mixes = leading_mixes(by_axis.mT, MAX_MERGED_RANK)
    left, strengths, right = torch.linalg.svd(by_axis @ mixes.mT, full_matrices=False)
    return right @ mixes @ axes.mT, left * strengths[:, None]
