"""The files of the demo's curl command give the pixels that the site read."""

import nibabel
import numpy as np
import pytest

from wardround.imaging.prepare import prepare_case
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround_cli.demo.example import write_example
from wardround_client.dataset.domain import open_domain


def write_volumes(folder, names):
    rng = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(rng.integers(0, 999, (12, 12, 12), np.int16), np.eye(4)), folder / name)


@pytest.mark.parametrize("masked", [False, True], ids=["class folders", "sheet with a mask"])
def test_the_example_is_the_chosen_case(tmp_path, masked):
    folder, names = tmp_path / "site", [f"{label}/{label}{index}.nii" for label in "ab" for index in range(12)]
    write_volumes(folder, names)
    if masked:
        mask = np.pad(np.ones((4, 5, 6), np.uint8), ((2, 6), (3, 4), (5, 1)))
        nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), folder / "mask.nii")
        rows = [f"{name},mask.nii,{name[0]},{name},train" for name in names]
        (folder / "labels.csv").write_text("\n".join(["path,mask,label,patient,split", *rows]))
    study = Study(name="volumes", kind="volume", mask=masked, size_px=16)
    domain = open_domain(folder, study, [Label(id=0, name="a"), Label(id=1, name="b")], tmp_path / "cache")
    files = write_example(study, folder, tmp_path / "cache", domain.cases[7], tmp_path / "example")
    assert set(files) == ({"file", "mask"} if masked else {"file"})
    assert np.array_equal(prepare_case(study, {"path": files["file"]}, files.get("mask")).pixels, domain.pixels([7])[0])
