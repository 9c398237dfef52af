"""How each site fared after each round."""

from collections.abc import Iterable, Sequence

import numpy as np

from wardround.learning.accuracy import accuracy, balanced_accuracy
from wardround.protocol.results import DomainResult, Manifest
from wardround_cli.terminal import print_table, say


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


def _of(name: str, manifest: Manifest) -> list[DomainResult]:
    return [result for result in manifest.domains if result.domain.name == name]


def _cell(results: Iterable[DomainResult], figure: str) -> str:
    value = figures(results)[figure]
    return "-" if value is None else f"{value:.1f}%"
