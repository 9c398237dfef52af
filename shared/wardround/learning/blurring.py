"""Counts of right and wrong answers that do not say whose they are."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wardround.learning.exposure import COVER, NoisySum, SecretNoise


def count_exposure(count: int, patients: int, variance: float = 0) -> float:
    """The mean exposure from saying, with noise of this `variance`, that `count` of the `patients` are of some kind."""
    spread = count / patients * (1 - count / patients)
    return spread / (COVER * patients * spread + variance) if spread else 0.0


def noisy_count(count: int, patients: int, allowance: float, noise: SecretNoise) -> NoisySum:
    """`count` as it is where `allowance` covers that, and else with noise, as a whole number.

    The noise and the cost are those of an even split. Both can be read from what is sent, so they must not tell the
    count.
    """
    deviation, exposure = count_noise(patients, allowance) if 0 < count < patients else (0, 0)
    return NoisySum((count + deviation * noise.normal(1)).round().clamp(0, patients), deviation, exposure)


def count_noise(patients: float, allowance: float) -> tuple[float, float]:
    """The deviation that keeps a count of evenly split `patients` within `allowance`, and what it then costs them."""
    variance = max(1 / allowance - COVER * patients, 0) / 4
    return math.sqrt(variance), min(allowance, 1 / (COVER * patients))


def whole_table(noisy: Tensor, deviations: Tensor, cases: Tensor, right: int, unlearnt: Sequence[int] = ()) -> Tensor:
    """Whole counts [labels, answers] near `noisy`, whose rows add up to `cases` [labels] and diagonal to `right`.

    A row is trusted as far as its noise, of these `deviations` [labels], is small beside its sampling error. No
    case is given one of the `unlearnt` labels.
    """
    trust = cases / (cases + 4 * deviations**2).clamp(min=1)
    usual = cases * right / cases.sum()
    likely = torch.minimum(usual + trust * (noisy.diagonal() - usual), cases).clamp(min=0)
    never = torch.tensor(unlearnt, dtype=torch.long)
    could_be_right = cases.index_fill(0, never, 0)
    diagonal = _shared_out(min(right, int(could_be_right.sum())), likely, room=could_be_right)
    table = torch.zeros(noisy.shape, dtype=torch.long)
    for label in cases.nonzero().flatten().tolist():
        wrong = int(cases[label] - diagonal[label])
        room = torch.full((noisy.shape[1],), wrong).index_fill(0, torch.tensor([label, *unlearnt]), 0)
        # Noise alone must not make cases seem unfamiliar.
        likely = noisy[label].clone()
        likely[-1] -= 2 * deviations[label]
        table[label] = _shared_out(wrong, likely, room)
        table[label, label] = diagonal[label]
    return table


def _shared_out(total: int, wanted: Tensor, room: Tensor) -> Tensor:
    """The whole numbers nearest to `wanted` that add up to `total`, none over its `room`."""
    places = torch.arange(len(room)).repeat_interleave(room)
    already = torch.arange(len(places)) - (room.cumsum(dim=0) - room)[places]
    return places[(wanted[places] - already).topk(total).indices].bincount(minlength=len(room))
