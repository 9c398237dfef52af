"""Gathers every domain's statistics under one adapter or network, and makes a classifier of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.errors import RoundError
from wardround.learning.calibration import fit_scale
from wardround.learning.whitening import Pooled, build_basis, build_head, pool_means
from wardround.model.prototypes import Head
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Directions, Losses, Means, Scatter
from wardround.protocol.tasks import Calibrate, Classifier, Embed, Project, Solve, Weights
from wardround_server.rounds.contributions import Contribution, Space
from wardround_server.rounds.roster import Roster

Contributions = Mapping[DomainRef, Contribution]

# Cases vary about this much more along a basis than along an average axis. It serves when every domain is private.
_SPREAD_ALONG_BASIS = 20


@dataclass(frozen=True)
class Candidate:
    """`losses` holds each reporting domain's held-out cross-entropy, summed, at the fitted scale."""

    adapter: Weights
    classifier: Classifier
    class_means: np.ndarray
    contributions: Contributions
    space: Space | None
    losses: Mapping[DomainRef, float]
    decoder: np.ndarray | None = None


def refresh(roster: Roster, adapter: Weights, known: Contributions, known_space: Space | None) -> Candidate:
    """What is `known` of a domain stands in while it is absent. `known_space` was made under `adapter`."""
    roster.private.update(domain for domain, each in known.items() if each.means.noise)
    return whiten(roster, adapter, {**known, **renew_means(roster, adapter, known)}, known_space)


def whiten(roster: Roster, adapter: Weights, with_means: Contributions, known_space: Space | None) -> Candidate:
    require_two_classes(roster, with_means)
    contributions, pooled = dict(with_means), pool(roster, with_means)
    solve = Solve(adapter=adapter.digest, targets=pooled.targets.numpy(), between=pooled.between.numpy())
    for domain, directions in roster.ask(solve, Directions).items():
        contributions[domain] = contributions[domain].model_copy(update={"directions": directions})
    basis = build_basis(pooled, _summed_directions(contributions, pooled)).numpy()
    scatters = roster.ask(Project(adapter=adapter.digest, basis=basis), Scatter)
    for domain, scatter in scatters.items():
        contributions[domain] = contributions[domain].model_copy(update={"mean_variance": scatter.mean_variance})
    space = _pool_scatters(scatters, contributions, pooled, basis)
    if roster.absent and known_space and known_space.cases and not space.cases:
        # Only absent domains are large enough to give a scatter, and theirs counts only in its own basis.
        space = _widen(known_space, pooled, variance=float(space.within[0, 0]))
    prior_weight = roster.study.settings.recipe.prior_weight
    head = build_head(pooled, torch.tensor(space.basis), torch.tensor(space.within), prior_weight)
    return calibrated(roster, adapter, head, pooled, contributions, space)


def calibrated(
    roster: Roster, adapter: Weights, head: Head, pooled: Pooled, contributions: Contributions, space: Space | None
) -> Candidate:
    head, losses = _calibrate(roster, adapter, head)
    return Candidate(
        adapter, _classifier(adapter, head), pooled.means[head.label_ids].numpy(), contributions, space, losses
    )


def renew_means(roster: Roster, adapter: Weights, known: Contributions) -> Contributions:
    renewed = {}
    for domain, means in roster.ask(Embed(weights=adapter), Means).items():
        fresh = Contribution(domain=domain, adapter=adapter.digest, means=means)
        renewed[domain] = known.get(domain, fresh).model_copy(update={"adapter": adapter.digest, "means": means})
    return renewed


def require_two_classes(roster: Roster, contributions: Contributions) -> Tensor:
    """The cases of each label."""
    labels = len(roster.study.labels)
    counts = sum((_grown(each.means.counts, labels) for each in contributions.values()), torch.zeros(labels).long())
    if counts.count_nonzero() < 2:
        raise RoundError(
            "too_few_classes",
            "The domains so far have fewer than two classes with enough patients, and a classifier needs two.",
            "Start the round together with a domain that has another class.",
        )
    return counts


def pool(roster: Roster, contributions: Contributions) -> Pooled:
    counts = torch.stack([_grown(each.means.counts, len(roster.study.labels)) for each in contributions.values()])
    means = [_grown(each.means.means, len(roster.study.labels)) for each in contributions.values()]
    deviations = [each.means.noise.deviation if each.means.noise else 0.0 for each in contributions.values()]
    return pool_means(counts, torch.stack(means), roster.parts, torch.tensor(deviations))


def _summed_directions(contributions: Contributions, pooled: Pooled) -> Tensor:
    directions = torch.zeros_like(pooled.means)
    for each in contributions.values():
        if each.directions.directions is not None:
            directions += each.cases * _grown(each.directions.directions, len(directions))
    return directions


def _pool_scatters(
    answers: Mapping[DomainRef, Scatter], contributions: Contributions, pooled: Pooled, basis: np.ndarray
) -> Space:
    identity = np.eye(basis.shape[1])
    full = {domain: reply.scatter for domain, reply in answers.items() if reply.scatter is not None}
    scatters = full or {
        domain: each.mean_variance * identity
        for domain, each in contributions.items()
        if each.mean_variance is not None
    }
    cases = [contributions[domain].cases for domain in scatters]
    guess = _SPREAD_ALONG_BASIS * pooled.mean_variance * identity
    within = np.average(list(scatters.values()), axis=0, weights=cases) if cases else guess
    return Space(
        basis=basis,
        within=within.astype(np.float32),
        cases=sum(cases) if full else 0,
        classes=pooled.counts.nonzero().flatten().tolist(),
    )


def _widen(space: Space, pooled: Pooled, variance: float) -> Space:
    """With one more axis, of this `variance`, for each class that came after `space` was made."""
    new = [label for label in pooled.counts.nonzero().flatten().tolist() if label not in space.classes]
    basis = torch.tensor(space.basis)
    axes = torch.linalg.qr(torch.cat([basis, pooled.targets[new].T], dim=1)).Q[:, basis.shape[1] :]
    return Space(
        basis=torch.cat([basis, axes], dim=1).numpy(),
        within=torch.block_diag(torch.tensor(space.within), variance * torch.eye(axes.shape[1])).numpy(),
        cases=space.cases,
        classes=(*space.classes, *new),
    )


def _calibrate(roster: Roster, adapter: Weights, head: Head) -> tuple[Head, dict[DomainRef, float]]:
    answers = roster.ask(Calibrate(classifier=_classifier(adapter, head)), Losses)
    if not answers:
        return head, {}
    sums = torch.tensor(np.stack([reply.sums for reply in answers.values()]))
    scale, losses = fit_scale(sums, expected=float(head.scale))
    reported = zip(answers.items(), losses.tolist(), strict=True)
    return head.with_scale(scale), {domain: loss for (domain, reply), loss in reported if reply.cases}


def _classifier(adapter: Weights, head: Head) -> Classifier:
    return Classifier(adapter=adapter.digest, prototypes=head.to_message())


def _grown(by_label: np.ndarray, labels: int) -> Tensor:
    """With rows of zeros for the labels that were added since."""
    return F.pad(torch.tensor(by_label), (0, 0) * (by_label.ndim - 1) + (0, labels - len(by_label)))
