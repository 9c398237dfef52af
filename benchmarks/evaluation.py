"""How near the federation's AUCs come to the exact ones, and an operating point to its aim.

The study is replayed with every patient tested in turn, and fresh noise. It ends as a coordinator would end it, with a
round that fits thresholds and one that evaluates.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks import options
from benchmarks.cohorts import join, untrained
from benchmarks.tables import table
from wardround.evaluation.pooling import evaluation_of
from wardround.learning.familiarity import is_unfamiliar
from wardround.model.version import read_manifest
from wardround.protocol.evaluations import EvaluationView
from wardround.protocol.results import Aims
from wardround.protocol.subgroups import Grouping
from wardround_cli.simulation.data_folder import read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_cli.simulation.replay import Cohort, Replay, cohorts_of, in_folds
from wardround_client.consent.policy import Policy
from wardround_server.rounds.evaluation import evaluate
from wardround_server.rounds.thresholds import fit_again

HALVES = Grouping(column="half", values=("0", "1"))
_FOLDS = 4


@dataclass(frozen=True)
class Halved(Cohort):
    """A site whose study has two subgroups: the patients with even and with odd numbers. `halves` goes by index."""

    halves: Sequence[int] = ()

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> Self:
        settings = cohort.study.settings.model_copy(update={"subgroups": (HALVES,)})
        whole = cls(**{name: getattr(cohort, name) for name in Cohort.__dataclass_fields__})
        by_index = dict(zip((case.index for case in cohort.cases), (cohort.sample.patients % 2).tolist(), strict=True))
        halves = [by_index.get(index, 0) for index in range(len(cohort.frozen))]
        return replace(whole, study=cohort.study.model_copy(update={"settings": settings}), halves=halves)

    def column(self, name: str) -> list[str]:
        return [str(self.halves[case.index]) for case in self.cases]


def finish(replay: Replay, aims: Aims) -> EvaluationView | None:
    """Fits the `aims` for the last published version, and evaluates it at each domain that may answer."""
    model, study, number = replay.published[-1], replay.cohorts[-1].study, len(replay.cohorts) + 1
    if model is None or replay.policy.epsilon:
        return None
    manifest = fit_again(study, number, aims, replay, model.folder)
    evaluated = evaluate(study, number + 1, [each.domain for each in manifest.domains], replay, model.folder)
    return evaluation_of(manifest, evaluated.domains)


def trials(cohorts: Sequence[Cohort], policy: Policy, label: int, aim: float, repeats: int) -> Iterator[dict]:
    for repeat in range(repeats):
        random = np.random.default_rng(repeat)
        folds = [in_folds(Halved.from_cohort(untrained(each)), _FOLDS, random) for each in cohorts]
        for fold, sites in enumerate(zip(*folds, strict=True)):
            with Replay(sites, policy, repeat * _FOLDS + fold) as replay:
                yield _beside_the_truth(replay, finish(replay, Aims(sensitivities={label: aim})), label)


def _beside_the_truth(replay: Replay, evaluation: EvaluationView, label: int) -> dict:
    model, pooled = replay.published[-1], evaluation.internal.pooled
    asked = {name.partition("/")[2] for name in evaluation.cohorts}
    tested = join([each.sample.where(each.tested) for each in replay.cohorts if each.name in asked])
    probabilities, ids = model.head.logits(tested.embeddings).softmax(dim=1), model.head.label_ids.tolist()
    exact = [roc_auc_score(tested.labels == each, probabilities[:, place]) for place, each in enumerate(ids)]
    errors = [figures.auc.value - auc for figures, auc in zip(pooled.classes, exact, strict=True) if figures.auc]
    trial = {
        "Error of a class's AUC": np.mean(np.abs(errors)),
        "Error of the mean AUC": abs(np.mean(errors)),
        "Classes with an AUC": len(errors) / len(ids),
    }
    threshold = read_manifest(model.folder).trust.operating_points[0].threshold
    trial["Runs with a threshold"] = float(threshold is not None)
    if threshold is not None:
        own, familiar = tested.labels == label, ~is_unfamiliar(tested.embeddings, model.familiar)
        is_right = familiar & ((probabilities[:, ids.index(label)] >= threshold) == own)
        trial |= {"Sensitivity": _share(is_right[own]), "Specificity": _share(is_right[~own])}
    return trial


def _share(hits: torch.Tensor) -> float:
    return float(hits.double().mean())


def summary(runs: Sequence[dict]) -> str:
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run):
        values = [run[name] for run in runs if name in run]
        rows.append([name, *(f"{each:.3f}" for each in (np.mean(values), min(values), max(values)))])
    return table([f"Over {len(runs)} runs", "Mean", "Least", "Most"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per site")
    parser.add_argument("label", help="the class to flag")
    parser.add_argument("--sensitivity", type=float, default=0.9)
    parser.add_argument("--repeats", type=int, default=3, help=f"each is {_FOLDS} runs")
    parser.add_argument("--policy", choices=("strict", "standard", "trusting"), default="standard")
    options.add_state(parser)
    given = parser.parse_args()
    cohorts = cohorts_of(Simulation(read_data_folder(given.data, given.study), given.state))
    label = [each.name for each in cohorts[-1].study.labels].index(given.label)
    print(summary(list(trials(cohorts, Policy(level=given.policy), label, given.sensitivity, given.repeats))))


if __name__ == "__main__":
    main()
