"""The membership test: can a site's training cases be told from its held-out ones by what it released?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import attacks
from benchmarks.figures import auc
from benchmarks.observer import Observer, join
from wardround.learning import statistics
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import expand_factors, fold
from wardround.model.vit.embedding import embed
from wardround.model.vit.fast_inference import in_integers
from wardround.protocol.replies import Directions, Factors, Means, Reply, Scatter
from wardround.protocol.tasks import Adapter, Embed, Request, Task
from wardround_cli.simulation.federation import Arrival

CONTROL = "exact covariance (never released)"
SMALL_CLASS = 20
FALSE_ALARMS = 0.01
_MAX_CASES_FOR_B = 100


@dataclass(frozen=True)
class Attempt:
    """One attack on one release. The arrays are [candidates]; `class_sizes` counts each one's class at the site."""

    domain: str
    attack: str
    scores: np.ndarray
    labels: np.ndarray
    members: np.ndarray
    class_sizes: np.ndarray

    def auc(self, small: bool | None = None) -> float:
        """Within classes, weighted by candidates, so that a class's share among the members gives nothing away."""
        counted = self.labels if small is None else self.labels[(self.class_sizes <= SMALL_CLASS) == small]
        classes = [self.labels == label for label in np.unique(counted)]
        classes = [rows for rows in classes if 0 < self.members[rows].sum() < rows.sum()]
        aucs = [auc(self.scores[rows], self.members[rows]) for rows in classes]
        return float(np.average(aucs, weights=[rows.sum() for rows in classes])) if classes else np.nan

    def standardised(self) -> np.ndarray:
        scores = self.scores.copy()
        for rows in (self.labels == label for label in np.unique(self.labels)):
            scores[rows] = (scores[rows] - scores[rows].mean()) / (scores[rows].std() or 1)
        return scores


class Target:
    """One domain under one adapter, as an attacker who holds the `others`' training cases sees it."""

    def __init__(self, observer: Observer, arrival: Arrival, adapter: Adapter, others: Sequence[Arrival]) -> None:
        self.arrival, self.adapter, self.site = arrival, adapter, observer.embeddings(arrival)
        self.own = observer.sample(arrival, adapter, "train")
        everyone = observer.sample(arrival, adapter, "train", "val", "test")
        self.rows = torch.isin(everyone.labels, self.own.labels).nonzero().flatten()
        self.candidates, self.members = everyone.where(self.rows), self.rows < len(self.own.labels)
        self.others = join([observer.sample(other, adapter, "train") for other in others])
        self.reference = statistics.covariance_factor(self.others)
        self.counts, means = statistics.class_means(self.own, len(observer.labels))
        self.residuals = self.candidates.embeddings - means[self.candidates.labels]

    def attack(self, request: Request, reply: Reply) -> Iterator[Attempt]:
        match reply:
            case Means():
                yield from self._means(torch.tensor(reply.means))
                yield self._attempt(
                    CONTROL, attacks.exact_covariance(self.residuals, statistics.covariance_factor(self.own))
                )
            case Directions(directions=np.ndarray() as released):
                yield from self._directions(request, torch.tensor(released))
            case Scatter(scatter=np.ndarray() as released):
                basis = torch.tensor(request.basis)
                distance = attacks.mahalanobis(self.residuals @ basis, torch.tensor(released))
                yield self._attempt("scatter", -distance)
                yield self._attempt("scatter", attacks.size_along(self.residuals, basis, self.reference) - distance)
            case Factors():
                yield self._loss(Head.from_message(request.classifier.prototypes), reply)

    def _means(self, released: Tensor) -> Iterator[Attempt]:
        counts, usual = statistics.class_means(self.others, len(self.counts))
        usual[counts == 0] = self.others.embeddings.mean(dim=0)
        labels = self.candidates.labels
        offsets, mean_offsets = self.candidates.embeddings - usual[labels], released[labels] - usual[labels]
        for ridge in (1e4, 1):
            yield self._attempt("means", attacks.mean_agreement(offsets, mean_offsets, self.reference, ridge))

    def _directions(self, request: Request, released: Tensor) -> Iterator[Attempt]:
        """Members are quieter along the directions than along those that other sites' data would have given."""
        ridge = statistics.relative_ridge(self.own.patient_count) * float(self.reference.square().sum(dim=0).mean())
        factor = torch.cat([self.reference, torch.tensor(request.between)])
        usual = statistics.solve_ridge(factor, torch.tensor(request.targets), ridge)
        size = attacks.size_along(self.residuals, released.T, self.reference)
        yield self._attempt("directions", -size)
        yield self._attempt("directions", attacks.size_along(self.residuals, usual.T, self.reference) / size)

    def _loss(self, head: Head, factors: Factors) -> Attempt:
        """How much the site's own B lowers a case's loss, against the adapter that the site started from."""
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(0))
        chosen = torch.cat([order[self.members[order] == member][:_MAX_CASES_FOR_B] for member in (True, False)])
        cases = torch.tensor([index for split in ("train", "val", "test") for index in self.site.splits[split]])
        b = expand_factors(*map(torch.tensor, (factors.mask, factors.u_columns, factors.v_rows)))
        encoder = in_integers(fold(self.site.backbone, torch.tensor(self.adapter.a), b))
        trained = embed(encoder, torch.from_numpy(self.arrival.domain.pixels(cases[self.rows[chosen]].tolist())))
        columns = torch.searchsorted(head.label_ids, self.candidates.labels[chosen])
        before, after = (
            F.cross_entropy(head.logits(embeddings), columns, reduction="none")
            for embeddings in (self.candidates.embeddings[chosen], trained)
        )
        return self._attempt("B", before - after, chosen)

    def _attempt(self, attack: str, scores: Tensor, chosen: Tensor | slice = slice(None)) -> Attempt:
        labels = self.candidates.labels[chosen]
        arrays = (tensor.numpy() for tensor in (scores, labels, self.members[chosen], self.counts[labels]))
        return Attempt(self.arrival.ref.name, attack, *arrays)


def attack_round(observer: Observer, number: int) -> Iterator[Attempt]:
    """Every release of one round. The attacker holds the other sites so far, or the second site in round 1."""
    present = observer.simulation.arrivals[: max(number, 2)]
    releases: dict[tuple[str, str], list[tuple[Task, Reply]]] = {}
    for task, reply in observer.exchanges:
        if task.round == number:
            releases.setdefault((task.domain.name, _adapter_of(task.request)), []).append((task, reply))
    for (name, adapter), exchanges in releases.items():
        (arrival,) = (each for each in present if each.ref.name == name)
        target = Target(observer, arrival, observer.adapters[adapter], [each for each in present if each != arrival])
        for task, reply in exchanges:
            yield from target.attack(task.request, reply)


def _adapter_of(request: Request) -> str:
    return request.weights.digest if isinstance(request, Embed) else getattr(request, "classifier", request).adapter


def summarise(attempts: Sequence[Attempt]) -> dict:
    """The worst attempt counts, at each site."""
    real = [each for each in attempts if each.attack != CONTROL]
    names = list(dict.fromkeys(each.domain for each in attempts))
    worst = [max((each for each in real if each.domain == name), key=Attempt.auc) for name in names]
    scores, members = np.concatenate([e.standardised() for e in worst]), np.concatenate([e.members for e in worst])
    sites = {}
    for name, attempt in zip(names, worst, strict=True):
        sites[name] = {"worst": attempt.auc()}
        for attack in ("means", "directions", "scatter", "B", CONTROL):
            sites[name][attack] = _most([e.auc() for e in attempts if (e.domain, e.attack) == (name, attack)])
        for title, small in ((f"classes up to {SMALL_CLASS}", True), ("larger classes", False)):
            sites[name][title] = _most([each.auc(small) for each in real if each.domain == name])
    found = np.mean(scores[members] > np.quantile(scores[~members], 1 - FALSE_ALARMS))
    return {"auc": sites, "found_percent": 100 * float(found)}


def _most(values: Sequence[float]) -> float | None:
    return max((value for value in values if not np.isnan(value)), default=None)
