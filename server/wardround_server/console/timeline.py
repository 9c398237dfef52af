"""Lays out the share of unfamiliar inputs over time. Places are shares of the picture's width and height."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from wardround.protocol.views import DailyCounts

_TOPS = (0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True)
class Bar:
    day: date
    left: float
    predictions: int
    unfamiliar: int

    @property
    def share(self) -> float:
        return self.unfamiliar / self.predictions


class Timeline:
    def __init__(self, counts: Sequence[DailyCounts], last_day: date, days: int) -> None:
        self.counts, self.days = counts, days
        self.first_day, self.last_day = last_day - timedelta(days=days - 1), last_day
        by_day = defaultdict(list)
        for each in counts:
            by_day[each.day].append(each)
        self.bars = [self._bar(day, versions) for day, versions in by_day.items()]
        self.top = next(top for top in _TOPS if all(bar.share <= top for bar in self.bars))

    def _bar(self, day: date, versions: Sequence[DailyCounts]) -> Bar:
        return Bar(
            day=day,
            left=(day - self.first_day).days / self.days,
            predictions=sum(each.predictions for each in versions),
            unfamiliar=sum(each.unfamiliar for each in versions),
        )
