"""However one object is stored or sent, the model sees the same pixels."""

import gzip

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from tests.imaging import writers
from tests.imaging.writers import IMAGES, PATIENT, VOLUMES, changed, difference, phantom, picture, pixels
from wardround.errors import ImageError
from wardround.imaging.upload import for_upload

orders = st.permutations([0, 1, 2])
flips = st.tuples(st.booleans(), st.booleans(), st.booleans())
syntaxes = st.sampled_from(writers.LOSSLESS_SYNTAXES)


def uploaded_pixels(study, path, folder, mask=None):
    sent = {}
    for field, (name, content) in for_upload(study, {"path": path}, mask).files.items():
        sent[field] = folder / f"{field}-{name}"
        sent[field].write_bytes(content)
    return pixels(study, sent["path"], sent.get("mask"))


def store(folder, container, voxels, affine, syntax, random):
    order = random.sample(range(voxels.shape[2]), voxels.shape[2])
    if container == "nifti-1":
        return writers.write_nifti(folder / "scan.nii.gz", voxels[..., None], affine)
    if container == "nifti-2":
        image = nibabel.Nifti2Image(2 * voxels + 6, affine, nibabel.Nifti2Header(endianness=">"), dtype=">i2")
        image.header.set_slope_inter(0.5, -3)
        image.to_filename(folder / "scan.nii")
        return (folder / "scan.nii").rename(folder / "scan.jpg")
    if container == "enhanced":
        return writers.write_dicom(folder / "scan", writers.enhanced_image(voxels, affine, syntax, order))
    images = writers.classic_series(voxels, affine, syntax)
    series = writers.write_series(folder / "series", [images[k] for k in order])
    return writers.write_zip(folder / "series.zip", series) if container == "zip" else series


@pytest.mark.parametrize("container", ["nifti-1", "nifti-2", "classic", "enhanced", "zip"])
@settings(max_examples=10)
@given(
    degrees=st.sampled_from([0, 9, 31]),
    stacking=st.tuples(orders, flips),
    mask_stacking=st.none() | st.tuples(orders, flips),
    syntax=syntaxes,
    random=st.randoms(use_true_random=False),
    size_px=st.sampled_from([16, 32]),
)
def test_a_volume_gives_one_tensor(
    tmp_path_factory, container, degrees, stacking, mask_stacking, syntax, random, size_px
):
    folder = tmp_path_factory.mktemp("volume")
    voxels, affine = phantom(degrees)
    study, plain_mask, mask = changed(VOLUMES, size_px=size_px), None, None
    if mask_stacking:
        study, marks = changed(study, mask=True, field_of_view_mm=25), (voxels > 550).astype(np.uint8)
        plain_mask = writers.write_nifti(folder / "plain-mask.nii", marks, affine)
        mask = writers.write_nifti(folder / "mask.nii", *writers.restack(marks, affine, *mask_stacking))
    expected = pixels(study, writers.write_nifti(folder / "plain.nii", voxels, affine), plain_mask)

    path = store(folder, container, *writers.restack(voxels, affine, *stacking), syntax, random)
    found = pixels(study, path, mask)

    assert found.shape == (1, 9, 3, size_px, size_px)
    assert difference(found, expected) <= 1  # Headers round positions, which can tip a grey level.
    assert np.array_equal(uploaded_pixels(study, path, folder, mask), found)


@pytest.mark.parametrize("axis", range(3))
def test_a_mirrored_volume_gives_another_tensor(tmp_path, axis):
    voxels, affine = phantom()
    plain = writers.write_nifti(tmp_path / "plain.nii", voxels, affine)
    mirrored = writers.write_nifti(tmp_path / "mirrored.nii", np.flip(voxels, axis), affine)
    assert difference(pixels(VOLUMES, plain), pixels(VOLUMES, mirrored)) > 100


# How a picture lies in its file under each EXIF orientation.
STORED_AS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).T,
    8: lambda upright: np.rot90(upright, -1),
}


@settings(max_examples=80)
@given(
    format_=st.sampled_from(["PNG", "TIFF", "BMP"]),
    mode=st.sampled_from(["L", "P", "RGB", "RGBA", "LA", "CMYK", "I;16", "12 bits"]),
    orientation=st.sampled_from(list(STORED_AS)),
)
def test_a_photograph_gives_one_tensor(tmp_path_factory, format_, mode, orientation):
    folder = tmp_path_factory.mktemp("photograph")
    if mode == "CMYK" or (format_ == "BMP" and mode not in ("L", "P", "RGB")):
        format_ = "TIFF"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = picture() if format_ == "BMP" else STORED_AS[orientation](picture())
    if full_scale := {"I;16": 65535, "12 bits": 4095}.get(mode):
        image = Image.fromarray(np.rint(stored / 255 * full_scale).astype(np.uint16))
    else:
        image = Image.fromarray(stored).convert(mode)
    image.save(folder / "photograph", format_, exif=exif)

    expected = np.asarray(Image.fromarray(picture()).resize((32, 32), Image.Resampling.BICUBIC))
    for found in (pixels(IMAGES, folder / "photograph"), uploaded_pixels(IMAGES, folder / "photograph", folder)):
        assert np.array_equal(found, np.broadcast_to(expected, (1, 1, 3, 32, 32)))


@pytest.mark.parametrize("syntax", writers.LOSSLESS_SYNTAXES)
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2", "RGB"])
def test_a_dicom_image_gives_the_tensor_of_its_png(tmp_path, syntax, photometric):
    shown = np.dstack([picture(), picture()[::-1], 255 - picture()]) if photometric == "RGB" else picture()
    Image.fromarray(shown).save(tmp_path / "shown.png")
    image = writers.dicom_image(255 - shown if photometric == "MONOCHROME1" else shown, syntax, photometric)
    path = writers.write_dicom(tmp_path / "image", image)
    assert np.array_equal(pixels(IMAGES, path), pixels(IMAGES, tmp_path / "shown.png"))


def test_an_upload_carries_no_identifying_text(tmp_path):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.ImageDescription] = PATIENT
    text.add_text("Patient", PATIENT)
    Image.fromarray(picture()).save(tmp_path / f"{PATIENT}.png", exif=exif, pnginfo=text, icc_profile=b"ward")
    volume = nibabel.Nifti1Image(*phantom())
    volume.header["descrip"] = PATIENT
    volume.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", PATIENT.encode()))
    volume.to_filename(tmp_path / f"{PATIENT}.nii")
    sources = [
        (IMAGES, tmp_path / f"{PATIENT}.png"),
        (IMAGES, writers.write_dicom(tmp_path / f"{PATIENT}.dcm", writers.dicom_image(picture()))),
        (VOLUMES, tmp_path / f"{PATIENT}.nii"),
        (VOLUMES, writers.write_series(tmp_path / PATIENT, writers.classic_series(*phantom()))),
    ]
    for study, path in sources:
        name, content = for_upload(study, {"path": path}).files["path"]
        content = gzip.decompress(content) if name.endswith(".gz") else content
        assert PATIENT.encode() not in name.encode() + content
        assert b"iCCP" not in content


def test_an_upload_keeps_the_readers_notes_and_refuses_two_patients(tmp_path):
    study = writers.changed(VOLUMES, inputs=("t1", "t2"))
    first = writers.write_series(tmp_path / "first", writers.classic_series(*phantom()))
    other = writers.write_series(tmp_path / "other", writers.classic_series(*phantom(), PatientID="another"))
    (first / "readme.txt").write_text("exported on Monday")
    assert "Left out" in for_upload(study, {"t1": first, "t2": first}).notes[0]
    with pytest.raises(ImageError, match="different patient ids"):
        for_upload(study, {"t1": first, "t2": other})
