import csv
from collections import Counter

import numpy as np
import pytest

from wardround.imaging.prepare import prepare_case
from wardround.imaging.reader import read_volume
from wardround.protocol.study import read_study
from wardround_cli.demo.phantoms import write_phantom_study


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantom_study(folder)
    return folder


@pytest.fixture(scope="module")
def sites(folder):
    return {
        sheet.parent: list(csv.DictReader(sheet.read_text().splitlines()))
        for sheet in sorted(folder.glob("*/labels.csv"))
    }


def test_classes_grow_and_scanners_differ(sites):
    trained = [Counter(row["label"] for row in rows if row["split"] == "train") for rows in sites.values()]
    assert [len(counts) for counts in trained] == [2, 3, 4]
    assert min(min(counts.values()) for counts in trained) >= 6
    volumes = [read_volume(site / rows[0]["path"]) for site, rows in sites.items()]
    assert [volume.format[:5] for volume in volumes] == ["DICOM", "NIfTI", "NIfTI"]
    assert len({tuple(volume.spacing_mm) for volume in volumes}) == 3


def test_lesions_lie_off_centre_and_get_a_close_up_at_every_site(folder, sites):
    study = read_study(folder / "study.toml")
    for site, rows in sites.items():
        cases = [prepare_case(study, {"path": site / row["path"]}) for row in rows[:4]]
        places_mm = np.array([case.layouts[0].spots_mm[0] for case in cases])
        assert np.linalg.norm(places_mm, axis=1).mean() > 18
        assert np.ptp(places_mm, axis=0).max() > 18
        assert np.mean([case.pixels[0, -2, 2] for case in cases]) > 140
