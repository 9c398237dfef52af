"""Where the study's cases lie. A case outside all of these regions is unfamiliar, and gets no label.

Each domain has a region of its own, however small it is. So has each class whose mean is known well enough.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from wardround.learning.releases import centre_of
from wardround.model.drdn.appearance import lies_outside
from wardround.protocol.replies import Summary
from wardround.protocol.tasks import Familiar

# A squared radius is the cases' mean squared distance, this many times the spread within a class more, and this
# share of an embedding's squared length. That leaves room for other scanners where a study's scans are all alike.
_MORE_SPREADS = 1.2
_LENGTH_SHARE = 0.06
_NOISE_DEVIATIONS = 2.5
_USUAL_BETWEEN_SHARE = 0.25
_MAX_CLASS_ERROR = 0.2


def familiar_regions(summaries: Sequence[Summary], parts: int) -> Familiar:
    """For embeddings that have a squared length of `parts`. The radii are shares of that length."""
    regions = [*map(_domain_region, summaries), *_class_regions(summaries)]
    centres = np.stack([centre for centre, _ in regions]).astype(np.float32)
    radii = [math.sqrt(squared / parts + _LENGTH_SHARE) for _, squared in regions]
    return Familiar(centres=centres, radii=np.array(radii, np.float32))


def is_unfamiliar(embeddings: Tensor, familiar: Familiar, appearances: Tensor | None = None) -> Tensor:
    """[cases]. With no regions, no case is. Regions of appearance need the cases' `appearances` [cases, features]."""
    if not familiar.radii.size:
        return torch.zeros(len(embeddings), dtype=torch.bool)
    if familiar.whitenings is not None:
        return lies_outside(appearances, familiar)
    centres = torch.from_numpy(familiar.centres).double()
    # By matrix products, since an exported model has no operator for distances.
    distances = torch.cdist(embeddings.double(), centres, compute_mode="use_mm_for_euclid_dist")
    return (distances / embeddings.norm(dim=1, keepdim=True) > torch.from_numpy(familiar.radii)).all(dim=1)


def _domain_region(summary: Summary) -> tuple[np.ndarray, float]:
    centre = centre_of(torch.tensor(summary.patients), torch.tensor(summary.means)).numpy()
    variance = float(np.square(summary.patients / summary.patients.sum() * summary.deviations).sum())
    between = _USUAL_BETWEEN_SHARE * summary.within if summary.between is None else max(summary.between, 0)
    spread = summary.within + between
    reach = summary.reach or _reach(spread, variance, len(centre))
    return centre, reach + _MORE_SPREADS * summary.within + _NOISE_DEVIATIONS * 2 * math.sqrt(variance * spread)


def _class_regions(summaries: Sequence[Summary]) -> Iterator[tuple[np.ndarray, float]]:
    within = np.average([each.within for each in summaries], weights=[each.patients.sum() for each in summaries])
    features = summaries[0].means.shape[1]
    between = max(each.between or 0 for each in summaries)
    most_variance = (_MAX_CLASS_ERROR * within + max(between, 0)) / math.sqrt(2 * features)
    for label in range(len(summaries[0].patients)):
        precise = [each for each in summaries if each.patients[label] and each.deviations[label] ** 2 < most_variance]
        if precise:
            shares = np.array([each.patients[label] for each in precise]) / sum(
                each.patients[label] for each in precise
            )
            variance = float(np.square(shares * [each.deviations[label] for each in precise]).sum())
            centre = shares @ np.stack([each.means[label] for each in precise])
            yield centre, _reach(within, variance, features) + _MORE_SPREADS * within


def _reach(spread: float, variance: float, features: int) -> float:
    """A bound on the cases' mean squared distance from a centre with noise of this `variance` on each coordinate."""
    return spread + variance * (features + _NOISE_DEVIATIONS * math.sqrt(2 * features))
