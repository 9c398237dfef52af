"""Fits the cosine's scale from sums on a fixed grid, so that no case's own score leaves its site."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head

SCALES = 2 ** (torch.arange(-8, 41) / 8)
_PRIOR_STRENGTH = 2.0


def summed_losses(head: Head, sample: Sample) -> Tensor:
    """[scales]: the cross-entropy summed over cases, all of classes that `head` knows."""
    cosines, columns = head.cosines(sample.embeddings), torch.searchsorted(head.label_ids, sample.labels)
    return torch.stack(
        [F.cross_entropy(scale * cosines + head.log_prior, columns, reduction="sum") for scale in SCALES]
    )


def fit_scale(sums: Tensor, expected: float) -> tuple[float, Tensor]:
    """The best scale for `sums` [domains, scales], and each domain's loss there.

    A weak pull towards `expected` decides when few cases were held out.
    """
    best = (sums.sum(dim=0) + _PRIOR_STRENGTH * (SCALES / expected).log().square()).argmin()
    return float(SCALES[best]), sums[:, best]
