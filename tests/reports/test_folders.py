"""Which cases a folder holds."""

import tempfile
from pathlib import Path

import pytest
from pydicom import uid

from tests.imaging import writers
from tests.imaging.writers import IMAGES, VOLUMES, phantom, write_dicom, write_nifti, write_series, write_zip
from tests.reports.samples import examined
from tests.server.harness import write_picture
from wardround.cases.search import cases_in_folder
from wardround.cases.sources import Selection
from wardround.errors import ImageError

FOLDER = Path("in")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FOLDER.mkdir()


def series(seed, **attributes):
    attributes = {"SeriesInstanceUID": f"1.2.{seed}"} | attributes
    return [examined(image, **attributes) for image in writers.classic_series(*phantom(seed=seed))]


def found(study=VOLUMES):
    """Each case's name, and the seed of the phantom that the reader makes of it, or its refusal."""
    seeds = {}
    for seed in range(1, 4) if study is VOLUMES else ():
        seeds[seed] = writers.pixels(study, write_nifti(Path("expected.nii"), *phantom(seed=seed)))

    def read(source):
        try:
            path = source.linked_in(Path(tempfile.mkdtemp(dir="."))) if isinstance(source, Selection) else source
            pixels = writers.pixels(study, path)
        except ImageError as error:
            return error.code
        return next((seed for seed, expected in seeds.items() if writers.difference(pixels, expected) <= 1), "read")

    return {case.name: read(case.sources["path"]) for case in cases_in_folder(study, FOLDER).cases}


def test_an_export_of_one_series_stays_one_case():
    images = series(1)
    write_series(FOLDER / "a", images[:5])
    write_series(FOLDER / "b", images[5:])
    write_series(FOLDER / "copy", images[:2])
    write_series(FOLDER / "scout", series(2, SeriesDescription="localizer"))
    write_dicom(FOLDER / "dose", examined(writers.dicom_image(writers.picture()), SeriesInstanceUID="1.2.9"))
    write_picture(FOLDER / "preview.jpg", "red", 0)
    (FOLDER / "notes.txt").touch()
    assert found() == {"in": 1}


def test_volumes_zips_and_series_in_subfolders_are_a_case_each():
    write_series(FOLDER / "p10" / "t2", series(1, PatientID="10"))
    write_series(FOLDER / "p2", series(2, PatientID="2"))
    write_zip(FOLDER / "p3.zip", FOLDER / "p2")
    write_nifti(FOLDER / "p2" / "other.nii.gz", *phantom(seed=3))
    write_zip(FOLDER / "p4.zip", FOLDER / "p2")
    write_picture(FOLDER / "photo.png", "red", 0)
    (FOLDER / "loop").symlink_to(".")
    for name in "README.txt", ".DS_Store", "torn.nii.gz":
        (FOLDER / name).write_text("no image")
    assert list(found().items()) == [
        ("in/p2", 2),
        ("in/p2/other.nii.gz", 3),
        ("in/p3.zip", 2),
        ("in/p4.zip", "several_images"),
        ("in/p10/t2", 1),
        ("in/photo.png", "wrong_kind"),
        ("in/torn.nii.gz", "not_an_image"),
    ]
    assert "left out 1 stray" in cases_in_folder(VOLUMES, FOLDER).notes[0]


def test_series_that_lie_mixed_together_are_told_apart():
    for number, images in enumerate(zip(series(1), series(2), series(3, PatientID="other"), strict=True)):
        for place, image in enumerate(images):
            write_dicom(FOLDER / f"IM{3 * number + place}", image)
    assert found() == {"in/IM0 and 8 more": 1, "in/IM1 and 8 more": 2, "in/IM2 and 8 more": 3}


@pytest.mark.parametrize("series_uid", [None, "1.2.3"])
def test_folders_tell_series_apart_whose_uids_an_anonymiser_has_levelled(series_uid):
    for seed in 1, 2:
        write_series(FOLDER / str(seed), series(seed, SeriesInstanceUID=series_uid, StudyInstanceUID=None))
    assert found() == {"in/1": 1, "in/2": 2}


@pytest.mark.parametrize("keep_bytes", [0, 200, -20])
def test_a_damaged_last_slice_refuses_its_series_and_no_other(keep_bytes):
    write_series(FOLDER / "good", series(1))
    last = write_series(FOLDER / "torn", series(2)) / "IM0008"
    last.write_bytes(last.read_bytes()[:keep_bytes])
    assert found() == {"in/good": 1, "in/torn": "image_damaged"}


def test_each_picture_is_a_case_and_a_stack_is_refused_once():
    for name in "a.dcm", "b.dcm":
        write_dicom(FOLDER / name, examined(writers.dicom_image(writers.picture())))
    write_dicom(FOLDER / "report.dcm", examined(writers.dicom_image(writers.picture()), Modality="SEG"))
    write_series(FOLDER / "ct", series(1, SOPClassUID=uid.CTImageStorage))
    write_picture(FOLDER / "c.jpg", "red", 0)
    write_picture(FOLDER / "c.jpg.heat-map.png", "red", 0)
    (FOLDER / "d.heic").write_text("a phone's format")
    (FOLDER / "e.png").symlink_to("gone.png")
    assert found(IMAGES) == {
        **dict.fromkeys(["in/a.dcm", "in/b.dcm", "in/c.jpg"], "read"),
        **{"in/ct": "wrong_kind", "in/d.heic": "not_an_image", "in/e.png": "image_missing"},
    }


def test_an_empty_folder_is_refused():
    assert found(IMAGES) == {"in": "not_an_image"}
