"""DK-DDIL as published: an adapter for each domain, with A trained too, and one pass per domain to predict.

It follows the paper's equations. Q, K and V share one A, as in our encoder.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.figures import Predictions
from benchmarks.observer import Observer
from wardround.learning import losses
from wardround.learning.augmentation import choose_views, jitter
from wardround.learning.merge import fusion_alpha
from wardround.model.vit.adapter import DynamicRank, fold, make_a
from wardround.model.vit.embedding import autocast, embed
from wardround.model.vit.encoder import Encoder
from wardround.model.vit.fast_inference import in_floats
from wardround.model.vit.fast_training import for_training
from wardround.model.vit.pooling import PARTS, join_views, pool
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
        points = class_tokens(_embed(fold(site.backbone, self.a, self.b), site, site.splits["test"]), site)
        return (points @ self.means.T).masked_fill(~self.means.any(dim=1), -torch.inf)


def papers_recipe(observer: Observer) -> Predictions:
    sites = [observer.embeddings(arrival) for arrival in observer.simulation.arrivals]
    experts: list[Expert] = []
    for site in sites:
        experts.append(_train(site, experts, len(observer.labels)))
    cosines = [torch.stack([expert.cosines(site) for expert in experts]) for site in sites]
    return [
        (HEAD_SCALE * torch.cat([each[:count].amax(dim=0) for each in cosines[:count]])).softmax(dim=1).numpy()
        for count in range(1, len(sites) + 1)
    ]


def class_tokens(embeddings: Tensor, site: Embeddings) -> Tensor:
    parts = embeddings.unflatten(1, (len(site.study.settings.inputs), PARTS, -1))
    return F.normalize(parts[:, :, 0].flatten(1), dim=1)


def _embed(encoder: Encoder, site: Embeddings, indices: Sequence[int]) -> Tensor:
    batches, encoder = torch.tensor(indices).split(BATCH_SIZE), in_floats(encoder)
    return torch.cat([embed(encoder, torch.from_numpy(site.domain.pixels(each.tolist()))) for each in batches])


def _class_means(encoder: Encoder, site: Embeddings, indices: Sequence[int], label_count: int) -> Tensor:
    labels = F.one_hot(torch.tensor([site.domain.cases[index].label for index in indices]), label_count)
    return F.normalize(labels.float().T @ class_tokens(_embed(encoder, site, indices), site), dim=1)


def _train(site: Embeddings, earlier: Sequence[Expert], label_count: int) -> Expert:
    encoder, settings, indices = site.backbone, site.study.settings, site.splits["train"] + site.splits["val"]
    device, generator = encoder.device, torch.Generator().manual_seed(settings.seed + len(earlier))
    a = nn.Parameter(make_a(encoder.shape, MAX_RANK, settings.seed + len(earlier)).to(device))
    adapter = DynamicRank(encoder.shape.depth, encoder.shape.width, a.shape[2], MIN_RANK).to(device)
    head = nn.Parameter(_class_means(encoder, site, indices, label_count).to(device))
    local = head.any(dim=1)
    past = torch.stack([each.means for each in earlier]).sum(dim=0).to(device) if earlier else torch.zeros_like(head)
    # V stays the identity, so U is the paper's B.
    trained = [a, adapter.u, adapter.scores, adapter.thresholds, head]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE)
    steps = EPOCHS * math.ceil(len(indices) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    fast = for_training(encoder)
    for epoch in range(EPOCHS):
        if earlier:
            inherited = torch.stack([each.b for each in earlier]).mean(dim=0).to(device)
            adapter.u.data.lerp_(inherited, 1 - _own_weight(epoch))
        for batch in torch.tensor(indices)[torch.randperm(len(indices), generator=generator)].split(BATCH_SIZE):
            pixels = choose_views(torch.from_numpy(site.domain.pixels(batch.tolist())), generator).to(device)
            with autocast(device):
                features = pool(fast(jitter(pixels.flatten(0, 2), settings.may_mirror, generator), a, adapter()))
            points = class_tokens(join_views(features.unflatten(0, pixels.shape[:3])), site)
            labels = torch.tensor([site.domain.cases[index].label for index in batch], device=device)
            loss = _loss(points, labels, head, local, past, schedule.last_epoch / steps) + adapter.sparsity()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
    a, b = a.detach().cpu(), adapter().detach().cpu()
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
