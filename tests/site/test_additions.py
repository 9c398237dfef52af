"""`site add DIR --to DOMAIN`."""

import pytest

from tests.dataset.folders import HEADER, NAMES, Site
from tests.site.hospital import real_summarise


@pytest.fixture
def corrected(tmp_path):
    (tmp_path / "corrected").mkdir()
    return with_new(Site(tmp_path / "corrected"), 12)


def with_new(folder, patients):
    for _ in range(patients):
        number = len(folder.rows)
        folder.add(NAMES[number % 2], f"new-{number}", "", seed=1000 + number)
    return folder


def add(hospital, folder, status=0, to="site", header=HEADER):
    return hospital.run("add", folder.save(header).folder, "--study", "spots", "--to", to, status=status).text


def patients_by_release(hospital):
    with hospital.state.ledger() as ledger:
        return {release.name: {member.patient for member in release.members} for release in ledger.releases()}


def test_no_patient_is_in_two_releases_and_the_first_one_stands(working, corrected):
    working.approve()
    means = working.answer(real_summarise()).means
    corrected.add(NAMES[1], "000", "", seed=0)  # a new label for an image that taught
    corrected.add(NAMES[1], "001", "", seed=77)  # a new image of a patient who taught
    corrected.add(NAMES[1], "023", "", seed=78)  # and of a test patient
    corrected.add(NAMES[0], "alias", "", seed=2).add(NAMES[0], "alias", "", seed=79)  # known by one image
    assert "5 case(s), such as row 14, are not in this addition" in add(working, corrected)
    assert working.ask(real_summarise(), name="site-2") == "not_approved"
    working.approve()
    added = working.answer(real_summarise(), name="site-2")
    assert (added.patients.tolist(), added.left_out) == ([6, 6], 0)
    assert added.deviations.all()

    add(working, with_new(corrected, 10))
    working.approve()
    working.restart()
    assert working.answer(real_summarise(), name="site-3").patients.tolist() == [5, 5]
    assert (working.answer(real_summarise(), name="site-2").means == added.means).all()
    assert (working.answer(real_summarise()).means == means).all()
    releases = patients_by_release(working)
    assert [len(each) for each in releases.values()] == [24, 12, 10]
    assert len(set().union(*releases.values())) == 46
    assert not any(offered.terms.approval.accepted for offered in working.state.offers())

    working.run("withdraw", "--name", "site", "--yes")
    assert working.state.offers() == []


def test_an_addition_starts_from_its_domains_policy_and_a_repeat_replaces_it(offered, corrected):
    offered.approve("--policy", "trusting")
    add(offered, corrected)
    add(offered, with_new(corrected, 2), to="site-2")
    offered.approve()
    added = offered.state.offered("spots", "site-2").terms
    assert (len(offered.state.offers()), added.policy.level, added.classes) == (2, "trusting", {0: 7, 1: 7})


def test_two_additions_of_the_same_patients_cannot_both_be_approved(approved, corrected, tmp_path):
    (tmp_path / "copy").mkdir()
    add(approved, corrected)
    add(approved, with_new(Site(tmp_path / "copy"), 14))
    assert "is held" in approved.approve(status=2).text
    assert len(patients_by_release(approved)) == 2


def test_what_could_expose_a_patient_is_refused_and_nothing_is_offered(offered, corrected):
    assert "no approved domain site" in add(offered, corrected, status=2)
    offered.approve()
    sent = len(offered.coordinator.received)
    assert "no approved domain ../x" in add(offered, corrected, status=2, to="../x")
    assert "a folder of their own" in add(offered, offered.data, status=2)
    assert "have no patient id" in add(offered, corrected, status=2, header=HEADER[:2])
    del corrected.rows[9:]
    assert "has 9 new patients who can teach, and needs 10" in add(offered, corrected, status=2)
    assert (len(offered.state.offers()), len(offered.coordinator.received)) == (1, sent)
