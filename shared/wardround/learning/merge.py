"""How B matrices combine: across domains at the coordinator, and with the inherited B during training."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor


def merge_b(matrices: Iterable[Tensor], cases: Sequence[int], max_gain: float) -> Tensor:
    """The mean weighted by cases, times min(max_gain, sqrt(domains)).

    Independent updates are nearly orthogonal, so their mean is shorter than each by about sqrt(domains).
    """
    weight = min(max_gain, math.sqrt(len(cases))) / sum(cases)
    terms = (b * (count * weight) for b, count in zip(matrices, cases, strict=True))
    return sum(terms, next(terms))


def fusion_alpha(progress: float, initial: float) -> float:
    """Rises on a half cosine from `initial` at progress 0 to 1 at progress 1."""
    return 1 + (initial - 1) * (1 + math.cos(math.pi * progress)) / 2


def fuse(own: Tensor, merged: Tensor, alpha: float) -> Tensor:
    """The inherited part fades out, so a domain's own B never holds a copy of another's."""
    return own + (1 - alpha) * merged
