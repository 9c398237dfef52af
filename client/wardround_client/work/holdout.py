"""Which of a domain's cases teach the model, which judge a round, and which only report on it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Protocol

from wardround.protocol.study import MIN_PATIENTS_PER_CLASS

HELD_OUT_SHARE = 1 / 8
MIN_HELD_OUT_PATIENTS = 10


class LabelledCase(Protocol):
    @property
    def label(self) -> int: ...
    @property
    def patient(self) -> str: ...
    @property
    def split(self) -> str: ...


def split_cases(
    cases: Sequence[LabelledCase], patients_per_class: int = MIN_PATIENTS_PER_CLASS
) -> dict[str, list[int]]:
    """Indices by split. With no `val` rows, a stable share of the training patients stands in for them.

    `val` is empty when it would be too few patients to report on; they then train instead.
    """
    learning = [index for index, case in enumerate(cases) if case.split != "test"]
    given = {case.patient for case in cases if case.split == "val"}
    held_out = given or _share([cases[i] for i in learning], patients_per_class)
    if len(held_out) < MIN_HELD_OUT_PATIENTS:
        held_out = set()
    return {
        "train": [index for index in learning if cases[index].patient not in held_out],
        "val": [index for index in learning if cases[index].patient in held_out],
        "test": [index for index, case in enumerate(cases) if case.split == "test"],
    }


def patients_by_class(cases: Sequence[LabelledCase], indices: Sequence[int], names: Sequence[str]) -> dict[str, int]:
    """How many patients the cases at these `indices` have in each class, by its name in `names`."""
    pairs = {(cases[index].label, cases[index].patient) for index in indices}
    return {names[label]: count for label, count in sorted(Counter(label for label, _ in pairs).items())}


def _share(cases: Sequence[LabelledCase], patients_per_class: int) -> set[str]:
    labels_of: dict[str, set[int]] = defaultdict(set)
    for case in cases:
        labels_of[case.patient].add(case.label)
    patients_left = Counter(label for labels in labels_of.values() for label in labels)
    held_out = set()
    for draw, patient in sorted((_draw(patient), patient) for patient in labels_of):
        spared = all(patients_left[label] > patients_per_class for label in labels_of[patient])
        if draw < HELD_OUT_SHARE and spared:
            held_out.add(patient)
            patients_left.subtract(labels_of[patient])
    return held_out


def _draw(patient: str) -> float:
    return int.from_bytes(hashlib.sha256(f"held out {patient}".encode()).digest()[:8]) / 2**64
