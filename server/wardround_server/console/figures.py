"""The numbers in a version's pictures. What is withheld is replaced here, so no template can let it slip."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from wardround.learning.accuracy import balanced_accuracy
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.views import Change, Score, Tombstone

# Fewer cases than this could point to a patient.
MIN_CASES = 5
WITHHELD = "withheld"
NO_CASES = "no test cases"
NO_RESULTS = "no results"
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Share:
    """`deviation` is that of the noise on `right`. It is infinite where the site does not say how much there is."""

    right: int
    cases: int
    deviation: float = 0

    @property
    def value(self) -> float:
        return self.right / self.cases

    @property
    def interval(self) -> tuple[float, float] | None:
        """Wilson's, at 95%, widened by the noise."""
        if math.isinf(self.deviation):
            return None
        centre = self.right + _Z**2 / 2
        reach = _Z * math.sqrt(self.right * (1 - self.value) + self.deviation**2 + _Z**2 / 4)
        return max(0, (centre - reach) / (self.cases + _Z**2)), min(1, (centre + reach) / (self.cases + _Z**2))


# A figure, or the reason why there is none.
Figure = Share | str


class Results:
    """A domain with too few test cases is in no pooled figure either, or subtraction would show it."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.domains = {result.domain.id: _accuracy(result) for result in manifest.domains}
        shown = [result for result in manifest.domains if isinstance(self.domains[result.domain.id], Share)]
        gains = {each.domain.id: _gain(each) for each in shown}
        self.gains = {domain: gain for domain, gain in gains.items() if gain}
        self.leaves_domains_out = WITHHELD in self.domains.values()
        self.labels, answers = _pool(manifest, shown)
        self.counts_unfamiliar = any(result.unfamiliar for result in shown)
        self._confusion = answers if self.counts_unfamiliar else answers[:, :-1]
        self._withheld = withheld_classes(self._confusion.sum(axis=1))
        self.is_blurred = any(result.blurred for result in shown)
        nothing = WITHHELD if self.leaves_domains_out else NO_RESULTS
        pooled = Score.pooled(filter(None, map(Score.of, shown)))
        self.accuracy: Figure = figure_of(pooled) if pooled else nothing
        self.recalls = {label: self._recall(row) if shown else nothing for row, label in enumerate(self.labels)}

    def _recall(self, row: int) -> Figure:
        if self._withheld[row]:
            return WITHHELD
        cases = int(self._confusion[row].sum())
        deviation = math.inf if self.is_blurred else 0
        return Share(int(self._confusion[row, row]), cases, deviation) if cases else NO_CASES

    @property
    def balanced_accuracy(self) -> float | str:
        """As the mean of the recalls, it would give those away that are withheld."""
        if isinstance(self.accuracy, str):
            return self.accuracy
        return WITHHELD if self._withheld.any() else balanced_accuracy(self._confusion) / 100

    @property
    def confusion(self) -> dict[str, list[Share | None]]:
        """For each true class, the share of its cases that got each answer, or None where that is withheld.

        The last answer is "unfamiliar", if the version `counts_unfamiliar`.
        """
        rows = zip(self.labels, self._confusion.tolist(), withheld_cells(self._confusion), strict=True)
        return {
            label: [None if hide else Share(count, sum(counts)) for count, hide in zip(counts, hidden, strict=True)]
            for label, counts, hidden in rows
            if any(counts)
        }


class PurgedResults:
    """What the accuracy grid still shows of a purged version."""

    def __init__(self, tombstone: Tombstone) -> None:
        shown = {domain: score for domain, score in tombstone.scores.items() if score.cases >= MIN_CASES}
        self.domains = {domain: figure_of(score) for domain, score in tombstone.scores.items()}
        self.accuracy = figure_of(Score.pooled(shown.values())) if shown else WITHHELD


@dataclass(frozen=True)
class ChangeRow:
    """`difference` is the change of accuracy as a share, or the reason why there is none."""

    title: str
    before: Figure
    after: Figure
    difference: float | str
    noise: float = 0


def change_rows(changes: Sequence[Change]) -> list[ChangeRow]:
    """A round's before and after. A domain that is withheld is not in the pooled row either."""
    shown = [change for change in changes if change.after and change.after.cases >= MIN_CASES]
    return [_change_row(change) for change in (*changes, Change.pooled(shown)) if change]


def _change_row(change: Change) -> ChangeRow:
    after = figure_of(change.after)
    if change.points is None or after == WITHHELD:
        return ChangeRow(change.domain, figure_of(change.before), after, change.note or WITHHELD)
    return ChangeRow(change.domain, figure_of(change.before), after, change.points / 100, change.noise_points / 100)


def figure_of(score: Score | None) -> Figure:
    if score is None:
        return "\N{EN DASH}"
    return Share(score.right, score.cases, score.deviation) if score.cases >= MIN_CASES else WITHHELD


def in_order(groups: Iterable[Iterable[str]]) -> list[str]:
    """Each name once, where it first appears."""
    return list(dict.fromkeys(name for group in groups for name in group))


def _accuracy(result: DomainResult) -> Figure:
    score = Score.of(result)
    return figure_of(score) if score else result.why_unscored


def _gain(result: DomainResult) -> tuple[Share, Share] | None:
    """Alone, and with the study's model."""
    together = _accuracy(result)
    if result.right_alone is None or isinstance(together, str):
        return None
    return Share(result.right_alone, together.cases), together


def _pool(manifest: Manifest, results: Iterable[DomainResult]) -> tuple[list[str], np.ndarray]:
    """The labels that the model has or that a test case has, and the summed [true, answer] among them."""
    labels = manifest.study.labels
    tables = (each.answers for each in results if each.answers is not None)
    answers = sum(tables, np.zeros((len(labels), len(labels) + 1), int))
    tested = np.flatnonzero(answers.sum(axis=0)[:-1] + answers.sum(axis=1)).tolist()
    ids = sorted({support.label_id for support in manifest.trust.support}.union(tested))
    return [labels[place].name for place in ids], answers[np.ix_(ids, [*ids, len(labels)])]


def withheld_classes(cases: np.ndarray) -> np.ndarray:
    """[classes] to a mask. The total would give a lone thin class away, so the next smallest go with it, until
    at least two classes and `MIN_CASES` cases are withheld.
    """
    withheld = _is_thin(cases)
    for place in np.argsort(cases, kind="stable"):
        if withheld.any() and cases[place] and (withheld.sum() < 2 or cases[withheld].sum() < MIN_CASES):
            withheld[place] = True
    return withheld


def withheld_cells(confusion: np.ndarray) -> np.ndarray:
    """[true, predicted] to a mask. A class's recall tells how many of its cases went wrong, so a lone thin cell
    takes the smallest other mistake of its row with it, even if that is zero.
    """
    is_mistake = ~np.eye(len(confusion), confusion.shape[1], dtype=bool)
    withheld = _is_thin(confusion) & is_mistake
    for true in np.flatnonzero(withheld.sum(axis=1) == 1):
        others = np.flatnonzero(is_mistake[true] & ~withheld[true])
        if len(others):
            withheld[true, others[confusion[true, others].argmin()]] = True
    withheld[withheld_classes(confusion.sum(axis=1))] = True
    return withheld


def _is_thin(counts: np.ndarray) -> np.ndarray:
    return (counts > 0) & (counts < MIN_CASES)
