"""Class means as format 1 stored them, in a model version's contributions and in a site's ledger."""

import numpy as np

from wardround.protocol.base import Frozen
from wardround.protocol.replies import Summary
from wardround.protocol.wire import Array

_USUAL_VARIANCE_SHARE = 0.22
_LEAST_SPREAD = 1e-6


class Noise(Frozen):
    epsilon: float
    delta: float
    deviation: float


class Means(Frozen):
    step: str
    counts: Array
    means: Array
    left_out: int
    noise: Noise | None = None

    def to_summary(self, parts: int, patients: np.ndarray | None = None) -> Summary:
        """Every embedding has a squared length of `parts`, so exact means give the variance."""
        shares = self.counts / max(self.counts.sum(), 1)
        within = parts - float(shares @ np.square(self.means).sum(axis=1))
        deviation = self.noise.deviation if self.noise else 0
        return Summary(
            policy="standard" if self.noise else "trusting",
            epsilon=self.noise.epsilon if self.noise else None,
            patients=self.counts if patients is None else patients,
            cases=self.counts,
            means=self.means,
            deviations=(deviation * (self.counts > 0) / self.counts.clip(min=1)).astype(np.float32),
            axes=self.means[:0],
            within=_USUAL_VARIANCE_SHARE * parts if self.noise else max(within, _LEAST_SPREAD),
            left_out=self.left_out,
        )
