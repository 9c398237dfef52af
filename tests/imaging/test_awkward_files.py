"""Files as scanners and converters really write them: each is read rightly, or refused with its cause."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from tests.imaging import writers
from tests.imaging.writers import (
    IMAGES,
    VOLUMES,
    changed,
    classic_series,
    dicom_image,
    difference,
    item,
    phantom,
    picture,
    pixels,
    refusal,
    write_dicom,
    write_series,
)
from wardround.cases.search import cases_in_folder
from wardround.errors import ImageError
from wardround.imaging.formats import guess_kind
from wardround.imaging.reader import read_scan, read_volume
from wardround.imaging.series_rules import SeriesRule

ANY = changed(VOLUMES, modality=None)
OUTSIDE = np.indices((22, 17, 9))[0] < 6


def shown(path):
    return np.asarray(read_scan(path).image)


def is_phantom(volume, note=""):
    voxels, affine = phantom()
    return np.array_equal(volume.voxels, voxels) and np.allclose(volume.affine, affine) and note in str(volume.notes)


def plain_series(folder, voxels, **attributes):
    images = classic_series(*phantom(), Modality="CT")
    for k, image in enumerate(images):
        image.set_pixel_data(np.ascontiguousarray(voxels[:, :, k].T), "MONOCHROME2", 16)
        image.RescaleSlope, image.RescaleIntercept = 1, -1024
        for keyword, (vr, value) in attributes.items():
            image.add_new(keyword, vr, value)
    return write_series(folder, images)


@pytest.mark.parametrize(
    ("stored", "declared"),
    [
        (-2000, {"PixelPaddingValue": ("SS", -2000)}),
        (-2000, {"PixelPaddingValue": ("US", 63536)}),
        (-1900, {"PixelPaddingValue": ("SS", -2000), "PixelPaddingRangeLimit": ("SS", -1800)}),
        (30000, {"PixelPaddingValue": ("SS", 30000)}),
    ],
)
def test_declared_padding_is_air(tmp_path, stored, declared):
    tissue = phantom()[0].astype(np.int16) + 200
    padded = plain_series(tmp_path / "padded", np.where(OUTSIDE, np.int16(stored), tissue), **declared)
    air = plain_series(tmp_path / "air", np.where(OUTSIDE, np.int16(0), tissue))
    assert np.array_equal(pixels(ANY, padded), pixels(ANY, air))
    # Under a window, low padding was always black, and must give the pixels that it always gave.
    assert read_volume(padded, is_windowed=True).voxels[0, 0, 0] == min(stored, 0) - 1024


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEGLosslessSV1])
def test_signed_values_of_12_bits_keep_their_sign(tmp_path, syntax):
    signed = picture().astype(np.int16) * 3 - 440
    image = dicom_image(signed.view(np.uint16) & 0xFFF, syntax, PixelRepresentation=1, BitsStored=12, HighBit=11)
    assert np.array_equal(read_scan(write_dicom(tmp_path / "a", image), window_hu=(-440, 325)).image, picture())


def test_a_signed_jpeg_ls_codestream_of_12_bits_is_decoded(tmp_path):
    image = dicom_image(
        np.zeros((1, 1), np.uint16), uid.JPEGLSLossless, PixelRepresentation=1, BitsStored=12, HighBit=11
    )
    # imagecodecs encodes only 8 or 16 bits, so this is ITU T.87's code for one pixel of -3.
    header = "ffd8 fff7000b0c0001000101011100 ffda0008010100000000"
    image.PixelData = encapsulate([bytes.fromhex(f"{header} 44 ffd9")])
    assert read_scan(write_dicom(tmp_path / "a", image), window_hu=(-10, 245)).image.getpixel((0, 0)) == 7


@pytest.mark.parametrize("subsampling", ["4:2:2", "4:2:0"])
def test_subsampled_jpeg_is_ycbcr_whatever_the_header_says(tmp_path, subsampling):
    content = io.BytesIO()
    Image.fromarray(np.dstack([picture(), picture() // 2, 255 - picture()])).save(
        content, "JPEG", subsampling=subsampling
    )
    image = dicom_image(np.zeros((*picture().shape, 3), np.uint8), uid.JPEGBaseline8Bit, "RGB")
    image.PixelData = encapsulate([content.getvalue()[:2] + content.getvalue()[20:]])  # Without its JFIF marker.
    image["PixelData"].VR, image["PixelData"].is_undefined_length = "OB", True
    assert difference(shown(write_dicom(tmp_path / "a", image)), np.asarray(Image.open(content))) <= 3


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("form", ["png", "tiff", "transparent", "dicom"])
def test_colour_in_16_bits_is_scaled_as_grey_is(tmp_path, bits, form):
    colours = np.dstack([picture(), picture() // 2, 255 - picture()])
    deep, path = np.rint(colours / 255 * (2**bits - 1)).astype(np.uint16), tmp_path / "a"
    if form == "dicom":
        write_dicom(path, dicom_image(deep, photometric="RGB"))
    elif form == "tiff":
        path.write_bytes(imagecodecs.tiff_encode(deep, photometric="rgb"))
    else:
        alpha = [np.full_like(deep[..., 0], 65535)] if form == "transparent" else []
        path.write_bytes(imagecodecs.png_encode(np.dstack([deep, *alpha])))
    assert difference(shown(path), colours) <= 1


def with_commas(path, *numbers):
    content = path.read_bytes()
    for number in numbers:
        assert number in content
        content = content.replace(number, number.replace(b".", b","))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_decimal_commas_are_read(tmp_path, syntax):
    for path in write_series(tmp_path / "series", classic_series(*phantom(), syntax)).iterdir():
        with_commas(path, b"1.7\\1.1", b"20.5\\-31.0")
    with_commas(tmp_path / "series/IM0001", b"0.5")
    assert is_phantom(read_volume(tmp_path / "series"))
    flat = write_dicom(tmp_path / "flat", dicom_image(picture(), syntax, WindowCenter=127.5, WindowWidth=256))
    assert "centre 127.5" in read_scan(with_commas(flat, b"127.5")).notes[0]
    flat.write_bytes(flat.read_bytes().replace(b"127,5", b"1,2,5"))
    assert 'WindowCenter is "1,2,5"' in refusal(IMAGES, flat).cause


def test_a_reference_picture_or_a_screenshot_in_a_stack_is_left_out(tmp_path):
    reference = classic_series(*phantom(), ImageOrientationPatient=[0, 1, 0, 0, 0, -1])[0]
    screenshot = dicom_image(np.dstack([picture()] * 3), photometric="RGB", ImageType=["DERIVED", "SECONDARY"])
    folder = write_series(tmp_path, [screenshot, reference, *classic_series(*phantom())])
    assert is_phantom(read_volume(folder), "2 image(s) in another plane")


def test_a_slice_that_is_turned_a_little_is_named(tmp_path):
    images = classic_series(*phantom())
    images[8].ImageOrientationPatient = [-0.99, 0, 0.141, 0, -1, 0]
    assert "IM0008" in refusal(VOLUMES, write_series(tmp_path, images)).cause


def head_ct(tilt=0.0):
    """Thin slices and then thick ones, whose values rise by 40 a millimetre."""
    images = classic_series(*phantom())
    heights_mm = 0, 2.5, 5, 7.5, 11.25, 16.25, 21.25, 26.25, 31.25
    for k, (image, z) in enumerate(zip(images, heights_mm, strict=True)):
        image.set_pixel_data(np.full((17, 22), 40 * z, np.uint16), "MONOCHROME2", 16)
        image.update({"RescaleSlope": 1, "RescaleIntercept": 0, "SliceThickness": 2.5 if k < 4 else 5})
        image.ImagePositionPatient, image.InstanceNumber = [0, round(tilt * z, 3), z], k + 1
    return images


@pytest.mark.parametrize("tilt", [0, 0.1])
def test_two_thicknesses_are_resampled_from_the_true_positions(tmp_path, tilt):
    volume = read_volume(write_series(tmp_path, head_ct(tilt)))
    heights_mm = volume.to_world(np.array([(10, 10, k) for k in range(volume.voxels.shape[2])]))[:, 2]
    assert np.allclose(volume.voxels[10, 10], 40 * heights_mm, atol=0.01) and heights_mm[-1] == pytest.approx(31.25)
    assert volume.spacing_mm[2] < 2.7 and "true positions" in volume.notes[0]


@pytest.mark.parametrize("missing", range(1, 8))
def test_a_missing_slice_among_two_thicknesses_is_refused_though_the_rest_are_numbered_anew(tmp_path, missing):
    images = head_ct()
    del images[missing]
    assert refusal(VOLUMES, write_series(tmp_path, images)).code == "uneven_spacing"


def test_where_two_acquisitions_overlap_the_earlier_counts(tmp_path):
    images = classic_series(*phantom(), AcquisitionNumber=1)[:4] + classic_series(*phantom(), AcquisitionNumber=2)[4:]
    again = classic_series(*phantom(seed=1), AcquisitionNumber=2)[3]
    assert is_phantom(read_volume(write_series(tmp_path, [again, *images])), "overlaps")
    again.AcquisitionNumber = 1
    assert refusal(VOLUMES, write_series(tmp_path, [again, *images])).code == "overlapping_slices"


def test_slices_with_a_series_uid_each_are_one_stack(tmp_path):
    for seed in range(2):
        images = classic_series(*phantom(seed=seed), SeriesNumber=seed)
        for k, image in enumerate(images):
            image.SeriesInstanceUID = f"1.2.{seed}.{k}"
        write_series(tmp_path / str(seed), images)
    assert is_phantom(read_volume(tmp_path / "0"), "9 series as one") and guess_kind(tmp_path / "0") == "volume"
    assert is_phantom(read_volume(tmp_path, SeriesRule(number=0)))
    assert [case.name for case in cases_in_folder(VOLUMES, tmp_path).cases] == [str(tmp_path / n) for n in "01"]


@pytest.mark.parametrize("keyword", ["ImagesInAcquisition", "NumberOfSeriesRelatedInstances", "NumberOfSlices"])
@pytest.mark.parametrize("kept", [slice(1, None), slice(None, -2)])
def test_missing_first_or_last_files_are_noticed(tmp_path, keyword, kept):
    images = classic_series(*phantom(), **{keyword: 9})
    assert read_volume(write_series(tmp_path / "whole", images)).notes == ()
    short = write_series(tmp_path / "short", images[kept] + images[3:5])
    assert refusal(VOLUMES, short).code == "slices_missing"
    assert "speak of 9" in str(read_volume(short, SeriesRule(partial=True)).notes)


def test_a_reformat_with_its_sources_number_of_images_is_read(tmp_path):
    images = classic_series(*phantom(), ImagesInAcquisition=200, ImageType=["DERIVED", "SECONDARY", "REFORMATTED"])
    assert is_phantom(read_volume(write_series(tmp_path, images)), "speak of 200")


def test_tiles_are_known_by_any_vendors_sign_and_placed_frames_are_none(tmp_path):
    grid = dicom_image(picture(), ImageType=["ORIGINAL", "PRIMARY", "VFRAME"])
    unnamed = dicom_image(picture(), ImageType=["ORIGINAL", "PRIMARY"])
    unnamed.private_block(0x0019, "SIEMENS MR HEADER", create=True).add_new(0x0A, "US", 4)
    for image in grid, unnamed:
        assert refusal(IMAGES, write_dicom(tmp_path / "a", image)).code == "mosaic"
    enhanced = writers.enhanced_image(*phantom(), uid.ExplicitVRLittleEndian, range(9))
    enhanced.ImageType = ["ORIGINAL", "PRIMARY", "MOSAIC"]
    assert is_phantom(read_volume(write_dicom(tmp_path / "a", enhanced)))


@pytest.mark.parametrize("direction", [1, -1])
def test_spect_is_a_volume(tmp_path, direction):
    voxels, affine = phantom()
    first = classic_series(voxels, affine)[::direction][0]
    detector = item(ImagePositionPatient=first.ImagePositionPatient, ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])
    image = dicom_image(
        voxels.T[::direction],
        Modality="NM",
        ImageType=["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        PixelSpacing=first.PixelSpacing,
        SpacingBetweenSlices=2.9 * direction,
        DetectorInformationSequence=[detector],
    )
    assert is_phantom(read_volume(write_dicom(tmp_path / "a", image)))
    image.ImageType[2] = "TOMO"
    assert "SPECT" in refusal(ANY, write_dicom(tmp_path / "a", image)).cause


def test_webp_is_read_and_other_formats_are_named(tmp_path):
    Image.fromarray(picture()).save(tmp_path / "a.jpg", "WEBP", lossless=True)
    assert np.array_equal(shown(tmp_path / "a.jpg")[..., 0], picture())
    for format_, name in {"GIF": "GIF", "JPEG2000": "JPEG 2000", "PDF": "PDF"}.items():
        Image.fromarray(picture()).save(tmp_path / "b.jpg", format_)
        with pytest.raises(ImageError, match=f"b.jpg is {name}"):
            read_scan(tmp_path / "b.jpg")
