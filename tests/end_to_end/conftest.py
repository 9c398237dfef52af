import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage

from tests.end_to_end.commands import Background, wardround

COLOURS = {"red": (190, 70, 70), "green": (70, 190, 70), "blue": (70, 70, 190)}


def write_dicom(path, pixels, patient):
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, "RGB", 8)
    file.SOPClassUID, file.Modality = SecondaryCaptureImageStorage, "XC"
    file.PatientID, file.PatientName, file.InstitutionName = patient, "SECRET-NAME", "SECRET-HOSPITAL"
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.save_as(path, enforce_file_format=True)


def write_site(folder, labels, rng, training=8, named=None):
    """`named` gives the label that the sheet has for each colour, where it is another."""
    folder.mkdir(parents=True)
    rows = ["front,side,label,patient,split"]
    for label in labels:
        for index, split in enumerate(["train"] * training + ["val"] * 5 + ["test"] * 3):
            files = [f"SECRET-FILE-{label}-{index}-{view}" for view in ("front.png", "side.dcm")]
            front, side = rng.normal(COLOURS[label], 30, (2, 32, 32, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(front).save(folder / files[0])
            patient = f"SECRET-PATIENT-{folder.name}-{label}-{index}"
            write_dicom(folder / files[1], side, patient)
            rows.append(",".join([*files, named[label] if named else label, patient, split]))
    (folder / "labels.csv").write_text("\n".join(rows))


@pytest.fixture(scope="session")
def data(tmp_path_factory, tiny_backbone):
    """Two sites; the second brings a new class. Every path, patient id and DICOM header holds the word SECRET."""
    folder, rng = tmp_path_factory.mktemp("SECRET-FOLDER"), np.random.default_rng(0)
    write_site(folder / "north", ["green", "red"], rng)
    write_site(folder / "south", ["blue", "green", "red"], rng)
    settings = {"name": "colours", "kind": "image", "inputs": ["front", "side"], "size_px": 32}
    settings |= {"backbone": str(tiny_backbone), "recipe.epochs": 2, "recipe.max_rank": 8}
    (folder / "study.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()))
    return folder


@pytest.fixture(scope="session")
def simulated_model(data, tmp_path_factory):
    done = wardround("simulate", data, "--state", tmp_path_factory.mktemp("simulation"), "--json")
    return Path(json.loads(done.stdout)["model"])


@pytest.fixture(scope="module")
def background(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("logs"), []

    def start(*arguments, env=None):
        started.append(Background(folder / f"{len(started)}-{arguments[0]}.log", *arguments, env=env))
        return started[-1]

    yield start
    for each in reversed(started):
        each.end()
