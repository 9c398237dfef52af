"""How each site fared after each round, and how studies compare."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from wardround.evaluation.confusion import accuracy, balanced_accuracy
from wardround.protocol.results import DomainResult, Manifest
from wardround_cli.terminal import in_words, print_json, print_table, say

if TYPE_CHECKING:
    from wardround_cli.simulation.trials import Trial


def figures(results: Iterable[DomainResult]) -> dict[str, float | None]:
    """Pooled over the domains' `test` rows, in percent. They are None when there is no such row."""
    return figures_of(result.answers for result in results if result.answers is not None)


def figures_of(tables: Iterable[np.ndarray]) -> dict[str, float | None]:
    confusion = np.sum(list(tables), axis=0)
    cases = int(confusion.sum())
    return {
        "accuracy": accuracy(confusion) if cases else None,
        "balanced_accuracy": balanced_accuracy(confusion) if cases else None,
        "test_cases": cases,
    }


def print_results(manifests: Sequence[Manifest]) -> None:
    latest = {result.domain.name: result for manifest in manifests for result in manifest.domains}
    rows = [
        [name, result.cases, result.left_out, *(_cell(_of(name, each), "accuracy") for each in manifests)]
        for name, result in latest.items()
    ]
    for title, figure in (("All sites", "accuracy"), ("All sites, balanced", "balanced_accuracy")):
        rows.append([title, "", "", *(_cell(manifest.domains, figure) for manifest in manifests)])
    say("Accuracy on each site's test cases after each round:")
    print_table(["Site", "Taught", "Left out", *(f"Round {manifest.version}" for manifest in manifests)], rows)
    for manifest in manifests:
        if not manifest.verdict.accepted:
            say(f"Round {manifest.version} was not published. {manifest.verdict.reason}")


def print_trials(trials: Mapping[str, "Trial"], policy: str, folds: int | None, repeats: int, as_json: bool) -> None:
    """Each study's gain is over the first."""
    first = next(iter(trials.values()))
    results = {}
    for title, trial in trials.items():
        own, gain = trial.figures, None if trial is first else trial.gain_over(first)
        results[title] = replace(own, estimates=own.estimates | {"gain": gain})
    if as_json:
        models = {title: trial.model and str(trial.model) for title, trial in trials.items()}
        studies = [{"study": title, **each.as_json(), "model": models[title]} for title, each in results.items()]
        print_json({**studies[0], "policy": policy, "folds": folds, "repeats": repeats, "studies": studies})
        return
    design = f"Every patient is tested, in {folds} folds" if folds else "On the test rows"
    design += f", {repeats} times" if repeats > 1 else ""
    say(f"{design}, under the policy {policy}. In brackets are 95% intervals, by patient.")
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced", "auc": "AUC"}
    titles |= {"gain": "Accuracy over the first"} if len(trials) > 1 else {}
    rows = [
        [title, each.cases, *(in_words(name, each.estimates[name]) for name in titles)]
        for title, each in results.items()
    ]
    print_table(["Study", "Cases", *titles.values()], rows)
    for title, trial in trials.items():
        if trial.model:
            say(f"The model of {title} is in {trial.model}")


def _of(name: str, manifest: Manifest) -> list[DomainResult]:
    return [result for result in manifest.domains if result.domain.name == name]


def _cell(results: Iterable[DomainResult], figure: str) -> str:
    value = figures(results)[figure]
    return "-" if value is None else f"{value:.1f}%"
