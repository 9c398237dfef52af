"""Whether a domain's labels say anything about its pictures, judged from its class means alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

# Labels dealt at random give an F of about 1, and seldom this much.
_CLEARLY_NOT_CHANCE = 4.0
# With less than this to expect, a true domain could not be told from a random one.
_MIN_EXPECTED_F = 5.0
_MIN_SHARE_OF_EXPECTED = 0.15


@dataclass(frozen=True)
class Separation:
    """Fisher's F is about 1 + `power` * the squared distance between classes, in units of their variance."""

    f: float
    power: float

    @classmethod
    def of(cls, counts: Tensor, means: Tensor, squared_length: float) -> Self:
        """`counts` is [labels] and `means` [labels, features], of embeddings that all have this `squared_length`."""
        cases, classes = int(counts.sum()), int(counts.count_nonzero())
        if classes < 2:
            return cls(f=1.0, power=0.0)
        shares, means = counts.double() / cases, means.double()
        between = float(shares @ (means - shares @ means).square().sum(dim=1))
        within = max(squared_length - float(shares @ means.square().sum(dim=1)), 1e-9)
        f = between / within * (cases - classes) / (classes - 1)
        return cls(f, power=cases * float(1 - shares @ shares) / (classes - 1))

    def expected_f(self, others: Sequence[Self]) -> float:
        """What F would be if the classes lay as far apart here as they do at the `others`."""
        power = sum(each.power for each in others)
        return 1 + self.power * sum(each.f - 1 for each in others) / power if power else 1.0

    def looks_random(self, others: Sequence[Self]) -> bool:
        expected = self.expected_f(others)
        least = min(_CLEARLY_NOT_CHANCE, 1 + _MIN_SHARE_OF_EXPECTED * (expected - 1))
        return expected >= _MIN_EXPECTED_F and self.f < least
