from hypothesis import given
from hypothesis import strategies as st

from wardround_client.consent.subtraction import Member, Release, fewest_exposed


def release(*classes, preprocessing="same", images="first scan"):
    members = [
        Member(str(label), f"{preprocessing} {images} {patient}", str(patient))
        for label, patients in enumerate(classes)
        for patient in patients
    ]
    return Release(str([preprocessing, images, *map(sorted, classes)]), "study", "name", preprocessing, members)


@given(st.sets(st.integers(0, 99), min_size=1, max_size=20), st.sampled_from(["same", "other"]))
def test_it_counts_the_patients_who_were_added_or_removed(changed, preprocessing):
    whole, part = set(range(100)), set(range(100)) - changed
    assert fewest_exposed(release(part, preprocessing=preprocessing), [release(whole)]) == len(changed)
    assert fewest_exposed(release(whole, preprocessing=preprocessing), [release(part)]) == len(changed)


def test_the_same_cases_and_unrelated_ones_expose_nobody():
    earlier = [release(range(6), range(6, 50))]
    assert fewest_exposed(release(range(6, 50), range(6)), earlier) is None
    assert fewest_exposed(release(range(100, 105)), earlier) is None
    assert fewest_exposed(release(range(7), images="second scan"), earlier) is None


def test_a_large_change_in_one_class_does_not_hide_a_small_one_in_another():
    earlier = [release(range(50), range(500, 550))]
    assert fewest_exposed(release(range(300), range(500, 550)), earlier) == 250
    assert fewest_exposed(release(range(300), range(500, 551)), earlier) == 1


def test_joining_or_splitting_domains_does_not_hide_a_patient():
    assert fewest_exposed(release(range(101)), [release(range(50)), release(range(50, 100))]) == 1
    assert fewest_exposed(release(range(50, 99)), [release(range(100)), release(range(50))]) == 1
