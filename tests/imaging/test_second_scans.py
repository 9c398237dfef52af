"""Beside a scan, previews, masks and documents are left out. Another scan never is."""

import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.imaging import writers
from tests.imaging.test_masks_and_formats import write_itk, write_slicer
from tests.imaging.writers import IMAGES, VOLUMES, phantom, picture, pixels, refusal, write_nifti


def series(folder):
    return writers.write_series(folder, writers.classic_series(*phantom()))


SCANS = {
    "dicom": series,
    "nifti": lambda folder: write_nifti(folder / "a.nii.gz", *phantom()),
}
SECOND_SCANS = {
    "nifti": lambda folder: write_nifti(folder / "b.nii.gz", *phantom(seed=1)),
    "nrrd": lambda folder: write_itk(folder / "b.nrrd", phantom(seed=1)[0]),
    "mha": lambda folder: write_itk(folder / "b.mha", phantom(seed=1)[0]),
    "zip": lambda folder: writers.write_zip(folder / "b.zip", series(folder.with_name("other"))),
}


@pytest.mark.parametrize("first", SCANS)
@pytest.mark.parametrize("second", SECOND_SCANS)
def test_two_scans_are_refused_in_a_folder_and_in_a_zip(tmp_path, first, second):
    folder = tmp_path / "case"
    folder.mkdir()
    SCANS[first](folder)
    other = SECOND_SCANS[second](folder)
    for source in folder, writers.write_zip(tmp_path / "case.zip", folder):
        refused = refusal(VOLUMES, source)
        assert refused.code == "several_images" and other.name in refused.cause


def test_masks_previews_and_documents_are_still_left_out(tmp_path):
    expected = pixels(VOLUMES, series(tmp_path))
    write_nifti(tmp_path / "mask.nii", (phantom()[0] > 400).astype(np.uint8), phantom()[1])
    write_slicer(tmp_path / "drawn.seg.nrrd")
    Image.fromarray(picture()).save(tmp_path / "preview.jpg")
    with zipfile.ZipFile(tmp_path / "letter.docx", "w") as letter:
        letter.writestr("[Content_Types].xml", "<Types/>")
    assert np.array_equal(pixels(VOLUMES, tmp_path), expected)


def test_in_a_study_of_pictures_a_preview_has_the_name_of_its_image(tmp_path):
    expected = pixels(IMAGES, writers.write_dicom(tmp_path / "a.dcm", writers.dicom_image(picture())))
    Image.fromarray(picture().T).save(tmp_path / "a.jpg")
    assert np.array_equal(pixels(IMAGES, tmp_path), expected)
    (tmp_path / "a.jpg").rename(tmp_path / "b.jpg")
    assert refusal(IMAGES, tmp_path).code == "several_images"
