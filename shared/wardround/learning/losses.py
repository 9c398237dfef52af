"""DK-DDIL's four contrastive terms. `cosines` is [cases, classes], and `labels` is [cases] of its columns."""

import torch
import torch.nn.functional as F
from torch import Tensor


def positive_alignment(cosines: Tensor, labels: Tensor) -> Tensor:
    """The mean of 1 - cos(case, its own prototype)."""
    return 1 - cosines.gather(1, labels[:, None]).mean()


def intra_domain_separation(cosines: Tensor, labels: Tensor, local: Tensor) -> Tensor:
    """InfoNCE over the prototypes of this domain's classes, which `local` [classes] marks."""
    return F.cross_entropy(cosines.masked_fill(~local, -torch.inf), labels)


def cross_domain_suppression(cosines: Tensor, labels: Tensor, earlier: Tensor) -> Tensor:
    """The mean of max(0, cos) between cases and other classes' prototypes, of those that `earlier` marks."""
    others = earlier & (labels[:, None] != torch.arange(len(earlier), device=labels.device))
    return _mean_where(cosines.relu(), others)


def intra_class_compactness(points: Tensor, labels: Tensor) -> Tensor:
    """The mean of 1 - cos over pairs of one class. `points` is [cases, width], each of length 1."""
    return _mean_where(1 - points @ points.T, (labels[:, None] == labels).triu(diagonal=1))


def contrastive_loss(
    points: Tensor, cosines: Tensor, labels: Tensor, local: Tensor, earlier: Tensor, progress: float
) -> Tensor:
    """The two terms that push apart grow with `progress`, from 0 to 1."""
    pull = positive_alignment(cosines, labels) + intra_class_compactness(points, labels)
    push = intra_domain_separation(cosines, labels, local) + cross_domain_suppression(cosines, labels, earlier)
    return pull + progress * push


def _mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    return (values * chosen).sum() / chosen.sum().clamp(min=1)
