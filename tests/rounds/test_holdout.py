from collections import Counter, namedtuple

from hypothesis import given
from hypothesis import strategies as st

from wardround_client.work.holdout import split_cases

Case = namedtuple("Case", "label patient split")


def patients_of(cases, split):
    return {cases[index].patient for index in split_cases(cases)[split]}


@given(st.lists(st.integers(3, 9), min_size=20, max_size=30), st.text(max_size=3))
def test_held_out_patients_are_apart_and_never_take_a_class_below_three(sizes, prefix):
    cases = 2 * [Case(label, f"{prefix}{label}-{n}", "train") for label, size in enumerate(sizes) for n in range(size)]
    splits = split_cases(cases)
    assert sorted(splits["train"] + splits["val"]) == list(range(len(cases)))
    assert not patients_of(cases, "train") & patients_of(cases, "val")
    assert min(Counter(case.label for case in {cases[index] for index in splits["train"]}).values()) >= 3


def test_the_share_stays_when_rows_are_added():
    cases = [Case(n % 2, str(n), "train") for n in range(800)]
    held_out = patients_of(cases[:400], "val")
    assert 35 < len(held_out) < 65
    assert held_out == {patient for patient in patients_of(cases, "val") if int(patient) < 400}


def test_val_rows_are_used_when_there_are_ten_patients_and_train_otherwise():
    cases = [Case(0, str(n), "val" if n < 10 else "train" if n < 300 else "test") for n in range(310)]
    assert split_cases(cases) == {"val": [*range(10)], "train": [*range(10, 300)], "test": [*range(300, 310)]}
    assert split_cases(cases[1:])["val"] == []
