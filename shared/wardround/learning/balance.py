"""Gives each part of an embedding an equal say.

Patients may differ ten times as much in one part as in another. A classifier of few patients would then hear only
the loud part, though a quiet one, such as the shape of a whole head, may tell more.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.learning.estimate import Estimate
from wardround.learning.statistics import Sample, residuals
from wardround.model.prototypes import Head
from wardround.protocol.replies import Summary
from wardround.protocol.tasks import Statistics

# Of the loudest part's spread. A part that hardly varies holds mostly rounding.
_QUIETEST_SHARE = 0.05
_LEAST_SPREAD = 1e-9


def part_spreads(sample: Sample) -> Tensor:
    """[parts]: a case's mean squared distance from its class mean, in each part."""
    offsets = residuals(sample.embeddings, sample.labels)
    pooled = offsets[:, : offsets.shape[1] - sample.measurements]
    return pooled.square().mean(dim=0).view(sample.parts, -1).sum(dim=1)


def balancing_weights(spreads: Tensor, features: int, measurements: int) -> Tensor:
    """[features]: factors that make the parts' `spreads` [parts] equal, and keep their sum and the measurements."""
    spreads = spreads.clamp(min=_LEAST_SPREAD)
    weights = spreads.clamp(min=_QUIETEST_SHARE * spreads.max()).rsqrt()
    weights *= (spreads.sum() / (weights.square() @ spreads)).sqrt()
    return F.pad(weights.repeat_interleave((features - measurements) // len(spreads)), (0, measurements), value=1.0)


def head_of(statistics: Sequence[Statistics], prior_weight: float) -> Head:
    """The classifier of some domains. Noise is the same in all parts, so only exact summaries can be balanced."""
    summaries = [each.summary for each in statistics]
    if not all(each.part_spreads for each in summaries):
        return Estimate(statistics).head(prior_weight)
    sizes = [each.patients.sum() for each in summaries]
    spreads = torch.tensor(np.average([each.part_spreads for each in summaries], axis=0, weights=sizes))
    weights = balancing_weights(spreads, summaries[0].means.shape[1], summaries[0].measurements).float()
    head = Estimate([Statistics(summary=_scaled(each, weights.numpy())) for each in summaries]).head(prior_weight)
    return replace(head, centre=head.centre / weights, projection=weights[:, None] * head.projection)


def _scaled(summary: Summary, weights: np.ndarray) -> Summary:
    return summary.model_copy(update={"means": summary.means * weights, "axes": summary.axes * weights})
