import csv
from collections import Counter

import numpy as np
import pytest

from tests.imaging.writers import pixels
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


def test_the_last_sites_class_means_tell_the_lesions_apart_at_every_site(folder, sites):
    study = read_study(folder / "study.toml")

    def centre(site, row):
        return pixels(study, site / row["path"])[..., 28:84, 28:84].astype(float)

    last = max(sites)
    trained = [row for row in sites[last] if row["split"] == "train"]
    means = {
        label: np.mean([centre(last, row) for row in trained if row["label"] == label], axis=0)
        for label in {row["label"] for row in trained}
    }
    for site, rows in sites.items():
        tested = [(centre(site, row), row["label"]) for row in rows if row["split"] == "test"]
        hits = [min(means, key=lambda name: np.std(means[name] - seen)) == label for seen, label in tested]
        assert len(hits) == 12 and np.mean(hits) >= 0.9
