"""How a study's figures grow with its patients: the same `test` rows, with fewer and fewer patients to teach."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import options
from benchmarks.cohorts import untrained
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_cli.simulation.replay import Cohort, cohorts_of
from wardround_cli.simulation.trials import replayed_answers
from wardround_client.consent.policy import Policy

SIZES = (5, 10, 20, 40, 80)
POLICIES = ("standard", "trusting")
FIGURES = ("balanced_accuracy", "auc")


def thinned(cohort: Cohort, size: int | None, random: np.random.Generator) -> Cohort:
    """With at most `size` patients of each class outside `test`."""
    splits = cohort.splits
    for label in np.unique(cohort.classes) if size else ():
        teaching = np.flatnonzero((cohort.classes == label) & (cohort.splits != "test"))
        splits[random.permutation(teaching)[size:]] = None
    return cohort.with_splits(splits.tolist(), str(random.integers(2**32)))


def point(cohorts: Sequence[Cohort], size: int | None, repeats: int) -> dict:
    """Each figure's mean and standard deviation, over repeats with other patients and other noise."""
    runs = {policy: [] for policy in POLICIES}
    for repeat in range(repeats):
        random = np.random.default_rng(repeat)
        sites = [thinned(cohort, size, random) for cohort in cohorts]
        for policy in POLICIES:
            headlines = replayed_answers(sites, Policy(level=policy), repeat).headlines()
            runs[policy].append([headlines[figure].value for figure in FIGURES])
    patients = sum(int((site.splits != "test").sum()) for site in sites)
    figures = {
        policy: {
            figure: [float(np.mean(each)), float(np.std(each))]
            for figure, each in zip(FIGURES, np.transpose(run), strict=True)
        }
        for policy, run in runs.items()
    }
    return {"size": size, "patients": patients, **figures}


def curve(cohorts: Sequence[Cohort], sizes: Sequence[int], repeats: int) -> list[dict]:
    """A size that would leave nobody out is passed over. The last point has everybody."""
    largest = max(np.bincount(each.classes[each.splits != "test"]).max() for each in cohorts)
    return [point(cohorts, size, repeats) for size in (*(size for size in sizes if size < largest), None)]


def table(points: Sequence[dict]) -> str:
    titles = [f"{policy}: {figure}" for policy in POLICIES for figure in ("balanced accuracy", "AUC")]
    lines = [["At most, a class and site", "Patients in all", *titles], ["---"] * (2 + len(titles))]
    for each in points:
        cells = [str(each["size"] or "All"), str(each["patients"])]
        for policy in POLICIES:
            (balanced, spread), (auc, _) = (each[policy][figure] for figure in FIGURES)
            cells += [f"{100 * balanced:.0f} ± {100 * spread:.0f}", f"{auc:.2f}"]
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per site, each with test rows")
    options.add_state(parser)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="patients of a class at a site")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    simulation = Simulation(read_data_folder(given.data, given.study), given.state)
    points = curve([untrained(cohort) for cohort in cohorts_of(simulation)], given.sizes, given.repeats)
    print(json.dumps(points, indent=2) if given.json else table(points))


if __name__ == "__main__":
    main()
