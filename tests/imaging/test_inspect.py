import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image

from tests.imaging import writers
from tests.imaging.writers import phantom, picture


def inspect(*arguments):
    command = [sys.executable, "-m", "wardround_cli", "inspect", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_series_is_described_and_saved_as_read(tmp_path):
    voxels, affine = phantom(9)
    series = writers.write_series(tmp_path / "series", writers.classic_series(voxels, affine))
    (series / "notes.txt").write_text("Exported")
    result = inspect(series, "--save", tmp_path / "saved.nii.gz")
    assert result.returncode == 0
    for fact in ("volume", "22 x 17 x 9", "1.1 x 1.7 x 2.9", "RAS", "1 stray"):
        assert fact in result.stdout
    saved = nibabel.load(tmp_path / "saved.nii.gz")
    assert np.array_equal(saved.get_fdata(), voxels)
    assert np.allclose(saved.affine, affine, atol=1e-4)


def test_an_image_is_saved_at_its_own_size(tmp_path):
    path = writers.write_dicom(tmp_path / "image", writers.dicom_image(picture()))
    result = inspect(path, "--save", tmp_path / "saved.png", "--json")
    assert json.loads(result.stdout)["shape"] == [17, 22]
    assert np.array_equal(Image.open(tmp_path / "saved.png"), picture())


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [("blank.png", "out.png", "blank"), ("a.png", "out.nii.gz", "2D image"), ("a.png", "a.png", "overwrite")],
)
def test_a_refusal_exits_with_2_and_the_cause(tmp_path, source, target, cause):
    Image.new("L", (9, 9)).save(tmp_path / "blank.png")
    Image.fromarray(picture()).save(tmp_path / "a.png")
    result = inspect(tmp_path / source, "--save", tmp_path / target)
    assert result.returncode == 2
    assert cause in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.glob("out*"))
