"""What a round gets: cases, splits, digest and cached pixels."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.dataset.folders import NAMES, STUDY, Site, kinds, write_image
from wardround.errors import Cancelled, InputError
from wardround_client.dataset import loader
from wardround_client.dataset.domain import label_names


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that were decoded."""
    names, prepare = [], loader.prepare_case

    def watched(study, sources, *others):
        names.append(sources["path"].name)
        return prepare(study, sources, *others)

    monkeypatch.setattr(loader, "prepare_case", watched)
    return names


def test_each_case_has_its_own_row_and_pixels(site, tmp_path):
    domain = site.open()
    pixels = domain.pixels(range(24))
    assert (pixels.shape, pixels.dtype) == ((24, 1, 1, 3, 16, 16), np.uint8)
    for case, image in zip(domain.cases, pixels, strict=True):
        index = int(case.patient)
        assert (case.label, case.split) == (index % 2, site.rows[index][3])
        assert np.array_equal(image[0, 0], write_image(tmp_path / "again.png", index))
    assert domain.offer("first").classes == {0: 10, 1: 10}


def test_the_digest_depends_on_the_cases_alone(site, tmp_path):
    cold = site.open()
    assert site.open().digest == cold.digest
    assert site.open(["other", *reversed(NAMES), "later"]).digest == cold.digest
    site.rows.reverse()
    site.folder = site.save().folder.rename(tmp_path / "moved")
    moved = site.open()
    assert moved.digest == cold.digest
    assert [case.patient for case in moved.cases] == [case.patient for case in cold.cases]


@pytest.mark.parametrize(("column", "value"), [(1, NAMES[1]), (2, "someone"), (3, "val")])
def test_the_digest_notices_a_changed_cell(site, column, value):
    before = site.open().digest
    site.rows[0][column] = value
    assert site.save().open().digest != before


def test_a_warm_cache_decodes_only_what_changed(site, decoded):
    before = site.open().digest
    decoded.clear()
    site.open()
    assert decoded == []
    path = site.folder / "images/im3.png"
    old = path.stat()
    write_image(path, 99)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    assert site.open().digest != before
    assert decoded == ["im3.png"]
    assert site.open(study=STUDY.model_copy(update={"size_px": 32})).pixels([0]).shape[-1] == 32


def test_an_open_domain_never_serves_other_pixels(site):
    domain = site.open()
    write_image(site.folder / "images/im3.png", 99)
    site.open()
    with pytest.raises(InputError, match="changed while it was in use"):
        domain.pixels(range(24))


def test_the_cache_is_private_heals_and_forgets(site):
    before = {path: path.stat().st_mtime_ns for path in [site.folder, *site.folder.rglob("*")]}
    pixels = site.open().pixels(range(24))
    site.check()
    assert before == {path: path.stat().st_mtime_ns for path in [site.folder, *site.folder.rglob("*")]}
    assert not any(path.stat().st_mode & 0o077 for path in (site.state / "cache").rglob("*"))
    entries = list(site.state.glob("cache/*/*"))
    os.truncate(entries[0], 10)
    os.truncate(entries[1], 500)
    assert np.array_equal(site.open().pixels(range(24)), pixels)
    del site.rows[-1]
    site.save().open()
    assert (len(entries), len(list(site.state.glob("cache/*/*")))) == (24, 23)


def test_several_readers_share_a_cold_cache(site):
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: site.open().pixels(range(24)).tobytes(), range(4)))
    assert results == {site.open().pixels(range(24)).tobytes()}


def test_progress_is_reported_and_can_cancel(site):
    seen = []
    site.open(on_progress=lambda *step: seen.append(step))
    assert seen == [(done, 24) for done in range(25)]

    def cancel(done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        site.open(on_progress=cancel)


def test_an_unknown_label_stops_before_any_decoding(site, decoded):
    site.add("basal cel carcinoma", "900", "train").save()
    with pytest.raises(InputError, match='nearest known one is "basal cell carcinoma"'):
        site.open()
    assert label_names(site.folder, STUDY) == ["basal cel carcinoma", "basal cell carcinoma", "nävus"]
    assert decoded == []


def test_a_few_bad_cases_are_counted_and_many_stop_the_round(site):
    (site.folder / "images/im0.png").unlink()
    Image.new("RGB", (16, 16)).save(site.folder / "images/im1.png")
    domain = site.open()
    assert (len(domain.cases), domain.left_out) == (22, 2)
    assert [(problem.kind, problem.row) for problem in domain.problems] == [("missing", 2), ("unreadable", 3)]
    os.truncate(site.folder / "images/im2.png", 200)
    with pytest.raises(InputError, match=r"3 of 24 cases .* Row 2: There is no file images/im0.png"):
        site.open()


def test_a_small_class_keeps_only_its_test_cases(site):
    for patient, split in zip("aabef", ["train"] * 3 + ["val", "test"], strict=True):
        site.add("rare", patient, split)
    domain = site.save().open([*NAMES, "rare"])
    assert [case.split for case in domain.cases if case.label == 2] == ["test"]
    assert (domain.offer("a").classes, domain.offer("a").left_out) == ({0: 10, 1: 10}, 4)
    assert site.add("rare", "g", "train").save().open([*NAMES, "rare"]).offer("a").classes[2] == 4


def test_no_usable_class_or_no_folder(site):
    site.rows = site.rows[:4]
    with pytest.raises(InputError, match="No class has 3 training patients"):
        site.save().open()
    shutil.rmtree(site.folder)
    with pytest.raises(InputError, match="Cannot open the folder"):
        site.open()


@pytest.mark.parametrize(
    ("row", "seed", "expected", "usable"),
    [
        ((NAMES[0], "000", "train"), 0, [("duplicate", 26)], 24),
        ((NAMES[1], "000", "train"), 0, [("conflicting_labels", 2), ("conflicting_labels", 26)], 23),
        ((NAMES[0], "900", "test"), 0, [("split_leak", 26)], 24),
        ((NAMES[0], "000", "Hold-out"), None, [("split_leak", 26)], 24),
        ((NAMES[0], "020", "Training"), None, [("split_leak", 22)], 24),
        ((NAMES[1], "000", "train"), None, [], 25),
        ((NAMES[1], "020", ""), None, [], 25),
    ],
)
def test_repeated_images_and_patients(site, row, seed, expected, usable):
    report = site.add(*row, seed=seed).save().check()
    assert (kinds(report), report["usable"]) == (expected, usable)


@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.integers(0, 7), st.sampled_from(["train", "val", "test", ""])),
        max_size=8,
    ),
    st.randoms(),
)
def test_nothing_is_on_two_sides_and_every_row_is_counted(tmp_path_factory, extra, random):
    site = Site(tmp_path_factory.mktemp("leaks"))
    for index in range(6):
        site.add(NAMES[0], f"base{index}", "train", seed=100 + index)
    for patient, image, split in extra:
        site.add(NAMES[0], f"p{patient}", split, seed=image)
    report = site.save().check()
    assert report["usable"] + report["left_out"] == len(site.rows)
    left_out = {problem["row"] for problem in report["problems"] if problem["kind"] == "split_leak"}
    kept = [each for row, each in enumerate(extra, 8) if row not in left_out and each[2]]
    for patient, image, split in kept:
        assert {other for who, what, other in kept if who == patient or what == image} == {split}
    random.shuffle(site.rows)
    assert site.save().check()["digest"] == report["digest"]
