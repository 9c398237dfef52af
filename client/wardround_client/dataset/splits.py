"""A domain's cases, with each patient, and each image, on one side of the split."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from wardround.cases.rows import Split

TEST_SHARE = 0.2
ORDER: tuple[Split, ...] = ("train", "val", "test")


@dataclass(slots=True)
class Case:
    """What a round can use of one row."""

    label: int
    patient: str
    split: Split
    row: int | None
    path: str
    entry: bytes  # names its pixels in the cache
    content: bytes  # a SHA-256 of each input's pixels, end to end
    traits: tuple[str, ...] = ()  # its row's, or none in class folders

    @property
    def images(self) -> list[bytes]:
        return [self.content[start : start + 32] for start in range(0, len(self.content), 32)]


def split_by_hash(patient: str) -> Split:
    """Depends on the patient alone, so new rows move nobody."""
    digest = hashlib.sha256(patient.encode(errors="surrogateescape")).digest()
    return "test" if int.from_bytes(digest[:8]) < TEST_SHARE * 2**64 else "train"


def settle_splits(cases: Sequence[Case], given: Sequence[bool]) -> list[Case | None]:
    """Move each case whose split was not `given` to its person's side.

    A person's side is the earliest in ORDER that the folder gives them: the model may already have learnt
    from their training cases, so it is the test cases that must go. For a case that was given a later side,
    the result holds the case that it clashes with. Each case ends with its person's id.
    """
    people = _people(cases)
    anchors: dict[str, int] = {}
    for index, case in enumerate(cases):
        person = people.get(case.patient, case.patient)
        best = anchors.setdefault(person, index)
        if (not given[index], ORDER.index(case.split)) < (not given[best], ORDER.index(cases[best].split)):
            anchors[person] = index
    clashes: list[Case | None] = []
    for case, is_given in zip(cases, given, strict=True):
        anchor = cases[anchors[people.get(case.patient, case.patient)]]
        if not is_given:
            case.split = anchor.split
        clashes.append(anchor if case.split != anchor.split else None)
        case.patient = people.get(case.patient, case.patient)
    return clashes


def _people(cases: Sequence[Case]) -> dict[str, str]:
    """Patients who share an image are one person, who goes by the least of their ids."""
    parents: dict[str, str] = {}

    def root(patient: str) -> str:
        while patient in parents:
            parent = parents[patient]
            parents[patient] = parents.get(parent, parent)
            patient = parents[patient]
        return patient

    owners: dict[bytes, str] = {}
    for case in cases:
        for image in case.images:
            low, high = sorted((root(owners.setdefault(image, case.patient)), root(case.patient)))
            if low != high:
                parents[high] = low
    return {patient: root(patient) for patient in list(parents)}
