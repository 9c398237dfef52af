"""The numbers in a version's pictures, under the one rule for thin counts in `wardround.protocol.counts`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wardround.evaluation.confusion import balanced_accuracy
from wardround.protocol.counts import TOO_FEW, Count
from wardround.protocol.labels import Label
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.views import Change, Score, Tombstone

NO_CASES = "no test cases"
NO_RESULTS = "no results"


@dataclass(frozen=True)
class Share:
    """`deviation` is that of the noise on `right`. It is infinite where the site does not say how much there is."""

    right: int
    cases: int
    deviation: float = 0
    patients: int | None = field(default=None, compare=False)

    @property
    def value(self) -> float:
        return self.right / self.cases

    @property
    def interval(self) -> tuple[float, float] | None:
        rate = None if math.isinf(self.deviation) else Count(**vars(self)).rate
        return (rate.low, rate.high) if rate else None


# A figure, or the reason why there is none.
Figure = Share | str


class Results:
    """The accuracy, recalls and confusion of a version's domains, or of some `others` that may have more `labels`."""

    def __init__(self, manifest: Manifest, others: Sequence[DomainResult] = (), labels: Sequence[Label] = ()) -> None:
        self.manifest = manifest
        results = others or manifest.domains
        self.domains = {result.domain.id: _accuracy(result) for result in results}
        scored = [result for result in results if Score.of(result)]
        self.labels, answers = _pool(manifest, scored, labels or manifest.study.labels)
        self.counts_unfamiliar = any(result.unfamiliar for result in scored)
        self._confusion = answers if self.counts_unfamiliar else answers[:, :-1]
        self.is_blurred = any(result.blurred for result in scored)
        self._pooled = Score.pooled(map(Score.of, scored))
        self.accuracy: Figure = figure_of(self._pooled) if self._pooled else NO_RESULTS
        self.recalls = {label: self._recall(row) for row, label in enumerate(self.labels)}

    def _recall(self, row: int) -> Figure:
        cases = int(self._confusion[row].sum())
        if not (self._pooled and cases):
            return NO_CASES if self._pooled else NO_RESULTS
        patients = math.ceil(cases * self._pooled.independence)
        recall = figure_of(Count(right=int(self._confusion[row, row]), cases=cases, patients=patients))
        return replace(recall, deviation=math.inf) if self.is_blurred and isinstance(recall, Share) else recall

    @property
    def balanced_accuracy(self) -> float | str:
        return self.accuracy if isinstance(self.accuracy, str) else balanced_accuracy(self._confusion) / 100

    @property
    def confusion(self) -> dict[str, list[Share]]:
        """For each true class, how many of its cases got each answer.

        The last answer is "unfamiliar", if the version `counts_unfamiliar`.
        """
        rows = zip(self.labels, self._confusion.tolist(), strict=True)
        return {label: [Share(count, sum(counts)) for count in counts] for label, counts in rows if any(counts)}


class PurgedResults:
    """What the accuracy grid still shows of a purged version."""

    def __init__(self, tombstone: Tombstone) -> None:
        self.domains = {domain: figure_of(score) for domain, score in tombstone.scores.items()}
        self.accuracy = figure_of(Score.pooled(tombstone.scores.values()))


@dataclass(frozen=True)
class ChangeRow:
    """`difference` is the change of accuracy as a share, or the reason why there is none."""

    title: str
    before: Figure
    after: Figure
    difference: float | str
    noise: float = 0


def change_rows(changes: Sequence[Change]) -> list[ChangeRow]:
    """A round's before and after."""
    return [_change_row(change) for change in (*changes, Change.pooled(changes)) if change]


def _change_row(change: Change) -> ChangeRow:
    after = figure_of(change.after)
    if change.points is None or after == TOO_FEW:
        return ChangeRow(change.domain, figure_of(change.before), after, change.note or TOO_FEW)
    return ChangeRow(change.domain, figure_of(change.before), after, change.points / 100, change.noise_points / 100)


def figure_of(score: Count | None) -> Figure:
    if score is None:
        return "\N{EN DASH}"
    return TOO_FEW if score.is_thin else Share(score.right, score.cases, score.deviation, score.patients)


def in_order(groups: Iterable[Iterable[str]]) -> list[str]:
    """Each name once, where it first appears."""
    return list(dict.fromkeys(name for group in groups for name in group))


def _accuracy(result: DomainResult) -> Figure:
    score = Score.of(result)
    return figure_of(score) if score else result.why_unscored


def _pool(manifest: Manifest, results: Iterable[DomainResult], labels: Sequence[Label]) -> tuple[list[str], np.ndarray]:
    """The labels that the model has or that a test case has, and the summed [true, answer] among them."""
    answers = np.zeros((len(labels), len(labels) + 1), int)
    for table in (each.answers for each in results if each.answers is not None):
        answers[: len(table), [*range(len(table)), -1]] += table
    tested = np.flatnonzero(answers.sum(axis=0)[:-1] + answers.sum(axis=1)).tolist()
    ids = sorted({support.label_id for support in manifest.trust.support}.union(tested))
    return [labels[place].name for place in ids], answers[np.ix_(ids, [*ids, len(labels)])]
