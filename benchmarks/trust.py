"""A model's label sets on `test` rows, and how many cases it calls unfamiliar: at the sites that taught it, at a site
that never taught, and among other studies' pictures.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks import options
from benchmarks.cohorts import untrained
from benchmarks.tables import table
from wardround.cases.listing import open_listing
from wardround.cases.rows import Row
from wardround.imaging.reader import read_volume
from wardround.imaging.scans import to_bytes
from wardround.learning.familiarity import is_unfamiliar
from wardround.model.predictor import Predictor
from wardround.model.version import read_manifest
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_cli.simulation.replay import Cohort, Replay, cohorts_of
from wardround_client.consent.policy import Policy

STRANGERS = 100


def rows_of(data: DataFolder) -> Iterator[tuple[str, Row, list[Path]]]:
    """Of every site, each with the site's name and its files: the inputs, and then any mask."""
    for name, site in data.sites.items():
        listing = open_listing(site, data.study)
        for row in (row for row in listing.rows() if isinstance(row, Row)):
            yield name, row, [Path(listing.folder.full(listing.folder.find(path))) for path in row.paths]


def strangers(folder: Path, scratch: Path) -> Iterator[Path]:
    """Some of another set's pictures, or the middle slices of its volumes."""
    data = read_data_folder(folder, None)
    for path in np.random.default_rng(0).permutation([paths[0] for _, _, paths in rows_of(data)])[:STRANGERS]:
        if data.study.kind == "volume":
            voxels = read_volume(path).voxels
            middle = voxels[:, :, voxels.shape[2] // 2].T
            Image.fromarray(to_bytes(middle, *np.percentile(middle, (0.5, 99.5)))).save(scratch / "slice.png")
            yield scratch / "slice.png"
        else:
            yield path


def never_taught(cohorts: Sequence[Cohort], absent: Cohort, policy: Policy) -> list[bool]:
    """Whether each of the `absent` site's test cases is unfamiliar to a frozen study of the others."""
    with Replay([untrained(each) for each in cohorts if each is not absent], policy, seed=0) as replay:
        model = replay.published[-1] if replay.published else None
    return is_unfamiliar(absent.sample.embeddings[absent.tested], model.familiar).tolist() if model else []


def _share(unfamiliar: Sequence[bool]) -> str:
    return f"{sum(unfamiliar)} of {len(unfamiliar)} ({np.mean(unfamiliar):.1%})" if unfamiliar else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="`wardround simulate` names its folder")
    parser.add_argument("data", type=Path, help="the sites that taught it")
    parser.add_argument("others", type=Path, nargs="*", help="data folders of other studies, for a model of pictures")
    options.add_state(parser)
    given = parser.parse_args()
    predictor, data = Predictor(given.model), read_data_folder(given.data, given.study)
    inputs = data.study.inputs
    tested = [
        (site, row.label, predictor.predict(dict(zip(inputs, paths, strict=False)), *paths[len(inputs) :]))
        for site, row, paths in rows_of(data)
        if row.split == "test"
    ]
    print(f"Right labels: {np.mean([each.label == label for _, label, each in tested]):.1%}")
    print(f"Label sets that hold the truth: {np.mean([label in each.label_set for _, label, each in tested]):.1%}")
    print(f"Their mean size: {np.mean([len(each.label_set) for _, _, each in tested]):.2f}\n")

    first = read_manifest(given.model).domains[0]
    policy = Policy(level=first.policy or "trusting", epsilon=first.epsilon)
    cohorts, rows = cohorts_of(Simulation(data, given.state)), []
    for cohort in cohorts:
        taught = [each.unfamiliar for site, _, each in tested if site == cohort.name]
        rows.append([cohort.name, _share(taught), _share(never_taught(cohorts, cohort, policy))])
    print(table(["Unfamiliar test cases", "To this model", "Had the site never taught"], rows))

    rows = []
    with TemporaryDirectory() as scratch:
        for other in given.others:
            answers = (predictor.predict({inputs[0]: path}) for path in strangers(other, Path(scratch)))
            rows.append([other.name, _share([each.unfamiliar for each in answers])])
    if rows:
        print(f"\n{table(['Other pictures', 'Unfamiliar'], rows)}")


if __name__ == "__main__":
    main()
