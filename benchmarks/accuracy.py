"""Accuracy, forgetting, calibration and membership of one simulated study, beside frozen baselines."""

import argparse
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from scipy.special import softmax

from benchmarks import membership
from benchmarks.baselines import BASELINES
from benchmarks.figures import Predictions, Truth, bootstrap, figures, interval
from benchmarks.observer import Observer, join
from benchmarks.paper import class_tokens
from benchmarks.predictions import files_of, predict, published_after_each, truth_of
from benchmarks.tables import plot, tables
from benchmarks.variants import VARIANTS, Variants
from wardround.imaging.reader import read_volume
from wardround.protocol.tasks import Adapter
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Simulation

OURS = "wardround"
SIZE_ALONE = "The mask's size alone"


def measure(data: DataFolder, state: Path, variants: Collection[str] = (), skip: Collection[str] = ()) -> dict:
    simulation = Simulation(data, state)
    observer = Observer(simulation)
    # The rounds must run for their messages to be seen. The sites' caches make a repeat quick.
    shutil.rmtree(simulation.folder / "observed", ignore_errors=True)
    methods: dict[str, Predictions] = {OURS: []}
    attempts, verdicts = [], []
    for version, published in published_after_each(simulation.run(observer, "observed")):
        number = version.manifest.version
        verdicts.append(version.manifest.verdict.model_dump())
        methods[OURS].append(predict(observer, published, simulation.arrivals[:number]))
        if "membership" not in skip:
            attempts.extend(membership.attack_round(observer, number))
        observer.exchanges.clear()
    if "baselines" not in skip:
        methods |= dict(_baselines(observer, frozen=next(iter(observer.adapters.values()))))
        methods |= {SIZE_ALONE: _size_alone(data, observer)} if data.study.mask else {}
    methods |= {name: Variants(data, state, simulation).predictions(name) for name in variants}
    return {
        "labels": [label.name for label in observer.labels],
        "methods": _compare(truth_of(simulation.arrivals), methods),
        "ranks": {result.domain.name: result.mean_rank for result in published.manifest.domains},
        "verdicts": verdicts,
        "membership": membership.summarise(attempts) if attempts else None,
    }


def _baselines(observer: Observer, frozen: Adapter) -> Iterator[tuple[str, Predictions]]:
    """They learn from the held-out patients too, since they have no gate to feed."""
    arrivals = observer.simulation.arrivals
    site, rounds = observer.embeddings(arrivals[0]), []
    taught = [observer.sample(each, frozen, "train", "val") for each in arrivals]
    tested = [observer.sample(each, frozen, "test") for each in arrivals]
    for count in range(1, len(arrivals) + 1):
        train, test = join(taught[:count]), join(tested[:count])
        rounds.append((class_tokens(train.embeddings, site), train.labels, class_tokens(test.embeddings, site)))
    for name, baseline in BASELINES.items():
        yield name, [baseline(*each, len(observer.labels)).numpy() for each in rounds]


def _size_alone(data: DataFolder, observer: Observer) -> Predictions:
    """The class whose mean log volume is nearest."""
    cases = [(case, paths[-1]) for each in observer.simulation.arrivals for case, _, paths in files_of(data, each)]
    masks = (read_volume(Path(path)) for _, path in cases)
    sizes = np.log([np.count_nonzero(mask.voxels) * mask.spacing_mm.prod() for mask in masks])
    labels, tested = np.array([case.label for case, _ in cases]), np.array([case.split == "test" for case, _ in cases])
    means = [sizes[~tested & (labels == label.id)].mean() for label in observer.labels]
    return [softmax(-((sizes[tested, None] - means) ** 2), axis=1)]


def _compare(truth: Truth, methods: dict[str, Predictions]) -> dict:
    ours = bootstrap(truth, methods[OURS][-1])
    results = {}
    for name, predictions in methods.items():
        results[name] = figures(truth, predictions)
        resampled = ours if name == OURS else bootstrap(truth, predictions[-1]) - ours
        key = "interval" if name == OURS else "difference_interval"
        results[name][key] = {"accuracy": interval(resampled[:, 0]), "balanced_accuracy": interval(resampled[:, 1])}
        results[name]["same_label"] = 100 * float((predictions[-1].argmax(1) == methods[OURS][-1].argmax(1)).mean())
        if name in (*BASELINES, SIZE_ALONE, "paper"):
            # These scores are no probabilities, so their calibration says nothing.
            del results[name]["calibration_error"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per site; at least two, each with test rows")
    parser.add_argument("--study", type=Path, help="default: study.toml in the data folder")
    parser.add_argument("--state", type=Path, default=Path(".wardround/benchmarks"), help="keeps the caches")
    parser.add_argument("--skip", choices=["membership", "baselines"], action="append", default=[])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[], help="each is one more whole run")
    parser.add_argument("--plot", type=Path, help="write accuracy by round to this picture")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = measure(
        read_data_folder(options.data, options.study), options.state.absolute(), options.variants, options.skip
    )
    print(json.dumps(results, indent=2) if options.json else tables(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
