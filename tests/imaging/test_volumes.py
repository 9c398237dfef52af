import nibabel
import numpy as np
import pytest

from tests.imaging.writers import IMAGES, VOLUMES, changed, difference, phantom, pixels, refusal, write_nifti
from wardround.errors import ImageError
from wardround.imaging.prepare import prepare_case, preprocessing_key
from wardround.imaging.reader import read_volume

CT = changed(VOLUMES, modality="CT", window_hu=(0, 255), field_of_view_mm=32, slices_per_plane=1)
MASKED = changed(CT, mask=True)


def write_forms(path, qform, sform):
    image = nibabel.Nifti1Image(phantom()[0], None)
    image.set_qform(qform, code=int(qform is not None))
    image.set_sform(sform, code=int(sform is not None))
    image.to_filename(path)
    return path


def test_views_hang_as_radiologists_expect(tmp_path):
    right, front, up = np.indices((32, 32, 32)).astype(np.int16)
    for ramp, expected in [(right, "aac"), (front, "dca"), (up, "cdd")]:
        views = pixels(CT, write_nifti(tmp_path / "ramp.nii", 8 * ramp, np.eye(4)))[0, :, 0]
        down, across = 248 - 8 * np.indices((32, 32))
        falls = {"d": down, "a": across, "c": np.full((32, 32), 124)}
        assert np.array_equal(views, [falls[letter] for letter in expected])


def test_slices_spread_over_the_mask_and_centre_on_it(tmp_path):
    up = np.indices((40, 40, 100))[2].astype(np.int16)
    scan = write_nifti(tmp_path / "scan.nii", 2 * up, np.eye(4))
    # On a coarser grid of its own: from 60 to 76 mm.
    grid = nibabel.affines.from_matvec(2 * np.eye(3), (15, 15, 61))
    mask = write_nifti(tmp_path / "mask.nii", np.ones((4, 4, 8), np.uint8), grid)
    axial = pixels(changed(MASKED, slices_per_plane=3), scan, mask)[0, :3, 0, 16, 16]
    assert axial.tolist() == [2 * 64, 2 * 68, 2 * 72]


@pytest.mark.parametrize("spacing_mm", [0.5, 1, 2])
def test_size_in_millimetres_is_kept_and_outside_is_black(tmp_path, spacing_mm):
    voxels = np.full((int(16 / spacing_mm),) * 3, 300, np.int16)
    voxels[0, 0, 0] = 0
    view = pixels(CT, write_nifti(tmp_path / "cube.nii", voxels, np.diag([spacing_mm] * 3 + [1])))[0, 0, 0]
    assert np.array_equal(view, np.pad(np.full((16, 16), 255), 8))


def test_shrinking_does_not_alias(tmp_path):
    stripes = np.broadcast_to((np.arange(160) % 5 == 2)[:, None, None] * np.int16(250), (160, 32, 32))
    view = pixels(CT, write_nifti(tmp_path / "stripes.nii", stripes, np.diag([0.2, 1, 1, 1])))
    assert difference(view[0, 0], np.full((3, 32, 32), 50)) <= 1


def test_mri_does_not_depend_on_the_scanners_scale(tmp_path):
    voxels, affine = phantom()
    louder = write_nifti(tmp_path / "louder.nii", voxels * 37.5, affine)
    plain = write_nifti(tmp_path / "plain.nii", voxels, affine)
    assert difference(pixels(VOLUMES, louder), pixels(VOLUMES, plain)) <= 1


def test_either_form_alone_gives_the_affine(tmp_path):
    affine = phantom(20)[1]
    for forms in [(affine, None), (None, affine), (np.eye(4), affine)]:
        assert np.allclose(read_volume(write_forms(tmp_path / "scan.nii", *forms)).affine, affine, atol=1e-4)


@pytest.mark.parametrize("signs", [(-1, 1, 1, 1), (-1, -1, 1, 1)])
def test_forms_that_disagree_on_left_and_right_are_refused(tmp_path, signs):
    affine = phantom(20)[1]
    path = write_forms(tmp_path / "scan.nii", affine, np.diag(signs) @ affine)
    assert refusal(VOLUMES, path).code == "orientation_conflict"


def test_a_file_with_neither_form_is_refused(tmp_path):
    assert refusal(VOLUMES, write_forms(tmp_path / "scan.nii", None, None)).code == "orientation_unknown"


def test_metres_become_millimetres(tmp_path):
    image = nibabel.Nifti1Image(phantom()[0], np.diag([0.002, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter", "sec")
    image.to_filename(tmp_path / "scan.nii")
    assert np.allclose(read_volume(tmp_path / "scan.nii").spacing_mm, (2, 2, 3))


def test_a_slice_has_blue_only_within_the_mask(tmp_path):
    voxels = np.full((40, 40, 40), 100, np.int16)
    marks, voxels[20, 20, 20] = np.zeros_like(voxels), 500
    marks[15:25, 15:25, 15:25] = 7
    scan, mask = (write_nifti(tmp_path / f"{name}.nii", each, np.eye(4)) for name, each in enumerate((voxels, marks)))
    for red, green, blue in pixels(changed(MASKED, size_px=32), scan, mask)[0]:
        assert np.array_equal(red, green)
        assert np.array_equal(blue[11:21, 11:21], red[11:21, 11:21])
        assert (np.count_nonzero(blue), np.count_nonzero(red)) == (100, 32 * 32)


def test_nans_become_background_in_scan_and_mask(tmp_path):
    voxels, affine = phantom()
    cases = []
    for background in (0, np.nan):
        scan = write_nifti(tmp_path / "scan.nii", np.where(voxels > 200, voxels / 4, background), affine)
        mask = write_nifti(tmp_path / "mask.nii", np.where(voxels > 550, 1.0, background), affine)
        cases.append(prepare_case(MASKED, {"path": scan}, mask))
    assert np.array_equal(cases[0].pixels, cases[1].pixels)
    assert "not numbers" in cases[1].notes[0]


@pytest.mark.parametrize(
    ("voxels", "code"),
    [
        (np.full((8, 8, 8), 7.0), "image_constant"),
        (np.full((8, 8, 8), np.nan), "image_constant"),
        (-1.0 - phantom()[0], "image_constant"),
        (np.stack([phantom()[0]] * 2, axis=-1), "four_dimensions"),
        (phantom()[0][:, :, :1], "wrong_kind"),
        (phantom()[0].astype(np.complex64), "colour_volume"),
    ],
)
def test_what_is_no_scan_is_refused(tmp_path, voxels, code):
    assert refusal(CT, write_nifti(tmp_path / "scan.nii", voxels, np.eye(4))).code == code


def test_a_volume_is_refused_by_an_image_study(tmp_path):
    assert refusal(IMAGES, write_nifti(tmp_path / "scan.nii", *phantom())).code == "wrong_kind"


def test_masks_that_cannot_be_right_are_refused(tmp_path):
    voxels, affine = phantom()
    scan = write_nifti(tmp_path / "scan.nii", voxels, affine)
    elsewhere = nibabel.affines.from_matvec(np.eye(3), (500, 0, 0))
    masks = {
        "mask_empty": write_nifti(tmp_path / "empty.nii", 0 * voxels, affine),
        "mask_misplaced": write_nifti(tmp_path / "elsewhere.nii", voxels, elsewhere),
        "mask_invalid": write_nifti(tmp_path / "swapped.nii", voxels - 1000.0, affine),
        "mask_missing": None,
    }
    assert [refusal(MASKED, scan, mask).code for mask in masks.values()] == list(masks)
    assert refusal(CT, scan, scan).code == "mask_unused"


def test_inputs_come_in_the_studys_order(tmp_path):
    study = changed(VOLUMES, inputs=("t1", "t2"))
    t1, t2 = (write_nifti(tmp_path / f"{seed}.nii", *phantom(seed=seed)) for seed in (1, 2))
    found = prepare_case(study, {"t2": t2, "t1": t1}).pixels
    assert np.array_equal(found, np.concatenate([pixels(VOLUMES, t1), pixels(VOLUMES, t2)]))
    with pytest.raises(ImageError, match="t2"):
        prepare_case(study, {"t1": t1})


def test_the_key_follows_the_settings_that_decide_pixels():
    deciding = [
        {},
        {"modality": "CT"},
        {"inputs": ("t1",)},
        {"mask": True},
        {"window_hu": (0, 80)},
        {"field_of_view_mm": 50},
        {"size_px": 64},
        {"slices_per_plane": 2},
        {"kind": "image"},
    ]
    assert len({preprocessing_key(changed(VOLUMES, **settings)) for settings in deciding}) == len(deciding)
    assert preprocessing_key(changed(VOLUMES, name="other", seed=3)) == preprocessing_key(VOLUMES)
