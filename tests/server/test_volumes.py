"""A study with two named inputs and a mask, from the form's fields to the command."""

import json
import shutil
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from tests.server.harness import InProcessLink, coordinator, problem, served, study_settings
from wardround import InputError, load
from wardround.model.predictor import Predictor

PREDICTIONS = "/v1/studies/lesions/predictions"


def voxels(radius, seed):
    ball = radius > np.linalg.norm(np.indices((16, 16, 12)).T - (8, 8, 6), axis=-1).T
    return (400 * ball + np.random.default_rng(seed).uniform(0, 100, ball.shape)).astype(np.uint16)


def write_nifti(path, array):
    nibabel.save(nibabel.Nifti1Image(array, np.diag([-1.0, -1, 1, 1])), path)
    return path


def write_series(folder, array):
    folder.mkdir()
    series = generate_uid()
    for index in range(array.shape[2]):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.SOPClassUID, image.SeriesInstanceUID, image.Modality = MRImageStorage, series, "MR"
        image.PatientName, image.PixelSpacing = "Roe^Jane", [1, 1]
        image.ImageOrientationPatient, image.ImagePositionPatient = [1, 0, 0, 0, 1, 0], [0, 0, index]
        image.set_pixel_data(array[:, :, index].T.copy(), "MONOCHROME2", 16)
        image.save_as(folder / f"{index}.dcm", enforce_file_format=True)
    return folder


@pytest.fixture(scope="module")
def lesions(own_machine, tmp_path_factory, tiny_backbone):
    root = tmp_path_factory.mktemp("lesions")
    (site := root / "east").mkdir()
    mask, rows = write_nifti(site / "mask.nii", (voxels(5, 0) > 200).astype(np.uint8)), ["t1,t2,mask,label,patient"]
    for index in range(20):
        write_nifti(site / f"{index}-t1.nii", voxels(2 + 3 * (index % 2), index))
        write_nifti(site / f"{index}-t2.nii", voxels(3, 100 + index))
        rows.append(f"{index}-t1.nii,{index}-t2.nii,mask.nii,{('small', 'large')[index % 2]},p{index}")
    (site / "labels.csv").write_text("\n".join(rows))
    settings = {"name": "lesions", "kind": "volume", "inputs": ["t1", "t2"], "mask": True, "slices_per_plane": 1}
    with coordinator(root / "state", InProcessLink(root / "sites")) as client:
        client.ok("POST", "/v1/studies", study_settings(tiny_backbone, labels=["small", "large"], **settings))
        client.offer("east", client.enrol("east"), site, "lesions")
        assert client.ended(client.start_round("east/main", study="lesions"), "lesions")["error"] is None
        t1, t2 = write_series(root / "t1", voxels(5, 50)), write_nifti(root / "t2.nii.gz", voxels(3, 51))
        model = client.service.study("lesions")[1]
        expected = Predictor(model).predict({"t1": t1, "t2": t2}, mask).model_dump(mode="json")
        yield SimpleNamespace(client=client, t1=t1, t2=t2, mask=mask, model=model, expected=expected)


def test_parts_of_one_field_make_a_series(lesions):
    files = [("T1", path.read_bytes()) for path in sorted(lesions.t1.iterdir(), reverse=True)]
    files += [("mask", lesions.mask.read_bytes()), ("t2", lesions.t2.read_bytes())]
    assert lesions.client.post(PREDICTIONS, files=files).json() == lesions.expected


def test_one_volume_of_a_4d_scan_is_picked_and_a_second_scan_is_refused(lesions, tmp_path):
    phases = write_nifti(tmp_path / "phases.nii", np.stack([voxels(5, 7), voxels(3, 51)], axis=-1))
    files = [("t1", path.read_bytes()) for path in lesions.t1.iterdir()]
    files += [("mask", lesions.mask.read_bytes()), ("t2", phases.read_bytes())]
    assert problem(lesions.client.post(PREDICTIONS, files=files), 422)["choices"] == {"phase": ["1", "2"]}
    picked = lesions.client.post(f"{PREDICTIONS}?pick=t2.phase=2", files=files).json()
    assert picked["classes"] == lesions.expected["classes"]
    assert problem(lesions.client.post(f"{PREDICTIONS}?pick=phase", files=files), 422)["code"] == "rule_invalid"
    both = [*files, ("t1", lesions.t2.read_bytes())]
    assert problem(lesions.client.post(PREDICTIONS, files=both), 422)["code"] == "several_images"


def test_a_missing_input_is_named(lesions):
    refusal = problem(lesions.client.post(PREDICTIONS, files={"t2": lesions.t2.read_bytes()}), 422)
    assert "needs t1, mask" in refusal["cause"] and "-F t1=@FILE -F t2=@FILE -F mask=@FILE" in refusal["remedy"]


def test_the_command_never_guesses_which_path_is_which_input(lesions, wardround):
    predict = "predict", "--model", lesions.model
    t1, t2 = f"t1={lesions.t1}", f"t2={lesions.t2}"
    assert "t1=PATH t2=PATH" in wardround(*predict, lesions.t1, lesions.t2, status=2).err
    assert "lacks the input t2" in wardround(*predict, t1, t2, t1, status=2).err
    assert "one mask for each case" in wardround(*predict, t1, t2, status=2).err


def test_a_sheet_lists_many_cases_with_their_inputs_and_masks(lesions, wardround, tmp_path):
    shutil.copytree(lesions.t1, tmp_path / "Scans" / "T1")
    lines = ["Cases of May", "", "Remark;Mask;T2;T1", f"a;{lesions.mask};{lesions.t2};scans\\t1"]
    lines += [f"b;{lesions.mask};{lesions.t2};absent", f"c;;{lesions.t2};{lesions.t1}"]
    (sheet := tmp_path / "cases.csv").write_text("\r\n".join(lines), "utf-16")
    predict = "predict", "--model", lesions.model, "--sheet", sheet
    found, absent, unmasked = json.loads(wardround(*predict, "--json", status=2).out)
    assert found == {"path": f"{tmp_path}/Scans/T1 + {lesions.t2}", **lesions.expected}
    assert (absent["path"], absent["error"]["code"]) == (f"{sheet}, row 5", "missing")
    assert unmasked["error"]["cause"] == "The mask is empty."
    sheet.write_text("t1,mask\na,b")
    assert 'has no column "t2"' in wardround(*predict, status=2).err
    sheet.write_text("t1,t2,T2,mask\na,b,c,d")
    assert "could each be the t2" in wardround(*predict, status=2).err


def test_python_takes_named_inputs_and_a_mask(lesions):
    model = load(lesions.model)
    answer = model.predict({"t2": str(lesions.t2), "T1": lesions.t1}, mask=str(lesions.mask), heat_map=True)
    assert answer.model_dump(mode="json") | {"heat_map": None} == lesions.expected
    assert len({(view.input, view.plane) for view in answer.heat_map}) == 6
    with pytest.raises(InputError, match='"t1": PATH, "t2": PATH'):
        model.predict(lesions.t1, mask=lesions.mask)


def test_a_served_model_and_the_offline_command_agree_with_the_predictor(lesions, wardround, tmp_path, monkeypatch):
    case = f"t2={lesions.t2}", f"t1={lesions.t1}", "--mask", lesions.mask, "--json"
    expected = [{"path": f"{lesions.t1} + {lesions.t2}", **lesions.expected}]
    assert json.loads(wardround("predict", "--model", lesions.model, *case).out) == expected
    monkeypatch.setenv("WARDROUND_STATE", str(tmp_path / "ward"))
    with served(tmp_path / "ward", "--model", lesions.model):
        (answer,) = json.loads(wardround("predict", *case).out)
    # The other process may split its sums over another number of threads.
    assert answer["classes"] == [pytest.approx(item, abs=1e-4) for item in lesions.expected["classes"]]
