import shutil

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError
from pydicom import dcmread, uid
from pydicom.fileset import FileSet

from tests.imaging import writers
from tests.imaging.writers import (
    IMAGES,
    PATIENT,
    VOLUMES,
    changed,
    classic_series,
    phantom,
    picture,
    pixels,
    refusal,
    write_series,
)
from wardround.errors import ImageError
from wardround.imaging.formats import guess_kind, looks_like_image
from wardround.imaging.prepare import prepare_case
from wardround.imaging.reader import read_volume
from wardround.imaging.series_rules import SeriesRule


def write_report(path):
    report = writers.item(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID="1.2.9", Modality="SR")
    path.parent.mkdir(parents=True, exist_ok=True)
    report.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


@pytest.fixture
def two_series(tmp_path):
    for number, description in enumerate(["AX T1 [post]", "ax t2 FLAIR"], start=1):
        names = {"SeriesInstanceUID": f"1.2.{number}", "SeriesNumber": number}
        images = classic_series(*phantom(seed=number), SeriesDescription=description, **names)
        write_series(tmp_path / "export" / str(number), images)
    return tmp_path / "export"


def test_an_export_gives_its_series_and_says_what_was_left_out(tmp_path):
    export = tmp_path / "export"
    series = write_series(export / "DICOM" / "ST1" / "SE2", classic_series(*phantom()))
    expected = pixels(VOLUMES, series)
    FileSet().write(export)
    write_report(export / "DICOM" / "ST1" / "SE9" / "SR1")
    write_series(export / "copies", classic_series(*phantom(), uid.RLELossless)[:2])
    write_series(export / "within", classic_series(*phantom(40), ImageType=["DERIVED", "", "LOCALIZER"])[:1])
    scout = classic_series(*phantom(40), SeriesInstanceUID="1.2.7", SeriesDescription="AAHead_Scout")
    write_series(export / "scout", scout[:3])
    writers.write_dicom(export / "dose", writers.dicom_image(picture(), SeriesInstanceUID="1.2.8"))
    Image.fromarray(picture()).save(export / "preview.jpg")
    (export / "README.TXT").write_text("Exported")

    for source in (export, writers.write_zip(tmp_path / "export.zip", export)):
        case = prepare_case(VOLUMES, {"path": source})
        assert np.array_equal(case.pixels, expected)
        assert case.patient_id == PATIENT
        for words in ("2 DICOM file(s) with no scan", "4 localiser", "2 exact duplicate", "2 stray", "Of 3 series"):
            assert words in " ".join(case.notes)


def test_several_series_are_refused_and_listed(two_series):
    error = refusal(VOLUMES, two_series)
    assert error.code == "several_series"
    assert "AX T1 [post]" in error.cause and "ax t2 FLAIR" in error.cause


@pytest.mark.parametrize(
    "first",
    [{"description": "t1 [POST]"}, {"description": "ax*t1"}, {"number": 1}, {"modality": "mr", "exclude": ["flair"]}],
)
def test_rules_pick_one_series_for_each_input(two_series, first):
    rules = {"t1": SeriesRule(**first), "t2": SeriesRule(description="T2")}
    case = prepare_case(changed(VOLUMES, inputs=("t1", "t2")), dict.fromkeys(rules, two_series), series=rules)
    assert np.array_equal(case.pixels, np.concatenate([pixels(VOLUMES, two_series / n) for n in "12"]))


def test_a_rule_is_not_waived_for_the_only_series(two_series):
    with pytest.raises(ImageError, match=r"No series.*'T2'.*AX T1"):
        read_volume(two_series / "1", SeriesRule(description="T2"))
    with pytest.raises(ValidationError):
        SeriesRule()


def test_an_anonymised_series_with_rounded_positions_is_read(tmp_path):
    voxels, affine = phantom(9)
    affine[:3, 2] *= 0.625 / 2.9
    images = classic_series(voxels, affine, SeriesInstanceUID="", PatientID="")
    for image in images:
        image.ImagePositionPatient = np.round(image.ImagePositionPatient, 1).tolist()
        image.ImageOrientationPatient = np.round(image.ImageOrientationPatient, 3).tolist()
    volume = read_volume(write_series(tmp_path, images))
    assert np.array_equal(volume.voxels, voxels)
    assert np.allclose(volume.affine, affine, atol=0.05)
    assert volume.patient_id is None


def test_files_without_preamble_or_meta_header_are_read(tmp_path):
    for number, image in enumerate(classic_series(*phantom())):
        del image.file_meta
        image.save_as(tmp_path / str(number), implicit_vr=True)
    assert np.array_equal(read_volume(tmp_path).voxels, phantom()[0])


def test_a_monochrome1_series_is_inverted(tmp_path):
    voxels, affine = phantom()
    inverse = write_series(tmp_path / "inverse", classic_series(2000 - voxels, affine, photometric="MONOCHROME1"))
    plain = write_series(tmp_path / "plain", classic_series(voxels, affine))
    assert writers.difference(pixels(VOLUMES, inverse), pixels(VOLUMES, plain)) <= 1


@pytest.mark.parametrize("drift_mm", [0.9, -1.3])
def test_gantry_tilt_is_resampled_from_the_true_positions(tmp_path, drift_mm):
    affine = np.array([[1, 0, 0, 5], [0, 1, drift_mm, 20], [0, 0, 3, 7], [0, 0, 0, 1]])
    indices = np.moveaxis(np.indices((12, 40, 9)), 0, -1)
    slopes = np.array([10, 50, 20])
    voxels = np.rint((indices @ affine[:3, :3].T + affine[:3, 3]) @ slopes).astype(np.uint16)

    volume = read_volume(write_series(tmp_path, classic_series(voxels, affine)))

    inner = np.moveaxis(np.indices(volume.voxels.shape), 0, -1)[:, 12:-12]
    assert np.allclose(volume.voxels[:, 12:-12], volume.to_world(inner) @ slopes, atol=0.01)
    assert np.allclose(volume.affine[:3, :3], np.diag([1, 1, 3]))
    assert "gantry tilt" in volume.notes[0]


@pytest.mark.parametrize("missing", range(1, 8))
def test_any_missing_inner_slice_is_refused(tmp_path, missing):
    images = classic_series(*phantom(9))
    del images[missing]
    assert refusal(VOLUMES, write_series(tmp_path, images)).code == "uneven_spacing"


@pytest.mark.parametrize(
    ("attributes", "code"),
    [
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "mixed_orientation"),
        ({"PixelSpacing": [2, 2]}, "mixed_sizes"),
        ({"PixelSpacing": None}, "geometry_missing"),
        ({"ImagePositionPatient": [30, -31, 18.85]}, "not_a_volume"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"),
        ({"PatientID": "another"}, "several_patients"),
    ],
)
def test_one_odd_slice_is_refused_with_the_cause(tmp_path, attributes, code):
    images = classic_series(*phantom())
    images[4].update(attributes)
    assert refusal(VOLUMES, write_series(tmp_path, images)).code == code


def test_time_series_are_refused(tmp_path):
    twice = write_series(tmp_path / "twice", classic_series(*phantom()) + classic_series(*phantom(seed=1)))
    repeated = writers.enhanced_image(*phantom(), uid.ExplicitVRLittleEndian, [0, 1, 2, 0, 1, 2])
    loop = writers.write_dicom(tmp_path / "loop", writers.dicom_image(np.stack([picture()] * 3)))
    assert refusal(VOLUMES, twice).code == "four_dimensions"
    assert refusal(VOLUMES, writers.write_dicom(tmp_path / "enhanced", repeated)).code == "four_dimensions"
    assert refusal(VOLUMES, loop).code == refusal(IMAGES, loop).code == "cine"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1])
def test_a_last_slice_cut_anywhere_is_refused_not_dropped(tmp_path, syntax):
    last = write_series(tmp_path, classic_series(*phantom(), syntax)[:3]) / "IM0002"
    content = last.read_bytes()
    for length in range(0, len(content) - 8, 7):
        last.write_bytes(content[:length])
        assert refusal(VOLUMES, tmp_path).code == "image_damaged", length


def test_the_wrong_kind_or_modality_is_refused(tmp_path):
    series = write_series(tmp_path, classic_series(*phantom()))
    assert refusal(IMAGES, series).code == refusal(VOLUMES, series / "IM0001").code == "wrong_kind"
    assert refusal(changed(VOLUMES, modality="CT"), series).code == "wrong_modality"


def test_inputs_of_two_patients_are_refused(tmp_path):
    sources = {name: write_series(tmp_path / name, classic_series(*phantom(), PatientID=name)) for name in "ab"}
    with pytest.raises(ImageError, match="different patient ids"):
        prepare_case(changed(VOLUMES, inputs=("a", "b")), sources)


def test_sources_are_recognised_by_content(tmp_path):
    series = write_series(tmp_path / "series", classic_series(*phantom()))
    Image.fromarray(picture()).save(tmp_path / "photograph.nii", "JPEG")
    kinds = {
        series: "volume",
        writers.write_zip(tmp_path / "packed", series): "volume",
        shutil.move(writers.write_nifti(tmp_path / "a.nii.gz", *phantom()), tmp_path / "a.png"): "volume",
        series / "IM0001": "image",
        tmp_path / "photograph.nii": "image",
    }
    assert {path: guess_kind(path) for path in kinds} == kinds
    assert all(map(looks_like_image, kinds))

    report = write_report(tmp_path / "papers" / "report.dcm")
    (sheet := tmp_path / "papers" / "sheet.png").write_text("BMI,label\n" + "31,benign\n" * 50)
    packed = writers.write_zip(tmp_path / "papers.zip", report.parent)
    assert not any(map(looks_like_image, [report, sheet, packed, report.parent, tmp_path / "absent"]))


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
@pytest.mark.parametrize("bits", [9, 12, 16])
def test_plain_pixels_are_those_that_pydicom_gives(tmp_path, syntax, dtype, bits):
    noise = np.random.default_rng(0).integers(0, 1 << 16, (3, 17, 22), np.uint16).view(dtype)
    images = classic_series(*phantom(), syntax)[:3]
    for image, frame in zip(images, noise, strict=True):
        image.set_pixel_data(frame, "MONOCHROME2", 16)
        image.update({"BitsStored": bits, "HighBit": bits - 1, "RescaleSlope": 1, "RescaleIntercept": 0})
        image.file_meta.TransferSyntaxUID = syntax
    found = read_volume(write_series(tmp_path, images)).voxels.T
    assert np.array_equal(found, [dcmread(path).pixel_array for path in sorted(tmp_path.iterdir())])
