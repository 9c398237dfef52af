"""How far to trust an answer. Both thresholds come from histograms on fixed grids, which add up over sites."""

import math

import torch
from torch import Tensor

from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head

COVERAGE = 0.9
FAMILIAR_SHARE = 0.99
# Upper edges of the bins. A surprise is -log(the true class's probability), and the last bin holds all the rest.
SURPRISES = torch.arange(1, 41) / 5
DISTANCES = 2 ** (torch.arange(-71, 9) / 8)


def distances(embeddings: Tensor, class_means: Tensor) -> Tensor:
    """[cases, classes], as a share of an embedding's length."""
    return torch.cdist(embeddings.double(), class_means.double()).float() / embeddings.norm(dim=1, keepdim=True)


def count_surprises(head: Head, held_out: Sample) -> Tensor:
    columns = torch.searchsorted(head.label_ids, held_out.labels)
    return _histogram(-head.logits(held_out.embeddings).log_softmax(dim=1).gather(1, columns[:, None]), SURPRISES)


def count_distances(head: Head, class_means: Tensor, taught: Sample) -> Tensor:
    """Of each case to the nearest class mean, as if its own class's had been made without it."""
    own = taught.labels[:, None] == head.label_ids
    without_it = torch.where(own, head.counts / (head.counts - 1).clamp(min=1), 1)
    nearest = (distances(taught.embeddings, class_means) * without_it).amin(dim=1)
    # Only the far end matters. The near end would show at once whether a "mean" is some known patient's embedding.
    return _histogram(nearest.clamp(min=nearest.median()), DISTANCES)


def min_probability(surprises: Tensor) -> float:
    """The split-conformal threshold: the classes that are at least this likely hold the truth at `COVERAGE`.

    It is 0, which admits every class, where the cases are too few to promise more.
    """
    wanted, reached = COVERAGE * (int(surprises.sum()) + 1), surprises.cumsum(dim=0)
    if (place := int((reached < wanted).sum())) >= len(SURPRISES) - 1:
        return 0.0
    unused_share_of_bin = (reached[place] - wanted) / surprises[place]
    return math.exp(-(SURPRISES[place] - unused_share_of_bin * SURPRISES[0]))


def max_distance(counts: Tensor) -> float:
    """The edge within which `FAMILIAR_SHARE` of new cases fall. With too few cases to say, a margin past them all."""
    cases, reached = int(counts.sum()), counts.cumsum(dim=0)
    wanted = FAMILIAR_SHARE * (cases + 1)
    edge = float(DISTANCES[(reached < min(wanted, cases)).sum()])
    # The furthest of fewer cases says less of how far the next may lie.
    return edge * (1 + 1 / math.sqrt(cases)) if wanted > cases else edge


def _histogram(values: Tensor, edges: Tensor) -> Tensor:
    return torch.bucketize(values.flatten(), edges[:-1]).bincount(minlength=len(edges))
