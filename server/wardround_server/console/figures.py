"""The numbers in a version's pictures. What is withheld is replaced here, so no template can let it slip."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from wardround.learning.accuracy import balanced_accuracy
from wardround.protocol.results import DomainResult, Manifest
from wardround_server.console.withholding import MIN_CASES, withheld_cells, withheld_classes

WITHHELD = "withheld"
NO_CASES = "no test cases"
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Share:
    right: int
    cases: int

    @classmethod
    def of(cls, confusion: np.ndarray) -> "Share":
        return cls(int(confusion.trace()), int(confusion.sum()))

    @property
    def value(self) -> float:
        return self.right / self.cases

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        centre = self.right + _Z**2 / 2
        reach = _Z * math.sqrt(self.right * (1 - self.value) + _Z**2 / 4)
        return max(0, (centre - reach) / (self.cases + _Z**2)), min(1, (centre + reach) / (self.cases + _Z**2))


# A figure, or the reason why there is none.
Figure = Share | str


class Results:
    """A domain with too few test cases is in no pooled figure either, or subtraction would show it."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.domains = {result.domain.id: _accuracy(result) for result in manifest.domains}
        shown = [result for result in manifest.domains if isinstance(self.domains[result.domain.id], Share)]
        self.gains = {each.domain.id: gain for each in shown if (gain := _gain(each))}
        self.leaves_domains_out = WITHHELD in self.domains.values()
        self.labels, self._confusion = _pool(manifest, shown)
        self._withheld = withheld_classes(self._confusion.sum(axis=1))
        nothing = WITHHELD if self.leaves_domains_out else NO_CASES
        self.accuracy: Figure = Share.of(self._confusion) if shown else nothing
        self.recalls = {label: self._recall(row) if shown else nothing for row, label in enumerate(self.labels)}

    def _recall(self, row: int) -> Figure:
        if self._withheld[row]:
            return WITHHELD
        cases = int(self._confusion[row].sum())
        return Share(int(self._confusion[row, row]), cases) if cases else NO_CASES

    @property
    def balanced_accuracy(self) -> float | str:
        """As the mean of the recalls, it would give those away that are withheld."""
        if isinstance(self.accuracy, str):
            return self.accuracy
        return WITHHELD if self._withheld.any() else balanced_accuracy(self._confusion) / 100

    @property
    def confusion(self) -> dict[str, list[Share | None]]:
        """For each true class, the share of its cases that got each label, or None where that is withheld."""
        rows = zip(self.labels, self._confusion.tolist(), withheld_cells(self._confusion), strict=True)
        return {
            label: [None if hide else Share(count, cases) for count, hide in zip(counts, hidden, strict=True)]
            for label, counts, hidden in rows
            if (cases := sum(counts))
        }


def in_order(groups: Iterable[Iterable[str]]) -> list[str]:
    """Each name once, where it first appears."""
    return list(dict.fromkeys(name for group in groups for name in group))


def _accuracy(result: DomainResult) -> Figure:
    if result.confusion is None:
        return "private" if result.epsilon else "did not report"
    share = Share.of(np.array(result.confusion))
    if share.cases < MIN_CASES:
        return WITHHELD if share.cases else NO_CASES
    return share


def _gain(result: DomainResult) -> tuple[Share, Share] | None:
    """Alone, and with the study's model."""
    together = Share.of(np.array(result.confusion))
    return None if result.right_alone is None else (Share(result.right_alone, together.cases), together)


def _pool(manifest: Manifest, results: Iterable[DomainResult]) -> tuple[list[str], np.ndarray]:
    """The labels that the model has or that a test case has, and the summed [true, predicted] among them."""
    labels = manifest.study.labels
    confusion = sum((np.array(each.confusion) for each in results), np.zeros((len(labels), len(labels)), int))
    tested = np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1)).tolist()
    ids = sorted({support.label_id for support in manifest.trust.support}.union(tested))
    return [labels[place].name for place in ids], confusion[np.ix_(ids, ids)]
