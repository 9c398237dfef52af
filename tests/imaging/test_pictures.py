import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from pydicom import uid

from tests.imaging.writers import (
    IMAGES,
    VOLUMES,
    changed,
    dicom_image,
    difference,
    item,
    picture,
    pixels,
    refusal,
    write_dicom,
)
from wardround.imaging.reader import read_scan

ROW = np.array([[0, 100, 150, 200, 4000]], np.uint16)
WINDOW = {"WindowCenter": [150.5, 9], "WindowWidth": [101, 9]}


def shown(path, **options):
    return np.asarray(read_scan(path, **options).image)


def table(first, entries, vr="US"):
    lookup = item()
    lookup.add_new("LUTDescriptor", "US", [len(entries), first, 16])
    lookup.add_new("LUTData", vr, entries if vr == "US" else np.array(entries, "<u2").tobytes())
    return [lookup]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (WINDOW, [0, 0, 128, 255, 255]),
        (WINDOW | {"RescaleSlope": 0.5, "RescaleIntercept": 100}, [0, 128, 191, 255, 255]),
        (WINDOW | {"photometric": "MONOCHROME1"}, [255, 255, 127, 0, 0]),
        (WINDOW | {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [255, 255, 127, 0, 0]),
        ({"WindowCenter": 150, "WindowWidth": 100, "VOILUTFunction": "SIGMOID"}, [1, 30, 128, 225, 255]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 6, 10, 13, 255]),
        ({"PixelPaddingValue": 4000}, [0, 128, 191, 255, 255]),
        (WINDOW | {"VOILUTSequence": table(149, [0, 819, 4095])}, [0, 0, 51, 255, 255]),
        ({"VOILUTSequence": table(149, [0, 13107, 65535], "OW")}, [0, 0, 51, 255, 255]),
        (WINDOW | {"ModalityLUTSequence": table(149, [200, 120, 100])}, [255, 255, 51, 0, 0]),
    ],
)
def test_grey_levels_follow_the_standard(tmp_path, attributes, expected):
    path = write_dicom(tmp_path / "image", dicom_image(ROW, **attributes))
    assert difference(shown(path), np.array([expected])) <= 1


def test_the_studys_window_overrules_the_files(tmp_path):
    path = write_dicom(tmp_path / "image", dicom_image(ROW, RescaleSlope=1, RescaleIntercept=-100, **WINDOW))
    assert shown(path, window_hu=(-100, 155)).tolist() == [[0, 100, 150, 200, 255]]


def test_a_palette_is_applied(tmp_path):
    image = dicom_image(np.array([[0, 1]], np.uint8), photometric="PALETTE COLOR")
    for colour, entries in {"Red": (65535, 0), "Green": (0, 32768), "Blue": (0, 65535)}.items():
        image.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [2, 0, 16])
        image.add_new(f"{colour}PaletteColorLookupTableData", "OW", np.array(entries, "<u2").tobytes())
    assert shown(write_dicom(tmp_path / "image", image)).tolist() == [[[255, 0, 0], [0, 128, 255]]]


def test_ybr_becomes_rgb(tmp_path):
    image = dicom_image(np.array([[[76, 85, 255], [29, 255, 107]]], np.uint8), photometric="YBR_FULL")
    assert difference(shown(write_dicom(tmp_path / "image", image)), np.array([[[255, 0, 0], [0, 0, 255]]])) <= 1


def test_jpeg_of_12_bits_is_decoded(tmp_path):
    image = dicom_image(picture() * np.uint16(16), uid.JPEGExtended12Bit, BitsStored=12, HighBit=11)
    assert difference(shown(write_dicom(tmp_path / "image", image)), picture()) <= 1


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_compressed_negative_values_keep_their_sign(tmp_path, syntax):
    image = dicom_image((picture().astype(np.int16) - 200).view(np.uint16), syntax, PixelRepresentation=1)
    assert np.array_equal(shown(write_dicom(tmp_path / "image", image), window_hu=(-200, 55)), picture())


@pytest.mark.parametrize(("study", "file"), [("photo", "DMS"), ("photo", "XC"), ("DX", "CR"), ("CT", "OT")])
def test_related_modalities_are_accepted(tmp_path, study, file):
    path = write_dicom(tmp_path / "image", dicom_image(picture(), Modality=file))
    assert np.array_equal(pixels(changed(IMAGES, modality=study), path), pixels(IMAGES, path))


def test_a_scan_is_refused_by_a_photo_study(tmp_path):
    path = write_dicom(tmp_path / "image", dicom_image(picture()))
    assert refusal(changed(IMAGES, modality="photo"), path).code == "wrong_modality"


@pytest.mark.parametrize(("mode", "format_"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "MPO")])
def test_a_cameras_jpeg_is_upright_and_in_colour(tmp_path, mode, format_):
    upright = np.dstack([picture(), picture() // 2, 255 - picture()])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.fromarray(np.rot90(upright)).convert(mode)
    second = {"save_all": True, "append_images": [image]} if format_ == "MPO" else {}
    image.save(tmp_path / "photo", format_, exif=exif, quality=100, subsampling=0, **second)
    assert difference(shown(tmp_path / "photo"), upright) <= 4


def test_what_is_transparent_is_black(tmp_path):
    Image.fromarray(np.array([[[200, 0, 0, 255], [0, 200, 0, 0]]], np.uint8)).save(tmp_path / "a.png")
    assert shown(tmp_path / "a.png").tolist() == [[[200, 0, 0], [0, 0, 0]]]


def test_a_tiff_may_have_a_thumbnail_but_no_second_page(tmp_path):
    page = Image.fromarray(picture())
    page.save(tmp_path / "one.tif", save_all=True, append_images=[page.resize((4, 4))])
    page.save(tmp_path / "two.tif", save_all=True, append_images=[page])
    assert np.array_equal(shown(tmp_path / "one.tif"), picture())
    assert refusal(IMAGES, tmp_path / "two.tif").code == "several_images"


def test_what_is_no_picture_is_refused(tmp_path):
    Image.new("RGB", (40, 30), (200, 30, 90)).save(tmp_path / "blank.png")
    Image.fromarray(picture()).save(tmp_path / "good.png")
    (tmp_path / "text.jpg").write_text("<html>Not found</html>")
    (tmp_path / "empty.jpg").touch()
    codes = {
        "blank.png": "image_constant",
        "text.jpg": "not_an_image",
        "empty.jpg": "not_an_image",
        "absent.jpg": "image_missing",
        ".": "several_images",
    }
    assert {name: refusal(IMAGES, tmp_path / name).code for name in codes} == codes
    assert refusal(VOLUMES, tmp_path / "good.png").code == "wrong_kind"


def test_a_photograph_needs_no_heavy_library(tmp_path):
    Image.fromarray(picture()).save(tmp_path / "a.png")
    program = """
import pathlib, sys
from wardround.imaging.prepare import Study, prepare_case
prepare_case(Study(name="a", kind="image"), {"path": pathlib.Path(sys.argv[1])})
print(sorted({"torch", "monai", "pydicom", "nibabel"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.png"], text=True) == "[]\n"
