"""Accuracy, forgetting, calibration and membership of one simulated study, beside frozen baselines."""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import membership
from benchmarks.baselines import BASELINES
from benchmarks.figures import Predictions, Truth, bootstrap, figures, interval
from benchmarks.observer import Observer, join
from benchmarks.tables import plot, tables
from wardround.model.encoder import Encoder
from wardround.model.prototypes import Head
from wardround.model.version import read_weights
from wardround.protocol.tasks import Adapter
from wardround_cli.data_folder import read_data_folder
from wardround_cli.simulation import Simulation, Version

OURS = "wardround"


def measure(simulation: Simulation, with_membership: bool = True, with_baselines: bool = True) -> dict:
    observer = Observer(simulation)
    # The rounds must run for their messages to be seen. The sites' caches make a repeat quick.
    shutil.rmtree(simulation.folder / "observed", ignore_errors=True)
    methods: dict[str, Predictions] = {OURS: []}
    attempts, verdicts, published = [], [], None
    for version in simulation.run(observer, "observed"):
        number = version.manifest.version
        verdicts.append(version.manifest.verdict.model_dump())
        published = version if version.manifest.verdict.accepted else published
        methods[OURS].append(_predict(observer, published, number))
        if with_membership:
            attempts.extend(membership.attack_round(observer, number))
        observer.exchanges.clear()
    if with_baselines:
        methods |= dict(_baselines(observer, frozen=next(iter(observer.adapters.values()))))
    return {
        "labels": [label.name for label in observer.labels],
        "methods": _compare(_truth(observer, _adapter(published)), methods),
        "ranks": {result.domain.name: result.mean_rank for result in published.manifest.domains},
        "verdicts": verdicts,
        "membership": membership.summarise(attempts) if attempts else None,
    }


def _adapter(version: Version) -> Adapter:
    return read_weights(version.folder, version.manifest)[0]


def _predict(observer: Observer, version: Version, domains: int) -> np.ndarray:
    adapter, prototypes = read_weights(version.folder, version.manifest)
    head = Head.from_message(prototypes)
    test = join([observer.sample(each, adapter, "test") for each in observer.simulation.arrivals[:domains]])
    known = head.logits(test.embeddings).softmax(dim=1)
    return torch.zeros(len(known), len(observer.labels)).index_copy(1, head.label_ids, known).numpy()


def _truth(observer: Observer, adapter: Adapter) -> Truth:
    samples = [observer.sample(each, adapter, "test") for each in observer.simulation.arrivals]
    domains = np.repeat(np.arange(len(samples)), [len(each.labels) for each in samples])
    return Truth(join(samples).labels.numpy(), domains, join(samples).patients.numpy())


def _baselines(observer: Observer, frozen: Adapter) -> Iterator[tuple[str, Predictions]]:
    """They learn from the held-out patients too, since they have no gate to feed."""
    arrivals = observer.simulation.arrivals
    taught = [observer.sample(each, frozen, "train", "val") for each in arrivals]
    tested = [observer.sample(each, frozen, "test") for each in arrivals]
    rounds = [(join(taught[:count]), join(tested[:count])) for count in range(1, len(arrivals) + 1)]

    def class_tokens(embeddings: torch.Tensor) -> torch.Tensor:
        inputs = len(arrivals[0].study.settings.inputs)
        return F.normalize(embeddings.unflatten(1, (inputs, Encoder.PARTS, -1))[:, :, 0].flatten(1), dim=1)

    for name, baseline in BASELINES.items():
        yield (
            name,
            [
                baseline(
                    class_tokens(train.embeddings), train.labels, class_tokens(test.embeddings), len(observer.labels)
                ).numpy()
                for train, test in rounds
            ],
        )


def _compare(truth: Truth, methods: dict[str, Predictions]) -> dict:
    ours = bootstrap(truth, methods[OURS][-1])
    results = {}
    for name, predictions in methods.items():
        results[name] = figures(truth, predictions)
        resampled = ours if name == OURS else bootstrap(truth, predictions[-1]) - ours
        key = "interval" if name == OURS else "difference_interval"
        results[name][key] = {"accuracy": interval(resampled[:, 0]), "balanced_accuracy": interval(resampled[:, 1])}
        if name != OURS:
            # The baselines' scores are no probabilities, so their calibration says nothing.
            del results[name]["calibration_error"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per site; at least two, each with test rows")
    parser.add_argument("--study", type=Path, help="default: study.toml in the data folder")
    parser.add_argument("--state", type=Path, default=Path(".wardround/benchmarks"), help="keeps the caches")
    parser.add_argument("--skip", choices=["membership", "baselines"], action="append", default=[])
    parser.add_argument("--plot", type=Path, help="write accuracy by round to this picture")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    simulation = Simulation(read_data_folder(options.data, options.study), options.state)
    results = measure(simulation, "membership" not in options.skip, "baselines" not in options.skip)
    print(json.dumps(results, indent=2) if options.json else tables(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
