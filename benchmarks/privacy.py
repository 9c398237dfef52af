"""What differential privacy costs in accuracy, and what a dishonest coordinator gains from a site's column budget."""

import argparse
import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from benchmarks.figures import auc, figures
from benchmarks.observer import Observer, join
from benchmarks.predictions import predict, truth_of
from benchmarks.tables import table
from wardround.learning import statistics
from wardround.learning.statistics import Sample
from wardround.model.version import read_weights
from wardround.protocol.replies import Reply
from wardround.protocol.tasks import Task
from wardround_cli.data_folder import read_data_folder
from wardround_cli.simulation import Simulation, Version
from wardround_client.policy import Policy
from wardround_server.rounds.steps import run_round

EPSILONS = (1.0, 4.0, 8.0)
COLUMNS = (10, 100, 300, 1000, 3000)
DRAWS = 5


@dataclass(frozen=True)
class PrivateSites:
    simulation: Simulation
    names: Collection[str]
    epsilon: float | None

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        policies = (Policy(epsilon=self.epsilon if task.domain.name in self.names else None) for task in tasks)
        worker = self.simulation.sites.worker
        return [worker.answer(task, lambda _: None, policy) for task, policy in zip(tasks, policies, strict=True)]


def one_round(sites: PrivateSites, folder: Path) -> Version:
    """All domains arrive together."""
    arrivals = sites.simulation.arrivals
    return Version(run_round(arrivals[-1].study, 1, [each.ref for each in arrivals], sites, None, folder), folder)


def accuracy_with(sites: PrivateSites) -> str:
    """Accuracy and balanced accuracy, as means over several draws of the noise."""
    arrivals, results = sites.simulation.arrivals, []
    for _ in range(DRAWS if sites.epsilon else 1):
        with TemporaryDirectory() as scratch:
            final = predict(Observer(sites.simulation), one_round(sites, Path(scratch) / "1"), arrivals)
        results.append([figures(truth_of(arrivals), [final])[name] for name in ("accuracy", "balanced_accuracy")])
    return "{:.1f} / {:.1f}".format(*np.mean(results, axis=0))


def rebuilding(own: Sample, outsiders: Sample, reference: Tensor, columns: int) -> tuple[float, float]:
    """The share of the covariance that so many chosen directions give away, and the membership AUC that follows.

    The attacker whitens by `reference`, a factor of other sites' covariance. An answer d to a target t gives
    covariance @ d = t - ridge * d, from which it rebuilds what it can by least squares.
    """
    factor = statistics.covariance_factor(own)
    variances, axes = torch.linalg.eigh(reference.T @ reference)
    whitening = axes / (variances.clamp(min=0) + 0.1 * variances.mean()).sqrt()
    targets = torch.randn(columns, len(axes), generator=torch.Generator().manual_seed(0)) @ whitening.T
    exact = statistics.directions(own, targets, between=factor[:0])
    answers = statistics.blurred(exact, hashlib.sha256(b"secret").digest(), b"")
    ridge = statistics.relative_ridge(own.patient_count) * float(factor.square().sum(dim=0).mean())
    products, covariance = targets - ridge * answers, factor.T @ factor
    guess = torch.linalg.pinv(answers) @ products
    guess = (guess + guess.T) / 2
    share = torch.cosine_similarity(guess.flatten(), covariance.flatten(), dim=0) ** 2
    _, means = statistics.class_means(own, int(max(own.labels.max(), outsiders.labels.max())) + 1)
    points = torch.cat([each.embeddings - means[each.labels] for each in (own, outsiders)]) @ whitening
    scores = (points @ (whitening.T @ guess @ whitening) * points).sum(dim=1) / points.square().sum(dim=1)
    return float(share), auc(scores.numpy(), np.arange(len(points)) < len(own.labels))


def budget_rows(simulation: Simulation) -> Iterator[list[str]]:
    observer = Observer(simulation)
    with TemporaryDirectory() as scratch:
        version = one_round(PrivateSites(simulation, (), None), Path(scratch) / "1")
        frozen, _ = read_weights(version.folder, version.manifest)
    for arrival in simulation.arrivals:
        own = observer.sample(arrival, frozen, "train")
        if own.patient_count >= statistics.MIN_PATIENTS_FOR_DIRECTIONS:
            outsiders = observer.sample(arrival, frozen, "val", "test")
            others = join([observer.sample(each, frozen, "train") for each in simulation.arrivals if each != arrival])
            outsiders = outsiders.where(torch.isin(outsiders.labels, own.labels))
            reference = statistics.covariance_factor(others)
            cells = ("{:.0%}, {:.2f}".format(*rebuilding(own, outsiders, reference, count)) for count in COLUMNS)
            yield [f"{arrival.ref.name} ({own.patient_count} patients)", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per site, each with test rows")
    parser.add_argument("--study", type=Path, help="default: study.toml in the data folder")
    parser.add_argument("--state", type=Path, default=Path(".wardround/benchmarks"), help="keeps the caches")
    options = parser.parse_args()
    data = read_data_folder(options.data, options.study)
    frozen = data.study.model_copy(update={"recipe": data.study.recipe.model_copy(update={"epochs": 0})})
    simulation = Simulation(replace(data, study=frozen), options.state.absolute())
    groups = {"Every site": list(data.sites), "The first site": list(data.sites)[:1]}
    rows = (
        [title, *(accuracy_with(PrivateSites(simulation, names, epsilon)) for epsilon in (*EPSILONS, None))]
        for title, names in groups.items()
    )
    print(table(["Private", *(f"Epsilon {epsilon:g}" for epsilon in EPSILONS), "None"], rows), end="\n\n")
    print(table(["Covariance rebuilt, membership AUC", *(f"{n} columns" for n in COLUMNS)], budget_rows(simulation)))


if __name__ == "__main__":
    main()
