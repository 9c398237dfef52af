"""Embeddings of made-up patients, and the studies that they make with no site or file in between."""

import math

import torch
import torch.nn.functional as F

from wardround.learning.estimate import Estimate
from wardround.learning.exposure import Protection, SecretNoise
from wardround.learning.releases import project, summarise
from wardround.learning.statistics import Sample
from wardround.protocol.tasks import Statistics

FEATURES = 200
LIMIT = Protection.at_auc(0.67).limit
_WORLD = torch.Generator().manual_seed(1)
_CLASSES = F.normalize(torch.randn(8, FEATURES, generator=_WORLD))
# As in real embeddings, a few directions hold most of the variance.
_SPREADS = F.normalize(torch.arange(1.0, FEATURES + 1) ** -0.5, dim=0)


def draw(counts, seed, apart=0.5, looks=None):
    """Of length 1, with `counts` patients by label. `looks` gives the class that each label really shows."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    shown = labels if looks is None else torch.tensor(looks)[labels]
    points = (
        2 / math.sqrt(FEATURES)
        + apart * _CLASSES[shown]
        + _SPREADS * torch.randn(len(labels), FEATURES, generator=generator)
    )
    return Sample(F.normalize(points), labels, torch.arange(len(labels)))


def noise(seed):
    return SecretNoise(str(seed).encode())


def summary_of(sample, labels, limit=math.inf, seed=0):
    return summarise(sample, labels, "trusting" if math.isinf(limit) else "standard", limit, noise(seed))


def statistics_of(samples, labels, limit=math.inf, seed=0):
    """The domains arrive in turn."""
    sent = []
    for place, sample in enumerate(samples):
        sent.append(Statistics(summary=summary_of(sample, labels, limit, (seed, place))))
        if math.isfinite(limit):
            projection = project(sample, labels, Estimate(sent).basis_for(place), limit, noise((seed, place, 1)))
            sent[-1] = Statistics(summary=sent[-1].summary, projection=projection)
    return sent


def share_right(statistics, sample):
    return float((Estimate(statistics).head(0).classify(sample.embeddings) == sample.labels).float().mean())
