"""Finds the few patients whom a new release would expose, once earlier releases are subtracted from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from wardround.cases.rows import Split


class Member(NamedTuple):
    """A case, by keyed hashes. Its `group` is the cases that it is summed with: a class, or a split."""

    group: str
    image: str
    patient: str


@dataclass(frozen=True)
class Release:
    """A domain as it was approved. Images can be compared only under the same `preprocessing`.

    A release with noise has an `account`. Releases with the same one repeat each other. One from a ledger of
    format 1 has its digest for an account.
    """

    digest: str
    study: str
    name: str
    preprocessing: str
    members: Sequence[Member]
    epsilon: float | None = None
    account: str | None = None
    # The side of each patient in its folder, used or not, until the ledger has them.
    splits: Mapping[str, Split] = field(default_factory=dict, compare=False)

    def teaching(self) -> "Release":
        """Without its `test` rows."""
        return replace(self, members=[member for member in self.members if member.group != "test"])

    def shares_cases_with(self, other: "Release") -> bool:
        by_image = self.preprocessing == other.preprocessing
        return not _keys(self, by_image).isdisjoint(_keys(other, by_image))

    def shares_patients_with(self, other: "Release") -> bool:
        return any(not _keys(self, by_image).isdisjoint(_keys(other, by_image)) for by_image in (True, False))


def fewest_exposed(new: Release, earlier: Sequence[Release]) -> int | None:
    """The size of the smallest set of patients that `new` sets apart from the rest, if it sets any apart."""
    if any(each.digest == new.digest for each in earlier):
        return None
    alike = [each for each in earlier if each.preprocessing == new.preprocessing]
    unlike = [each for each in earlier if each.preprocessing != new.preprocessing]
    return min([*_cuts(new, alike, by_image=True), *_cuts(new, unlike, by_image=False)], default=None)


def _cuts(new: Release, earlier: Sequence[Release], by_image: bool) -> Iterable[int]:
    """Patients in each new cell of the Venn diagram of all groups.

    Sums and differences of groups can isolate whole cells and no less, so this also finds a domain that is sent
    again in parts, or joined with another.
    """
    before, after = _groups_of(earlier, by_image), _groups_of([new], by_image)
    patient_of = {_key(member, by_image): member.patient for each in (*earlier, new) for member in each.members}
    cells: dict[tuple[frozenset[str], frozenset[str]], set[str]] = defaultdict(set)
    for key, patient in patient_of.items():
        cells[frozenset(before.get(key, ())), frozenset(after.get(key, ()))].add(patient)
    parts = Counter(old for old, _ in cells)
    mixed = {group for old, groups in cells if old for group in groups}
    return [
        len(patients)
        for (old, groups), patients in cells.items()
        if (parts[old] > 1 if old else not mixed.isdisjoint(groups))
    ]


def _groups_of(releases: Iterable[Release], by_image: bool) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for release in releases:
        for member in release.members:
            groups[_key(member, by_image)].add(f"{release.digest} {member.group}")
    return groups


def _keys(release: Release, by_image: bool) -> set[str]:
    return {_key(member, by_image) for member in release.members}


def _key(member: Member, by_image: bool) -> str:
    return member.image if by_image else member.patient
