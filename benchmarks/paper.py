"""DK-DDIL as published: an adapter for each domain, with A trained too, and one pass per domain to predict.

It follows the paper's equations. Q, K and V share one A and one mask, as in our encoder.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.figures import Answers, Predictions
from wardround.learning import losses
from wardround.learning.augmentation import choose_views, jitter
from wardround.learning.merge import fusion_alpha
from wardround.model.vit.adapter import DynamicRank, fold
from wardround.model.vit.embedding import autocast, embed
from wardround.model.vit.encoder import Encoder
from wardround.model.vit.fast_inference import in_floats
from wardround.model.vit.fast_training import for_training
from wardround.model.vit.pooling import PARTS, join_views, pool, pooling_of
from wardround_client.work.embeddings import Embeddings

EPOCHS = 20
BATCH_SIZE = 64
# Picked on held-out training rows. At ours, the adapters' cosines cannot be compared, and one domain takes every case.
LEARNING_RATE = 2e-5
MAX_RANK, MIN_RANK = 128, 4
INITIAL_ALPHA = 0.1
CROSS_DOMAIN_WEIGHT = 1e-4
HEAD_SCALE = 16.0


@dataclass(frozen=True)
class Expert:
    """One domain's adapter, and its class means [labels, features], which are zero for a class that it lacks."""

    a: Tensor
    b: Tensor
    means: Tensor

    def cosines(self, site: Embeddings) -> Tensor:
        points = _embed(fold(site.backbone, self.a, self.b), site, site.splits["test"])
        return (points @ self.means.T).masked_fill(~self.means.any(dim=1), -torch.inf)


def papers_recipe(sites: Sequence[Embeddings]) -> Predictions:
    experts: list[Expert] = []
    for site in sites:
        experts.append(_train(site, experts, len(sites[-1].study.labels)))
    cosines = [torch.stack([expert.cosines(site) for expert in experts]) for site in sites]
    best = (torch.cat([each[:count].amax(dim=0) for each in cosines[:count]]) for count in range(1, len(sites) + 1))
    return [Answers.always_given((HEAD_SCALE * each).softmax(dim=1).numpy()) for each in best]


def _class_tokens(embeddings: Tensor, site: Embeddings) -> Tensor:
    parts = embeddings.unflatten(1, (len(site.study.settings.inputs), PARTS, -1))
    return F.normalize(parts[:, :, 0].flatten(1), dim=1)


def _pictures(site: Embeddings, indices: Tensor) -> Tensor:
    """[cases, inputs, views, 3, size, size]: the same views as ours get."""
    pixels = torch.from_numpy(site.domain.pixels(indices.tolist()))
    return pooling_of(site.study.settings).pictures(pixels).view_as(pixels)


def _embed(encoder: Encoder, site: Embeddings, indices: Sequence[int]) -> Tensor:
    batches, encoder = torch.tensor(indices).split(BATCH_SIZE), in_floats(encoder)
    return _class_tokens(torch.cat([embed(encoder, _pictures(site, each)) for each in batches]), site)


def _class_means(encoder: Encoder, site: Embeddings, indices: Sequence[int], label_count: int) -> Tensor:
    labels = F.one_hot(site.labels[indices], label_count)
    return F.normalize(labels.float().T @ _embed(encoder, site, indices), dim=1)


def _train(site: Embeddings, earlier: Sequence[Expert], label_count: int) -> Expert:
    encoder, settings, indices = site.backbone, site.study.settings, site.splits["train"] + site.splits["val"]
    device, generator = encoder.device, torch.Generator().manual_seed(settings.seed + len(earlier))
    rank = min(MAX_RANK, encoder.shape.width)
    adapter = DynamicRank(encoder.weight_rms().cpu(), encoder.shape.width, rank, MIN_RANK, generator).to(device)
    # With the paper's scale, U is its B and V is its A.
    adapter.gains.fill_(rank)
    head = nn.Parameter(_class_means(encoder, site, indices, label_count).to(device))
    local = head.any(dim=1)
    past = torch.stack([each.means for each in earlier]).sum(dim=0).to(device) if earlier else torch.zeros_like(head)
    trained = [*adapter.parameters(), head]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE)
    steps = EPOCHS * math.ceil(len(indices) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    fast = for_training(encoder)
    close_ups = settings.whole.close_ups if settings.whole else 0
    for epoch in range(EPOCHS):
        if earlier:
            inherited = torch.stack([each.b for each in earlier]).mean(dim=0).to(device)
            adapter.u.data.lerp_(inherited, 1 - _own_weight(epoch))
        for batch in torch.tensor(indices)[torch.randperm(len(indices), generator=generator)].split(BATCH_SIZE):
            pixels = choose_views(_pictures(site, batch), generator, close_ups).to(device)
            with autocast(device):
                features = pool(fast(jitter(pixels.flatten(0, 2), settings.may_mirror, generator), *adapter()))
            points = _class_tokens(join_views(features.unflatten(0, pixels.shape[:3])), site)
            labels = site.labels[batch].to(device)
            loss = _loss(points, labels, head, local, past, schedule.last_epoch / steps) + adapter.sparsity()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
    a, b = (each.detach().cpu() for each in adapter())
    return Expert(a, b, _class_means(fold(encoder, a, b), site, indices, label_count))


def _own_weight(epoch: int) -> float:
    """Rises on a half cosine from 0.1 to 0.9."""
    return INITIAL_ALPHA + (1 - 2 * INITIAL_ALPHA) * fusion_alpha(epoch / EPOCHS, initial=0)


def _loss(points: Tensor, labels: Tensor, head: Tensor, local: Tensor, past: Tensor, progress: float) -> Tensor:
    cosines = points @ F.normalize(head, dim=1).T
    entropy = F.cross_entropy((HEAD_SCALE * cosines).masked_fill(~local, -torch.inf), labels)
    if progress < 0.5:
        return entropy
    pull = losses.positive_alignment(cosines, labels) + losses.intra_class_compactness(points, labels)
    across = losses.cross_domain_suppression(points @ F.normalize(past, dim=1).T, labels, past.any(dim=1))
    push = losses.intra_domain_separation(cosines, labels, local) + CROSS_DOMAIN_WEIGHT * across
    return entropy + pull + progress * push
