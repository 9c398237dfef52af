"""A domain's cases, with each patient, and each image, on one side of the split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from natsort import natsorted

from wardround.cases.rows import Problem, Split
from wardround.protocol.study import MIN_PATIENTS_PER_CLASS

# A patient who was approved before splits were recorded has theirs by "hash".
EarlierSplit = Split | Literal["hash"]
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
    patient_id: str = ""  # as the sheet or the file has it
    traits: tuple[str, ...] = ()  # its row's, or none in class folders
    problem: Problem | None = None  # why it is not used

    @property
    def images(self) -> list[bytes]:
        return [self.content[start : start + 32] for start in range(0, len(self.content), 32)]


def split_by_hash(patient: str, test_share: float) -> Split:
    """Depends on the patient alone."""
    digest = hashlib.sha256(patient.encode(errors="surrogateescape")).digest()
    return "test" if int.from_bytes(digest[:8]) < test_share * 2**64 else "train"


def settle_splits(cases: Sequence[Case], given: Sequence[bool]) -> list[Case | None]:
    """Move each case whose split was not `given` to its person's side.

    A person's side is the earliest in ORDER that the folder gives them: the model may already have learnt
    from their training cases, so it is the test cases that must go. For a case that was given a later side,
    the result holds the case that it clashes with. Each case ends with its person's id.
    """
    people = people_of(cases)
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


def deal_splits(
    cases: Sequence[Case], given: Sequence[bool], earlier: Mapping[str, EarlierSplit], test_share: float, by_hash: bool
) -> None:
    """Puts `test_share` of each class in `test`, among the people whom the folder gives no split.

    Those with an `earlier` split keep it. The others are dealt in the order of their ids, so later ids move nobody.
    They keep the split that they were settled with, `by_hash`, on request and in a folder that has always done so.
    """
    fixed = {case.patient for case, is_given in zip(cases, given, strict=True) if is_given}
    cases_of: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        if case.patient not in fixed:
            cases_of[case.patient].append(case)
    by_hash = by_hash or any(earlier.get(patient) == "hash" for patient in cases_of)
    patients: Counter[int] = Counter()
    tested: Counter[int] = Counter()
    for patient in sorted(natsorted(sorted(cases_of)), key=lambda patient: patient not in earlier):
        labels = {case.label for case in cases_of[patient]}
        patients.update(labels)
        split = earlier.get(patient)
        if split == "hash" or (by_hash and not split):
            split = cases_of[patient][0].split
        elif not split:
            is_due = any(tested[label] + 0.5 <= test_share * patients[label] for label in labels)
            is_spared = all(patients[label] - tested[label] > MIN_PATIENTS_PER_CLASS for label in labels)
            split = "test" if is_due and is_spared else "train"
        tested.update(labels if split == "test" else ())
        for case in cases_of[patient]:
            case.split = split


def people_of(cases: Sequence[Case]) -> dict[str, str]:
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
