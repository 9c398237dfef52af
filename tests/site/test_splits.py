"""The split of a folder that gives none."""

import hashlib
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dataset.folders import HEADER, NAMES
from tests.site.hospital import real_summarise
from wardround_client.dataset.splits import Case, deal_splits
from wardround_client.history import history_of


def dealt(labels, share=0.2, earlier=None):
    cases = [Case(label, f"p{number}", "train", None, "", b"", b"") for number, label in labels]
    deal_splits(cases, [False] * len(cases), earlier or {}, share, by_hash=False)
    return cases


@given(st.lists(st.integers(0, 3), max_size=80), st.sampled_from([0, 0.1, 0.2, 0.5]), st.randoms())
def test_each_class_gives_its_share_and_keeps_enough_to_teach_and_later_ids_move_nobody(labels, share, random):
    rows = list(enumerate(labels))
    cases = dealt(rows, share)
    tested = Counter(case.label for case in cases if case.split == "test")
    for label, patients in Counter(labels).items():
        assert tested[label] == min(int(share * patients + 0.5), max(patients - 3, 0))
    earlier = rows[: len(rows) // 2]
    random.shuffle(earlier)
    assert all(case in cases for case in dealt(earlier, share))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), max_size=60), st.integers(0, 60))
def test_approved_patients_stay_whatever_comes_and_no_class_is_lost_to_the_test(rows, approved):
    earlier = {case.patient: case.split for case in dealt(rows[:approved])}
    assert earlier.items() <= {case.patient: case.split for case in dealt(rows, 0.4, earlier)}.items()
    cases = dealt(rows, 0.4)
    for label in {case.label for case in cases if case.split == "test"}:
        assert len({case.patient for case in cases if (case.label, case.split) == (label, "train")}) >= 3


def unsplit(hospital, patients):
    for patient in patients:
        hospital.data.add(NAMES[len(hospital.data.rows) % 2], patient, "", seed=500 + len(hospital.data.rows))
    for row in hospital.data.rows:
        row[3] = ""
    return hospital.data.save()


def in_test(hospital, **options):
    domain = hospital.data.open(history=history_of(hospital.state), **options)
    return {case.patient for case in domain.cases if case.split == "test"}


def by_hash(patients):
    return {each for each in patients if int.from_bytes(hashlib.sha256(each.encode()).digest()[:8]) < 0.2 * 2**64}


def test_an_approval_fixes_each_patients_side_for_the_rounds_and_for_later_rows(working):
    unsplit(working, [f"00{letter}" for letter in "abcdef"]).write("domain.toml", "test_share = 0.34")
    assert working.json("check", working.data.folder, "--study", "spots")["splits"]["test"] == 10
    working.add()
    working.approve()
    before = in_test(working)
    working.data.write("domain.toml", "test_share = 0.2")
    assert working.ask(real_summarise()) == "summary"
    unsplit(working, [f"0-{number}" for number in range(30)])
    after = in_test(working)
    assert before == {patient for patient in after if "-" not in patient}
    assert len(after) == 12


def test_a_domain_that_was_approved_with_its_split_by_hash_keeps_it(joined):
    unsplit(joined, [])
    patients = [row[2] for row in joined.data.rows]
    assert in_test(joined) != by_hash(patients)
    joined.add()
    joined.approve()
    with closing(sqlite3.connect(joined.state.root / "ledger.db")) as database:
        database.executescript("DROP TABLE splits; PRAGMA user_version = 2")
    unsplit(joined, [f"new-{number}" for number in range(20)])
    assert in_test(joined) == by_hash(row[2] for row in joined.data.rows)


def test_under_differential_privacy_no_patient_decides_on_another(joined):
    unsplit(joined, [])
    joined.add()
    joined.approve()
    assert in_test(joined, patients_per_class=0) == by_hash(row[2] for row in joined.data.rows)


@pytest.mark.parametrize("share", ["20", '"20%"', "true", "nan"])
def test_a_share_that_is_none_is_refused(joined, share):
    joined.data.save(HEADER[:3]).write("domain.toml", f"test_share = {share}")
    assert "test_share" in joined.run("check", joined.data.folder, status=2).text


def test_a_check_by_a_studys_name_uses_its_labels_and_sends_nothing(newcomer, coordinator):
    folder = newcomer.data.add("wart", "900", "train").save().folder
    assert "holds no site" in newcomer.run("check", folder, "--study", "spots", status=2).text
    newcomer.run("join", coordinator.invitation())
    sent = len(coordinator.received)
    assert 'no label "wart"' in newcomer.run("check", folder, "--study", "spots", status=2).text
    newcomer.run("check", folder, "--study", newcomer.data.study_file)
    assert len(coordinator.received) == sent


def test_patients_who_only_validated_are_dealt_afresh_to_teach(joined):
    folder = unsplit(joined, []).folder
    joined.run("add", folder, "--study", "spots", "--validate-only")
    joined.approve()
    assert {case["use"] for case in joined.json("cases", "--no-answers")["cases"]} == {"test"}
    assert len(in_test(joined)) == 4
