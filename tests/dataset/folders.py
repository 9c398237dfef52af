"""Small labelled folders, and the two ways in: `site check --json` and `open_domain`."""

import csv
import io
import json

import numpy as np
import pydicom
import typer
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from typer.testing import CliRunner

from wardround.errors import WardroundError
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround_cli.site.check import check
from wardround_client.dataset.domain import open_domain

STUDY = Study(name="spots", kind="image", size_px=16)
NAMES = ("nävus", "basal cell carcinoma")
HEADER = ["path", "label", "patient", "split"]


def write_image(path, seed):
    """16 x 16, so that the model sees these very pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels.transpose(2, 0, 1)


def write_series(folder, seed, slices=1, **header):
    folder.mkdir(parents=True, exist_ok=True)
    series = generate_uid()
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 999, (slices, 8, 8), np.uint16)):
        file = pydicom.Dataset()
        file.set_pixel_data(pixels, "MONOCHROME2", 16)
        file.SOPClassUID, file.SeriesInstanceUID, file.Modality = MRImageStorage, series, "MR"
        file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, index], [1, 0, 0, 0, 1, 0]
        file.PixelSpacing = [1, 1]
        file.update(header)
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.save_as(folder / f"IM{seed}_{index}", enforce_file_format=True)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


class Site:
    """24 cases of two classes, one patient each; the last four are in test."""

    def __init__(self, root):
        self.folder, self.state = root / "site", root / "state"
        self.study_file = root / "study.toml"
        self.study_file.write_text('name = "spots"\nkind = "image"\nsize_px = 16\n')
        self.folder.mkdir()
        self.rows = []

    def fill(self):
        for index in range(24):
            self.add(NAMES[index % 2], f"{index:03}", "train" if index < 20 else "test")
        return self.save()

    def add(self, label, patient, split, seed=None):
        index = len(self.rows)
        write_image(self.folder / f"images/im{index}.png", index if seed is None else seed)
        self.rows.append([f"images/im{index}.png", label, patient, split])
        return self

    def save(self, header=HEADER):
        return self.write("labels.csv", as_csv([header, *(row[: len(header)] for row in self.rows)]))

    def write(self, name, text, encoding="utf-8"):
        (self.folder / name).write_bytes(text.encode(encoding))
        return self

    def open(self, names=NAMES, study=STUDY, **options):
        labels = [Label(id=index, name=name) for index, name in enumerate(names)]
        return open_domain(self.folder, study, labels, self.state / "cache", **options)

    def run(self, *options):
        app = typer.Typer()
        app.command()(check)
        result = CliRunner().invoke(app, [str(self.folder), "--state", str(self.state), *options])
        if result.exception and not isinstance(result.exception, WardroundError):
            raise result.exception
        return result

    def check(self, *options):
        result = self.run("--json", *options)
        report = json.loads(result.stdout)
        assert report["ok"] == (result.exit_code == 0)
        return report


def kinds(report):
    return [(problem["kind"], problem["row"]) for problem in report["problems"]]


def refusal(report):
    assert not report["ok"]
    return report["problems"][-1]["kind"], report["problems"][-1]["cause"]
