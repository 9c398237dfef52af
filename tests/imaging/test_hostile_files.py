"""Files that are damaged, or made to exhaust the reader."""

import gzip
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from tests.imaging import writers
from tests.imaging.test_masks_and_formats import write_itk
from tests.imaging.writers import IMAGES, VOLUMES, dicom_image, phantom, picture, refusal, write_dicom
from wardround.errors import ImageError
from wardround.imaging.reader import read_scan

PREAMBLE = bytes(128) + b"DICM"

REFUSE_ALL = """
import json, pathlib, sys
from wardround.imaging.prepare import ImageError, Study, prepare_case
codes = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        prepare_case(Study(name="a", kind="image" if "2d" in path.name else "volume"), {"path": path})
    except ImageError as error:
        codes[path.name] = error.code
peak_kb = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
print(json.dumps([codes, peak_kb, sorted({"torch", "monai"} & set(sys.modules))]))
"""


def write_zip(path, name, chunks, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive, archive.open(name, "w") as entry:
        for chunk in chunks:
            entry.write(chunk)


def nifti_header(shape):
    header = nibabel.Nifti2Image(*phantom()).header
    header.set_data_shape(shape)
    return header.binaryblock + bytes(1000)


def png_header(side):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(99))]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def write_hostile_files(folder):
    """The code with which each of the files must be refused."""
    write_zip(folder / "bomb.zip", "IM1", [bytes(1 << 20)] * 140)
    write_zip(folder / "empty-elements.zip", "IM1", [PREAMBLE, *[bytes(1 << 20)] * 30])
    write_zip(folder / "bzip2.zip", "IM1", [PREAMBLE], zipfile.ZIP_BZIP2)
    for index, name in enumerate(["../IM1", "/tmp/IM1", "a\\..\\..\\IM1", "C:\\IM1"]):
        write_zip(folder / f"escape-{index}.zip", name, [PREAMBLE])
    for file, count, width in [("many.zip", 20_001, 1), ("long-index.zip", 200, 50_000)]:
        with zipfile.ZipFile(folder / file, "w") as archive:
            for index in range(count):
                archive.writestr(f"{index:0{width}}", b"")
    (folder / "huge.nii.gz").write_bytes(gzip.compress(nifti_header((30_000, 30_000, 30_000))))
    (folder / "hollow.nii.gz").write_bytes(gzip.compress(nifti_header((660, 660, 660))))
    (folder / "huge-2d.png").write_bytes(png_header(60_000))
    (folder / "large-2d.png").write_bytes(png_header(12_000))
    write_dicom(folder / "huge-2d.dcm", dicom_image(picture(), Rows=65_535, Columns=65_535))
    write_dicom(folder / "hollow-2d.dcm", dicom_image(picture(), uid.RLELossless, Rows=8000, Columns=8000))
    enhanced = writers.enhanced_image(*phantom(), uid.ExplicitVRLittleEndian, range(9))
    enhanced.NumberOfFrames = 2_000_000_000
    write_dicom(folder / "frames.dcm", enhanced)
    inner = dicom_image(picture(), uid.JPEGLSLossless)
    inner.PixelData = inner.PixelData.replace(struct.pack(">HH", 22, 17), struct.pack(">HH", 60_000, 60_000))
    write_dicom(folder / "codestream-2d.dcm", inner)
    write_dicom(
        folder / "deflated-2d.dcm", dicom_image(np.zeros((8400, 8400), "u1"), uid.DeflatedExplicitVRLittleEndian)
    )
    too_large = ["empty-elements.zip", "huge.nii.gz", "huge-2d.png", "large-2d.png", "huge-2d.dcm", "frames.dcm"]
    return {
        "bomb.zip": "zip_too_large",
        "bzip2.zip": "zip_unsupported",
        **{f"escape-{index}.zip": "zip_unsafe" for index in range(4)},
        **dict.fromkeys(["many.zip", "long-index.zip"], "too_many_files"),
        **dict.fromkeys([*too_large, "deflated-2d.dcm"], "image_too_large"),
        **dict.fromkeys(["hollow.nii.gz", "hollow-2d.dcm", "codestream-2d.dcm"], "image_damaged"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_hostile_files_are_refused_in_little_memory_and_before_torch_loads(tmp_path):
    expected = write_hostile_files(tmp_path)
    codes, peak_kb, heavy = json.loads(subprocess.check_output([sys.executable, "-c", REFUSE_ALL, tmp_path]))
    assert codes == expected
    assert peak_kb < 500_000
    assert heavy == []


@pytest.fixture(scope="module")
def good_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    for suffix in ("jpg", "png", "tif", "bmp", "webp"):
        Image.fromarray(np.tile(picture(), (3, 3))).save(folder / f"2d.{suffix}")
    for syntax in writers.LOSSLESS_SYNTAXES:
        write_dicom(folder / f"2d-{syntax}", dicom_image(np.tile(picture(), (3, 3)), syntax))
    write_dicom(folder / "enhanced", writers.enhanced_image(*phantom(), uid.ExplicitVRLittleEndian, range(9)))
    writers.write_nifti(folder / "scan.nii", *phantom())
    writers.write_nifti(folder / "scan.nii.gz", *phantom())
    for suffix in ("nrrd", "mha"):
        write_itk(folder / f"scan.{suffix}", phantom()[0])
    series = writers.write_series(tmp_path_factory.mktemp("series"), writers.classic_series(*phantom()))
    writers.write_zip(folder / "series.zip", series)
    return sorted(folder.iterdir())


@pytest.mark.filterwarnings("ignore")
@given(share=st.floats(0, 0.95))
def test_a_file_that_is_cut_off_is_refused(good_files, tmp_path_factory, share):
    cut = tmp_path_factory.getbasetemp() / "cut"
    for path in good_files:
        cut.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        error = refusal(IMAGES if "2d" in path.name else VOLUMES, cut)
        assert error.code in ("image_damaged", "not_an_image"), path.name


@pytest.mark.filterwarnings("ignore")
@given(changes=st.dictionaries(st.integers(0, 900), st.integers(0, 255), min_size=1, max_size=4))
def test_changed_bytes_give_a_scan_or_a_refusal_that_names_the_file(good_files, tmp_path_factory, changes):
    changed = tmp_path_factory.getbasetemp() / "changed"
    for path in good_files:
        content = bytearray(path.read_bytes())
        for position, value in changes.items():
            content[position % len(content)] = value
        changed.write_bytes(content)
        try:
            assert read_scan(changed).name == "changed" or path.suffix == ".zip"
        except ImageError as error:
            assert "changed" in error.cause and error.cause.isprintable()


def test_a_changed_voxel_fails_the_gzip_checksum(tmp_path):
    content = bytearray(gzip.compress(nibabel.Nifti1Image(*phantom()).to_bytes(), compresslevel=0))
    content[-100] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(content)
    assert refusal(VOLUMES, tmp_path / "scan.nii.gz").code == "image_damaged"
