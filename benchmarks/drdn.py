"""DRDN beside its baselines, on domains that each bring new classes."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.tables import table
from wardround.evaluation.confusion import accuracy
from wardround.learning.judging import SIGNIFICANCE, sign_test
from wardround.model.drdn.network import recipe_of
from wardround.model.drdn.served import trained_head
from wardround.model.prototypes import Head
from wardround.model.version import read_weights
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Simulation, Version

STUDIES = Path(__file__).parent / "studies"
_ONE_TOKEN = {"task_tokens": "shared", "reconstruction_weight": 0, "distillation_weight": 0, "diversity_weight": 0}
SEPARATE = "separate-sites"
METHODS = {
    "fine-tuning": _ONE_TOKEN | {"exemplars": 0, "adjust_logits": False},
    "replay": _ONE_TOKEN,
    "last-layer": {"task_tokens": "last layer", "reconstruction_weight": 0},
    "drdn": {},
    SEPARATE: {"prototypes": True},
}
FIGURES = {
    "average_accuracy": "Average accuracy",
    "last_accuracy": "Last accuracy",
    "backward_transfer": "Backward transfer",
    "cross_task_confusion": "Cross-task confusion",
}


def figures(confusions: Sequence[np.ndarray], tasks: np.ndarray) -> dict:
    """In percent. `confusions` has [true, predicted] after each step, and `tasks` the step that brought each label."""

    def right(step: int, chosen: np.ndarray) -> float:
        counts = np.pad(confusions[step], (0, len(tasks) - len(confusions[step])))
        return accuracy(counts * chosen[:, None])

    last, final = len(confusions) - 1, confusions[-1]
    by_step = [right(step, tasks <= step) for step in range(last + 1)]
    changes = [right(last, tasks == step) - right(step, tasks == step) for step in range(last)]
    return {
        "accuracy_by_step": by_step,
        "average_accuracy": float(np.mean(by_step)),
        "last_accuracy": by_step[-1],
        "backward_transfer": float(np.mean(changes)),
        "cross_task_confusion": float(100 * final[tasks[:, None] != tasks].sum() / max(final.sum() - final.trace(), 1)),
    }


def measure(data: DataFolder, state: Path, method: str, seed: int) -> Iterator[dict]:
    """One whole simulation. Separate sites give a second result, for the same networks with their own heads."""
    recipe = recipe_of(data.study).model_dump() | METHODS[method]
    study = data.study.model_validate(data.study.model_dump() | {"seed": seed, "drdn": recipe})
    simulation = Simulation(replace(data, study=study), state, one_site=method != SEPARATE)
    versions, tasks = list(simulation.run()), _tasks(simulation)
    verdicts = [each.manifest.verdict for each in versions]
    for verdict in verdicts:
        if not verdict.accepted:
            raise SystemExit(f"The gate held a step back, so the steps do not build on each other. {verdict.reason}")
    harms = [sign_test(each.comparison.worse, each.comparison.better) for each in verdicts if each.comparison]
    confusions = [_confusion(simulation, each, _served_head(each)) for each in versions]
    unfamiliar = sum(sum(result.unfamiliar) for result in versions[-1].manifest.domains)
    yield {
        "method": method,
        "seed": seed,
        **figures(confusions, tasks),
        "test_cases": int(confusions[-1].sum()),
        "unfamiliar_cases": unfamiliar,
        "candidates": [each.candidate for each in verdicts],
        "steps_with_clear_harm": sum(chance < SIGNIFICANCE for chance in harms),
    }
    if method == SEPARATE:
        confusions = [_confusion(simulation, each, _own_heads(each)) for each in versions]
        yield {"method": f"{method}, own heads", "seed": seed, **figures(confusions, tasks)}


def _tasks(simulation: Simulation) -> np.ndarray:
    steps = list(enumerate(simulation.arrivals))
    first = {case.label: step for step, each in reversed(steps) for case in each.domain.cases}
    if len(steps) < 2 or len(set(first.values())) < len(steps):
        raise SystemExit("This needs two subfolders or more, each of which brings new classes.")
    return np.array([first.get(label.id, len(steps)) for label in simulation.arrivals[-1].study.labels])


def _confusion(simulation: Simulation, version: Version, head: Head) -> np.ndarray:
    """[true, predicted] over the `test` rows so far. As in the paper's figures, no case is refused as unfamiliar."""
    weights, _ = read_weights(version.folder, version.manifest)
    labels, taught = len(version.manifest.study.labels), {result.domain for result in version.manifest.domains}
    confusion = np.zeros((labels, labels), np.int64)
    for arrival in (each for each in simulation.arrivals if each.ref in taught):
        embeddings = simulation.sites.embeddings(arrival)
        embeddings.keep(weights)
        tested = embeddings.sample(weights.digest, "test")
        np.add.at(confusion, (tested.labels.numpy(), head.classify(tested.embeddings).numpy()), 1)
    return confusion


def _served_head(version: Version) -> Head:
    return Head.from_message(read_weights(version.folder, version.manifest)[1])


def _own_heads(version: Version) -> Head:
    weights, served = read_weights(version.folder, version.manifest)
    study = version.manifest.study
    counts = torch.zeros(len(study.labels)).long()
    counts[served.label_ids] = torch.tensor(served.counts)
    return trained_head(study.settings, weights, counts)


def summary(runs: Sequence[dict]) -> str:
    """The mean and the standard deviation over seeds."""
    rows = []
    for method in dict.fromkeys(run["method"] for run in runs):
        own = [run for run in runs if run["method"] == method]
        harmed = [str(run["steps_with_clear_harm"]) for run in own if "steps_with_clear_harm" in run]
        rows.append([method, *(_spread([run[name] for run in own]) for name in FIGURES), ", ".join(harmed) or "-"])
    return table(["Method", *FIGURES.values(), "Steps with clear harm, by seed"], rows)


def _spread(values: Sequence[float]) -> str:
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def add_options(parser: argparse.ArgumentParser, study: str, methods: Sequence[str]) -> None:
    parser.add_argument("--study", type=Path, default=STUDIES / study)
    parser.add_argument("--state", type=Path, default=Path(".wardround/benchmarks"), help="lets a stopped run resume")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=methods)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--json", action="store_true")


def report(folder: Path, options: argparse.Namespace) -> None:
    data, runs = read_data_folder(folder, options.study), []
    for seed in options.seeds:
        for method in options.methods:
            for run in measure(data, options.state.absolute(), method, seed):
                print(json.dumps(run), file=sys.stderr, flush=True)
                runs.append(run)
    print(json.dumps(runs, indent=2) if options.json else summary(runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per step, each with test rows")
    add_options(parser, "cifar20-drdn.toml", list(METHODS))
    options = parser.parse_args()
    report(options.data, options)


if __name__ == "__main__":
    main()
