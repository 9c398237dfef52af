"""A model's label sets on `test` rows, and how many of those and of other pictures it calls unfamiliar."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.tables import table
from wardround.cases.listing import open_listing
from wardround.cases.rows import Row
from wardround.imaging.reader import read_volume
from wardround.imaging.scans import to_bytes
from wardround.model.predictor import Predictor
from wardround_cli.simulation.data_folder import read_data_folder

STRANGERS = 100


def rows_of(folder: Path) -> Iterator[tuple[Row, Path]]:
    """Of every site, each with its first input."""
    data = read_data_folder(folder, None)
    for site in data.sites.values():
        listing = open_listing(site, data.study)
        for row in (row for row in listing.rows() if isinstance(row, Row)):
            yield row, Path(listing.folder.full(listing.folder.find(row.paths[0])))


def strangers(folder: Path, scratch: Path) -> Iterator[Path]:
    """Some of another set's pictures, or the middle slices of its volumes."""
    paths = [path for _, path in rows_of(folder)]
    has_volumes = read_data_folder(folder, None).study.kind == "volume"
    for path in np.random.default_rng(0).permutation(paths)[:STRANGERS]:
        if has_volumes:
            voxels = read_volume(path).voxels
            middle = voxels[:, :, voxels.shape[2] // 2].T
            Image.fromarray(to_bytes(middle, *np.percentile(middle, (0.5, 99.5)))).save(path := scratch / "slice.png")
        yield path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="of a study on pictures; `wardround simulate` names its folder")
    parser.add_argument("data", type=Path, help="the sites that taught it")
    parser.add_argument("others", type=Path, nargs="*", help="data folders of other studies")
    options = parser.parse_args()
    predictor = Predictor(options.model)
    tested = [
        (row.label, predictor.predict({"path": path})) for row, path in rows_of(options.data) if row.split == "test"
    ]
    print(f"Right labels: {np.mean([each.label == label for label, each in tested]):.1%}")
    print(f"Label sets that hold the truth: {np.mean([label in each.label_set for label, each in tested]):.1%}")
    print(f"Their mean size: {np.mean([len(each.label_set) for _, each in tested]):.2f}\n")
    unfamiliar = {"test rows": [each.unfamiliar for _, each in tested]}
    with TemporaryDirectory() as scratch:
        for other in options.others:
            answers = (predictor.predict({"path": path}) for path in strangers(other, Path(scratch)))
            unfamiliar[other.name] = [each.unfamiliar for each in answers]
    print(
        table(["Pictures", "Unfamiliar"], ([name, f"{sum(each)} of {len(each)}"] for name, each in unfamiliar.items()))
    )


if __name__ == "__main__":
    main()
