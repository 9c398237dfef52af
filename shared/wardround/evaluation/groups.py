"""Sorts cases into groups by a column of their sheet."""

from collections.abc import Sequence

import numpy as np
from natsort import natsorted

from wardround.errors import InputError
from wardround.protocol.labels import label_key
from wardround.protocol.subgroups import OTHER, Grouping, number_in

MAX_GROUPS = 100
_MAX_PLAIN_NUMBERS = 12


def in_groups(column: str, cells: Sequence[str], grouping: Grouping | None = None) -> dict[str, np.ndarray]:
    """Which of the `cells` [cases] each group has: by the study's own `grouping`, or else one for each value.

    A column of many numbers, such as age, is cut into thirds.
    """
    grouping = grouping or _in_thirds(column, cells)
    if grouping:
        order = list(grouping.names)
        names = [order[grouping.place(cell)] for cell in cells]
    else:
        spellings = {label_key(cell): cell for cell in reversed(cells)}
        names = [spellings[label_key(cell)] or OTHER for cell in cells]
        order = [*natsorted(set(names) - {OTHER}), OTHER]
    if len(order) > MAX_GROUPS + 1:
        cause = f'The column "{column}" has {len(order) - 1:,} different values, and at most {MAX_GROUPS} make groups.'
        raise InputError("too_many_groups", cause, "Name a column such as sex, age or scanner.")
    found = np.array(names, dtype=object)
    return {name: found == name for name in order if name in names}


def _in_thirds(column: str, cells: Sequence[str]) -> Grouping | None:
    """A few cells such as ">89" among the numbers do not make it a column of text."""
    numbers = np.array([number_in(cell) for cell in cells if cell])
    finite = numbers[np.isfinite(numbers)]
    if len(np.unique(finite)) <= _MAX_PLAIN_NUMBERS or len(finite) < 0.9 * len(numbers):
        return None
    cuts = np.quantile(finite, [1 / 3, 2 / 3], method="higher")
    return Grouping(column=column[:64], cuts=sorted({float(f"{cut:g}") for cut in cuts}))
