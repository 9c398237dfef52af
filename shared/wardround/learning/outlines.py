"""A protected curve, told by a few numbers: its height at one place, and how it rises from each knot to the next.

A patient moves all points of a curve together. Noise that hid that at every point would drown the curve.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Outline:
    """`knots` are places on the curve's grid, from its first to its last. The `anchor` is one of them.

    Rises that differ little between patients can be told with a `gain`, which lessens their noise as much.
    """

    knots: tuple[int, ...]
    anchor: int
    gain: float = 1

    def numbers(self, curves: Tensor) -> Tensor:
        """[..., points] to [..., knots]."""
        rises = curves[..., self.knots].diff()
        return torch.cat([curves[..., [self.anchor]], self.gain * rises], dim=-1)

    def curve(self, numbers: Tensor) -> Tensor:
        """[knots] to [points]: the curve that has these `numbers`, and is straight between the knots."""
        heights = numbers.cumsum(dim=0) / self.gain
        heights += numbers[0] - heights[self.knots.index(self.anchor)].clone()
        return torch.from_numpy(np.interp(range(self.knots[-1] + 1), self.knots, heights))
