"""A volume that is seen whole: slabs with no gap, close-ups of its spots, and the settings that choose this."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from pydantic import ValidationError
from scipy.ndimage import gaussian_filter

from tests.imaging import writers
from tests.imaging.writers import changed, difference, write_nifti
from wardround.imaging.prepare import prepare_case, preprocessing_key
from wardround.protocol.study import Study

WHOLE = Study(name="whole", kind="volume", size_px=64)
SLABS = WHOLE.whole.slab_pictures
SIGNALS = {"bright": (1.6, 1.6), "dark": (0.1, 0.1), "ring": (1.6, 0.3)}


def head(spacing_mm=(2.5, 2.5, 2.5), lesions=(), kind="ring", radius_mm=65, side_mm=160, seed=0):
    """A textured ball around the origin, with lesions of 20 mm at some places."""
    shape = (side_mm / np.array(spacing_mm)).astype(int)
    affine = from_matvec(np.diag(spacing_mm), -(shape - 1) / 2 * spacing_mm)
    points_mm = np.moveaxis(np.indices(shape), 0, -1) * spacing_mm + affine[:3, 3]
    texture = gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 3 / np.array(spacing_mm))
    voxels = (0.8 + 0.08 * texture / texture.std()) * (np.linalg.norm(points_mm, axis=-1) < radius_mm)
    for place_mm in lesions:
        for reach_mm, signal in zip((10, 6), SIGNALS[kind], strict=True):
            voxels[np.linalg.norm(points_mm - place_mm, axis=-1) < reach_mm] = signal
    return (500 * voxels).astype(np.int16), affine


@pytest.fixture
def prepared(tmp_path):
    return lambda voxels, affine, study=WHOLE: prepare_case(
        study, {"path": write_nifti(tmp_path / "scan.nii", voxels, affine)}
    )


def prominences(case):
    return case.pixels[0, SLABS:, 2, 0, 0] / 127.5 - 1


@pytest.mark.parametrize("spacing_mm", [(2.5, 2.5, 2.5), (1.5, 1.5, 6), (6, 1.5, 1.5)])
@pytest.mark.parametrize("kind", SIGNALS)
def test_a_lesion_anywhere_gets_the_first_close_up(prepared, kind, spacing_mm):
    place_mm = np.random.default_rng([len(kind), int(spacing_mm[0])]).uniform(-28, 28, 3)
    case = prepared(*head(spacing_mm, [place_mm], kind))
    assert np.linalg.norm(case.layouts[0].spots_mm[0] - place_mm) < 10
    assert prominences(case)[0] > max(0, prominences(prepared(*head(spacing_mm)))[0] + 0.15)
    assert int(case.pixels[0, SLABS, 0, 32, 32]) == pytest.approx(255 if kind == "bright" else 40, abs=20)


def test_texture_alone_does_not_stand_out(prepared):
    assert prominences(prepared(*head())).max() < 0.05


def test_a_spot_with_a_twin_on_the_other_side_counts_for_less(prepared):
    paired, unpaired = (prepared(*head(lesions=[(30, 20, 0), (-30, front, 0)])) for front in (20, -20))
    assert prominences(paired)[:2] == pytest.approx(prominences(unpaired)[:2] - 0.25, abs=0.05)


@pytest.mark.parametrize("slice_mm", [1, 5])
def test_no_slice_is_missed(prepared, slice_mm):
    study = changed(WHOLE, window_hu=(0, 1000), size_px=16)
    for marked in range(0, 40, 3):
        voxels = np.full((8, 8, 40), 300, np.int16)
        voxels[:, :, marked] = 1000
        assert prepared(voxels, np.diag([1, 1, slice_mm, 1]), study).pixels[0, :SLABS].max() > 100, marked


def test_the_body_is_centred_and_keeps_its_size_whatever_the_scans_field(prepared):
    def width_px(voxels, affine):
        columns = np.flatnonzero((prepared(voxels, affine).pixels[0, :SLABS] > 100).any(axis=(0, 1, 2)))
        assert columns.mean() == pytest.approx(31.5, abs=1.5)
        return len(columns)

    voxels, affine = head()
    assert width_px(voxels, affine) == pytest.approx(130 / 208 * 64, abs=1.5)
    assert width_px(np.pad(voxels, ((50, 0), (0, 30), (9, 0))), affine) == pytest.approx(130 / 208 * 64, abs=1.5)
    assert width_px(*head(radius_mm=75)) == pytest.approx(150 / 208 * 64, abs=1.5)


@pytest.mark.parametrize(
    ("spacing_mm", "asked", "plane"),
    [
        ((2, 2, 6), "acquired", "axial"),
        ((2, 6, 2), "acquired", "coronal"),
        ((6, 2, 2), "acquired", "sagittal"),
        ((3, 1.5, 1.5), "acquired", "axial"),
        ((6, 2, 2), "axial", "axial"),
        ((3, 3, 3), "coronal", "coronal"),
    ],
)
def test_thick_slices_keep_their_plane_unless_the_study_names_one(prepared, spacing_mm, asked, plane):
    assert prepared(*head(spacing_mm), changed(WHOLE, whole={"plane": asked})).layouts[0].plane == plane


def test_oblique_thick_slices_are_shown_as_they_were_acquired(prepared):
    voxels = np.zeros((40, 40, 6), np.int16) + np.int16([50, 250, 100, 200, 75, 150])
    turn = np.array([[1, 0, 0], [0, 0.96, -0.28], [0, 0.28, 0.96]])
    case = prepared(voxels, from_matvec(turn * (2, 2, 8), (5, 6, 7)), changed(WHOLE, window_hu=(0, 255)))
    inner = case.pixels[0, :SLABS, :, 4:-4, 4:-4].reshape(6, -1)
    assert np.array_equal(inner.min(axis=1), voxels[0, 0]) and np.array_equal(inner.max(axis=1), voxels[0, 0])


@pytest.mark.parametrize("spacing_mm", [(1.6, 1.6, 1.6), (2, 2, 6)])
def test_the_order_of_storage_changes_nothing(prepared, spacing_mm):
    voxels, affine = head(spacing_mm, [(20, -10, 15)], side_mm=150)
    plain, restacked = prepared(voxels, affine), prepared(*writers.restack(voxels, affine, [2, 0, 1], (1, 0, 1)))
    assert difference(plain.pixels, restacked.pixels) <= 1


@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 90, 2), (4, 4, 900)])
@pytest.mark.parametrize("spacing_mm", [(0.1, 0.1, 0.1), (1, 1, 30), (9, 9, 9)])
def test_any_shape_of_scan_gives_the_studys_views(prepared, shape, spacing_mm):
    voxels = np.random.default_rng(0).integers(1000, size=shape).astype(np.int16)
    assert prepared(voxels, np.diag([*spacing_mm, 1])).pixels.shape == (1, WHOLE.views, 3, 64, 64)


def test_a_scan_outside_the_window_is_refused(tmp_path):
    path = write_nifti(tmp_path / "scan.nii", *head())
    assert writers.refusal(changed(WHOLE, window_hu=(2000, 3000)), path).code == "image_constant"


@pytest.mark.parametrize(
    ("settings", "views"), [({"slices_per_plane": 2}, 6), ({"mask": True}, 3), ({"method": "drdn"}, 9)]
)
def test_some_studies_see_slices_in_three_planes(settings, views):
    study = Study(name="s", kind="volume", **settings)
    assert (study.whole, study.views) == (None, views)
    assert "whole" not in study.model_dump()
    with pytest.raises(ValidationError, match="does not go with"):
        Study(name="s", kind="volume", whole={"close_ups": 2}, **settings)


def test_a_study_records_how_it_sees_a_volume():
    assert Study.model_validate_json(WHOLE.model_dump_json()) == WHOLE
    assert WHOLE.model_dump()["whole"] == {"plane": "acquired", "slab_pictures": 12, "close_ups": 4}
    others = [changed(WHOLE, whole=each) for each in ({"plane": "axial"}, {"slab_pictures": 6}, {"close_ups": 1})]
    assert len({preprocessing_key(study) for study in (WHOLE, *others)}) == 4


def test_a_study_of_the_first_release_keeps_its_key():
    assert preprocessing_key(Study(name="s", kind="volume", slices_per_plane=3)) == (
        "a4b5c891b5b727389dc1ff20bcce845cda6124f1a630c51981d610358dc758b9"
    )
