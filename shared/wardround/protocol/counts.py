"""A count of right answers, and the one rule for counts that are too thin to make a figure of."""

import math
from collections.abc import Iterable
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from wardround.evaluation.intervals import Estimate, share
from wardround.protocol.base import Frozen

# A domain, class or subgroup with fewer test cases gets no figure of its own. It still counts in every total.
MIN_CASES = 5
MAX_CASES = 1_000_000
TOO_FEW = "too few cases"


class Rate(Estimate):
    """The share that is `right` of some `cases`, with its 95% interval."""

    right: int
    cases: int
    has_noise: bool = Field(description="A site added noise to `right`. The interval allows for it.")


class Count(Frozen):
    """How many of some `test` cases were answered rightly. An unfamiliar one counts as wrong."""

    right: NonNegativeInt
    cases: PositiveInt
    deviation: float = Field(
        default=0, ge=0, le=MAX_CASES, description="Of the noise that protects the patients in `right`"
    )
    patients: PositiveInt | None = Field(
        default=None, exclude_if=lambda patients: patients is None, description="Versions before format 3 do not say"
    )

    @model_validator(mode="after")
    def _fits_its_cases(self) -> Self:
        if max(self.right, self.patients or 0) > self.cases:
            raise ValueError("a count cannot exceed its cases")
        return self

    @classmethod
    def pooled(cls, counts: Iterable[Self | None]) -> Self | None:
        parts = [count for count in counts if count]
        if not parts:
            return None
        patients = [part.patients for part in parts if part.patients]
        return cls(
            right=sum(part.right for part in parts),
            cases=sum(part.cases for part in parts),
            deviation=math.hypot(*(part.deviation for part in parts)),
            patients=sum(patients) if len(patients) == len(parts) else None,
        )

    @property
    def share(self) -> float:
        return self.right / self.cases

    @property
    def is_thin(self) -> bool:
        return self.cases < MIN_CASES

    @property
    def independence(self) -> float:
        """What one case is worth, if all of a patient's cases say no more than one would."""
        return (self.patients or self.cases) / self.cases

    @property
    def rate(self) -> Rate | None:
        """None for a thin count."""
        worth = self.independence
        estimate = share(worth * self.right, worth * self.cases, worth * self.deviation)
        if self.is_thin or estimate is None:
            return None
        return Rate(**dict(estimate), right=self.right, cases=self.cases, has_noise=bool(self.deviation))

    def __str__(self) -> str:
        if self.is_thin:
            return f"{TOO_FEW} ({self.cases})"
        if self.deviation:
            return f"about {self.share:.1%} of {self.cases} (noise: {100 * self.deviation / self.cases:.1f} points)"
        return f"{self.share:.1%} of {self.cases}"
