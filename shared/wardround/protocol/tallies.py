"""The sums over a domain's patients from which thresholds are fitted and a version is evaluated."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wardround.protocol.base import Frozen, Text
from wardround.protocol.counts import MAX_CASES, Count

BINS = 256
# Bins are even in sigmoid(log-odds / this), so they tell apart probabilities from one in ten million to as near 1.
_LOG_ODDS_SCALE = 3


def _probability_at(places: np.ndarray) -> np.ndarray:
    return places**_LOG_ODDS_SCALE / (places**_LOG_ODDS_SCALE + (1 - places) ** _LOG_ODDS_SCALE)


# [BINS]: the least probability in each bin, and the one in its middle.
THRESHOLDS = _probability_at(np.arange(BINS) / BINS)
MIDDLES = _probability_at((np.arange(BINS) + 0.5) / BINS)

Size = Annotated[int, Field(ge=0, le=MAX_CASES)]


class Histogram(Frozen):
    """How many of some cases gave one class a probability in each bin. Empty bins are left out.

    One that `is_smoothed` was fitted to a few noisy sums. It is as certain as the exact one of `worth` patients.
    """

    cases: Size
    patients: PositiveInt
    worth: PositiveFloat
    counts: dict[Annotated[int, Field(ge=0, lt=BINS)], PositiveFloat]
    is_smoothed: bool = False

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if not self.worth <= self.patients <= self.cases or abs(sum(self.counts.values()) - self.cases) > 0.5:
            raise ValueError("a histogram must add up to its cases")
        return self

    @property
    def shares(self) -> np.ndarray:
        """[BINS], which add up to 1."""
        counts = np.bincount(list(self.counts), list(self.counts.values()), BINS)
        return counts / counts.sum()

    def mirrored(self) -> Self:
        """For the other of two classes."""
        return self.model_copy(update={"counts": {BINS - 1 - place: count for place, count in self.counts.items()}})


class Tally(Frozen):
    """Sums over some `test` cases, by label id. What is missing had no cases, or would expose its patients.

    `positives` are the cases of a class, and `negatives` all others. At the class's operating point, `flagged` counts
    the positives that were flagged, and `cleared` the negatives that were not.
    """

    right: Count | None = None
    positives: dict[NonNegativeInt, Histogram] = Field(default={})
    negatives: dict[NonNegativeInt, Histogram] = Field(default={})
    flagged: dict[NonNegativeInt, Count] = Field(default={})
    cleared: dict[NonNegativeInt, Count] = Field(default={})

    @property
    def counts(self) -> list[Count]:
        return [*filter(None, [self.right]), *self.flagged.values(), *self.cleared.values()]

    @property
    def histograms(self) -> list[Histogram]:
        return [*self.positives.values(), *self.negatives.values()]


class Gain(Frozen):
    """A version against the classifier that the domain could have made alone, on the same `test` cases.

    Both choose among the domain's own classes, so `beyond` cases of other classes are in neither count. `better` counts
    the cases that only the version gets right, and `worse` those that only the domain alone does.
    """

    better: Count
    worse: Count
    beyond: Size
    has_own_adapter: bool


class Group(Frozen):
    patients: Size
    cases: Size


class Cohort(Frozen):
    """Where a domain's rows went. `classes` counts the cases of all three groups by label id."""

    teaching: Group
    held_out: Group
    tested: Group
    left_out: Size
    classes: dict[NonNegativeInt, Size]


# By the name of a column, and then of a subgroup.
Subgroups = dict[Text, dict[Text, Tally]]
