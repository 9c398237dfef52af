"""What a site's thresholds and evaluation say about each candidate. The tester knows each one's subgroup."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.evaluation import HALVES
from benchmarks.evidence import Evidence, Target, in_case_sums
from wardround.learning.familiarity import is_unfamiliar
from wardround.learning.histograms import COSINES, bins_of
from wardround.learning.judging import Judged
from wardround.model.prototypes import Head
from wardround.protocol import tasks
from wardround.protocol.counts import Count
from wardround.protocol.replies import Evaluation, Histograms
from wardround.protocol.tallies import Histogram, Tally
from wardround_cli.simulation.replay import Replay

# Brought back to one size, so that the tester's ridge does not hide the finer ones.
_WAVES = (COSINES / COSINES.abs().amax(dim=0)).float()
_KINDS = ("histograms", "counts", "sizes")


@dataclass(frozen=True)
class _Sum:
    """`total` [entries] is over so many `cases`, with `noise` [entries] of this variance.

    Only those in `scope` [all cases] could be in it, and each would add its row of `added` [all cases, entries].
    """

    kind: str
    scope: Tensor
    added: Tensor
    total: Tensor
    noise: Tensor
    cases: int


class Tallies:
    """Every sum in a target's replies of one `kind`, beside what each case would have added to it.

    The comparison with the site alone is left out, since the tester cannot make the site's own model.
    """

    def __init__(self, target: Target, replay: Replay, kind: type[Histograms | Evaluation]) -> None:
        self._sample, self._label_count = target.with_references, target.label_count
        self._name = "thresholds" if kind is Histograms else "evaluations"
        self._sums: list[_Sum] = []
        for task, reply in replay.exchanges:
            if task.domain.name == target.cohort.name and isinstance(reply, kind):
                self._sums += (self._ranked if kind is Histograms else self._evaluated)(task.request, reply)

    def evidence(self, known: Tensor, candidates: Tensor) -> Evidence:
        """The likelihood ratios of the sums of one kind are added up."""
        scores: dict[str, Tensor | float] = defaultdict(float)
        for each in self._sums:
            added, whose = each.added[each.scope], self._sample.patients[each.scope]
            scores[each.kind] += in_case_sums(added, whose, each.total, each.noise, each.cases, known, candidates)
        if not scores:
            return {}
        nothing = torch.zeros_like(next(iter(scores.values())))
        return {self._name: torch.cat([scores.get(kind, nothing) for kind in _KINDS], dim=1)}

    def _probabilities(self, classifier: tasks.Classifier) -> Tensor:
        head = Head.from_message(classifier.prototypes)
        return Judged.by(head, 1, self._sample, self._label_count).logits(1).softmax(dim=1)

    def _ranked(self, request: tasks.Rank, reply: Histograms) -> Iterator[_Sum]:
        probabilities = self._probabilities(request.classifier)
        for label, histogram in reply.classes.items():
            yield _of_histogram(histogram, self._sample.labels == label, probabilities[:, label])

    def _evaluated(self, request: tasks.Evaluate, reply: Evaluation) -> Iterator[_Sum]:
        labels, probabilities = self._sample.labels, self._probabilities(request.classifier)
        familiar = ~is_unfamiliar(self._sample.embeddings, request.familiar)
        is_likeliest = probabilities.argmax(dim=1) == labels

        def counts(tally: Tally) -> Iterator[tuple[Count, Tensor, Tensor]]:
            """Each count, which cases could be in it, and which of those it would count."""
            if tally.right:
                yield tally.right, labels >= 0, is_likeliest
            for label, count in tally.flagged.items():
                yield count, labels == label, probabilities[:, label] >= request.thresholds[label]
            for label, count in tally.cleared.items():
                yield count, labels != label, probabilities[:, label] < request.thresholds[label]

        for label, histogram in reply.overall.positives.items():
            yield _of_histogram(histogram, labels == label, probabilities[:, label])
        for label, histogram in reply.overall.negatives.items():
            yield _of_histogram(histogram, labels != label, probabilities[:, label])
        for count, scope, hits in counts(reply.overall):
            yield _of_count(count, scope, hits & familiar)
        for label, count in reply.covered.items():
            is_admitted = probabilities[:, label] >= request.min_probabilities[label]
            yield _of_count(count, labels == label, (is_likeliest | is_admitted) & familiar)
        for name, tally in reply.subgroups.get(HALVES.column, {}).items():
            in_half = self._sample.patients % 2 == int(name)
            for count, scope, hits in counts(tally):
                yield _of_count(count, scope & in_half, hits & familiar)
        yield from self._of_sizes(reply)

    def _of_sizes(self, reply: Evaluation) -> Iterator[_Sum]:
        halves = [tally.right for tally in reply.subgroups.get(HALVES.column, {}).values() if tally.right]
        if len(halves) == 2:
            sizes, added = torch.tensor([each.cases for each in halves]), F.one_hot(self._sample.patients % 2).float()
            yield _Sum("sizes", self._sample.labels >= 0, added, sizes, torch.zeros(2), int(sizes.sum()))


def _of_histogram(histogram: Histogram, scope: Tensor, probabilities: Tensor) -> _Sum:
    """Its `worth` tells the noise on the first wave, beside which each later one was weaker."""
    shares = torch.tensor(histogram.shares).float()
    variance = shares @ _WAVES[:, 0] ** 2 - (shares @ _WAVES[:, 0]) ** 2
    of_the_first = variance * histogram.cases**2 * (1 / histogram.worth - 1 / histogram.patients)
    noise = of_the_first * (_WAVES[0] / COSINES[0]).float() ** 2
    total = histogram.cases * shares @ _WAVES
    return _Sum("histograms", scope, _WAVES[bins_of(probabilities)], total, noise, histogram.cases)


def _of_count(count: Count, scope: Tensor, hits: Tensor) -> _Sum:
    total, noise = torch.tensor([count.right]), torch.tensor([count.deviation**2]).float()
    return _Sum("counts", scope, hits[:, None].float(), total, noise, count.cases)
