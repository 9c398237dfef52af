"""Which counts a picture leaves out: those of so few cases that they could point to a patient."""

import numpy as np

MIN_CASES = 5


def withheld_classes(cases: np.ndarray) -> np.ndarray:
    """[classes] to a mask. The total would give a lone thin class away, so the next smallest go with it, until
    at least two classes and `MIN_CASES` cases are withheld.
    """
    withheld = _is_thin(cases)
    for place in np.argsort(cases, kind="stable"):
        if withheld.any() and cases[place] and (withheld.sum() < 2 or cases[withheld].sum() < MIN_CASES):
            withheld[place] = True
    return withheld


def withheld_cells(confusion: np.ndarray) -> np.ndarray:
    """[true, predicted] to a mask. A class's recall tells how many of its cases went wrong, so a lone thin cell
    takes the smallest other mistake of its row with it, even if that is zero.
    """
    is_mistake = ~np.eye(len(confusion), dtype=bool)
    withheld = _is_thin(confusion) & is_mistake
    for true in np.flatnonzero(withheld.sum(axis=1) == 1):
        if len(others := np.flatnonzero(is_mistake[true] & ~withheld[true])):
            withheld[true, others[confusion[true, others].argmin()]] = True
    withheld[withheld_classes(confusion.sum(axis=1))] = True
    return withheld


def _is_thin(counts: np.ndarray) -> np.ndarray:
    return (counts > 0) & (counts < MIN_CASES)
