"""Which cases a site's buffer holds. It is a choice of indices: no picture is copied, and none leaves."""

import torch
from torch import Tensor


def choose_exemplars(labels: Tensor, ranks: Tensor, capacity: int) -> Tensor:
    """Indices into `labels` [cases]: an equal share of `capacity` for each class, lowest `ranks` [cases] first.

    A smaller share is a part of a larger one, so a case that has left the buffer never returns.
    """
    classes, order = labels.unique(), ranks.argsort(stable=True)
    share = capacity // max(len(classes), 1)
    return torch.cat([order[:0], *(order[labels[order] == label][:share] for label in classes)])


def rank_cases(labels: Tensor, patients: Tensor, draws: Tensor) -> Tensor:
    """[cases], in the order of `draws` from 0 to 1, except that no patient has a second turn in a class before all
    have had one.
    """
    ranks, turns = draws.double().clone(), dict[tuple[int, int], int]()
    groups = list(zip(labels.tolist(), patients.tolist(), strict=True))
    for index in draws.argsort(stable=True).tolist():
        turns[groups[index]] = turn = turns.get(groups[index], -1) + 1
        ranks[index] += turn
    return ranks
