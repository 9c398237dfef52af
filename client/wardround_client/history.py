"""Which patients a site has approved before, and on which side of the split. It knows them only by keyed hashes."""

from collections.abc import Iterable, Sequence
from functools import partial

from wardround_client.dataset.history import NO_HISTORY, History
from wardround_client.dataset.splits import Case, EarlierSplit, people_of
from wardround_client.state import Addition, Offered, SiteState

_MARK_DIGITS = 16


def patient_marks(site: SiteState, patients: Iterable[str]) -> list[str]:
    return [mark[:_MARK_DIGITS] for mark in site.keyed(*patients)]


def image_marks(site: SiteState, cases: Iterable[Case]) -> list[str]:
    return [mark[:_MARK_DIGITS] for mark in site.keyed(*(case.content.hex() for case in cases))]


def history_of(site: SiteState, offered: Offered | None = None) -> History:
    """For reading the folder of an offer, or any other folder at the site."""
    if not site.has_joined():
        return NO_HISTORY
    addition = offered.addition if offered else None
    return History(partial(_earlier_splits, site), partial(_is_among, site, addition) if addition else None)


def only_new_patients(site: SiteState) -> History:
    """For reading a folder as a new addition."""
    return History(partial(_earlier_splits, site), partial(_is_new, site))


def _earlier_splits(site: SiteState, patients: Sequence[str]) -> dict[str, EarlierSplit]:
    with site.ledger() as ledger:
        recorded = ledger.splits()
    marks = zip(patients, patient_marks(site, patients), strict=True)
    return {patient: recorded[mark] for patient, mark in marks if mark in recorded}


def _is_among(site: SiteState, addition: Addition, cases: Sequence[Case]) -> list[bool]:
    images = set(addition.images)
    return [mark in images for mark in image_marks(site, cases)]


def _is_new(site: SiteState, cases: Sequence[Case]) -> list[bool]:
    """One known image or id rules out all of a person's cases, in whichever study, and withdrawn or not."""
    with site.ledger() as ledger:
        members = [member for release in ledger.releases() for member in release.members]
        tested = {mark for mark, split in ledger.splits().items() if split == "test"}
    known_images = {member.image for member in members}
    known_patients = {member.patient for member in members} | tested
    people = people_of(cases)
    persons = [people.get(case.patient, case.patient) for case in cases]
    images = image_marks(site, cases)
    patients = patient_marks(site, (case.patient for case in cases))
    known = {
        person
        for person, image, patient in zip(persons, images, patients, strict=True)
        if image in known_images or patient in known_patients
    }
    return [person not in known for person in persons]
