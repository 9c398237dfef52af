import csv

import nibabel
import numpy as np
import pydicom
import pytest

from tests.imaging.writers import IMAGES, VOLUMES, changed, difference, pixels, refusal
from wardround.imaging.prepare import prepare_case
from wardround.imaging.reader import read_scan, read_volume
from wardround.protocol.study import read_study

pytestmark = pytest.mark.realdata


def test_every_series_matches_its_nifti(real_data):
    references = sorted((real_data / "dicom" / "series").glob("*.nii.gz"))
    assert references
    for reference in references:
        folder = reference.with_name(reference.name.removesuffix(".nii.gz"))
        volume = read_volume(folder)
        found = nibabel.as_closest_canonical(nibabel.Nifti1Image(volume.voxels, volume.affine))
        expected = nibabel.as_closest_canonical(nibabel.squeeze_image(nibabel.load(reference)))
        assert difference(found.get_fdata(), expected.get_fdata()) < 1e-3, folder.name
        assert difference(found.affine, expected.affine) < 1e-4, folder.name
        assert difference(pixels(VOLUMES, folder), pixels(VOLUMES, reference)) <= 1, folder.name


def test_every_single_image_is_read_as_it_is_meant(real_data):
    paths = {path.stem: path for path in (real_data / "dicom" / "single").iterdir()}
    assert all(pixels(IMAGES, path).std() > 5 for path in paths.values())
    shown = {name: np.asarray(read_scan(path).image) for name, path in paths.items()}
    assert np.array_equal(shown["color-pl"], shown["color-px"])
    assert difference(shown["SC_rgb"], shown["SC_ybr_full_uncompressed"]) <= 6  # As the files themselves differ.
    assert np.ptp(shown["OBXXXX1A_rle"], axis=2).max() > 50
    stored = pydicom.dcmread(paths["RG1_J2KI"]).pixel_array
    assert np.corrcoef(stored.ravel(), shown["RG1_J2KI"].ravel())[0, 1] < -0.99


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("uneven-spacing", "uneven_spacing"),
        ("mixed-orientation", "mixed_orientation"),
        ("not-a-volume", "not_a_volume"),
        ("diffusion", "four_dimensions"),
        ("mosaic", "mosaic"),
    ],
)
def test_awkward_series_are_refused_with_the_cause(real_data, name, code):
    assert refusal(changed(VOLUMES, modality=None), real_data / "dicom" / "awkward" / name).code == code


def test_tilted_slices_land_at_their_true_positions(real_data):
    folder = real_data / "dicom" / "awkward" / "gantry-tilt"
    volume = read_volume(folder)
    rows, columns = np.mgrid[100:400:5, 100:400:5].reshape(2, -1)
    for image in map(pydicom.dcmread, folder.iterdir()):
        steps_mm = np.reshape(image.ImageOrientationPatient, (2, 3)) * float(image.PixelSpacing[0])
        points_mm = (np.column_stack([columns, rows]) @ steps_mm + image.ImagePositionPatient) * (-1, -1, 1)
        found = volume.voxels[tuple(np.rint(volume.to_indices(points_mm)).astype(int).T)]
        # The pixels are noise: in the right place they correlate by 0.7 or more, and a pixel away not at all.
        assert np.corrcoef(found, image.pixel_array[rows, columns])[0, 1] > 0.65


@pytest.mark.parametrize("name", ["lung-nodules", "cardiac-mri", "skin", "cifar20"])
def test_a_sample_of_each_site_is_prepared(real_data, name):
    study = read_study(real_data / name / "study.toml")
    for sheet in (real_data / name).glob("*/labels.csv"):
        for row in list(csv.DictReader(sheet.read_text().splitlines()))[::50]:
            sources = {column: sheet.parent / row[column] for column in study.inputs}
            case = prepare_case(study, sources, sheet.parent / row["mask"] if study.mask else None)
            assert case.pixels.shape == (len(study.inputs), study.views, 3, study.size_px, study.size_px)
