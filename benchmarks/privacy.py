"""What differential privacy costs in accuracy, and what a dishonest coordinator gains from a site's column budget."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.figures import auc, figures
from benchmarks.observer import Observer, join
from benchmarks.predictions import probabilities, truth_of
from benchmarks.tables import table
from wardround.learning import statistics
from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.model.version import read_weights
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Reply
from wardround.protocol.tasks import Task
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Arrival, Simulation, Version
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import open_domain
from wardround_server.rounds.run import run_round

EPSILONS = (1.0, 4.0, 8.0)
COLUMNS = (100, 300, 1000, 1500)
DRAWS = 3


@dataclass(frozen=True)
class PrivateSites:
    simulation: Simulation
    private: Mapping[str, DomainRef]
    epsilon: float | None

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        return [self._answer(task) for task in tasks]

    def _answer(self, task: Task) -> Reply:
        policy = Policy(epsilon=self.epsilon if task.domain.name in self.private else None)
        if policy.epsilon:
            task = task.model_copy(update={"domain": self.private[task.domain.name]})
        return self.simulation.sites.worker.answer(task, lambda _: None, policy)


def with_every_class(data: DataFolder, arrival: Arrival, cache: Path) -> DomainRef:
    """A private domain keeps its smallest classes too, and so has other cases."""
    domain = open_domain(data.sites[arrival.ref.name], data.study, arrival.study.labels, cache, patients_per_class=0)
    return arrival.ref.model_copy(update={"digest": domain.digest})


def one_round(sites: PrivateSites, folder: Path) -> Version:
    """All domains arrive together."""
    arrivals = sites.simulation.arrivals
    return Version(run_round(arrivals[-1].study, 1, [each.ref for each in arrivals], sites, None, folder), folder)


def accuracy_with(sites: PrivateSites) -> str:
    """Accuracy and balanced accuracy, as means over several draws of the noise."""
    observer, arrivals, results = Observer(sites.simulation), sites.simulation.arrivals, []
    for _ in range(DRAWS if sites.epsilon else 1):
        with TemporaryDirectory() as scratch:
            version = one_round(sites, Path(scratch) / "1")
            adapter, prototypes = read_weights(version.folder, version.manifest)
        tested = join([observer.sample(each, adapter, "test") for each in arrivals])
        final = probabilities(Head.from_message(prototypes), tested.embeddings, len(observer.labels))
        results.append([figures(truth_of(arrivals), [final])[name] for name in ("accuracy", "balanced_accuracy")])
    return "{:.1f} / {:.1f}".format(*np.mean(results, axis=0))


def rebuild_covariance(
    own: Sample, reference: Tensor, suspects: Tensor, columns: int, blur: bool
) -> tuple[float, Tensor]:
    """The share of the covariance that so many chosen directions give away, and scores [attacks, suspects].

    An answer d to a target t gives covariance @ d = t - ridge * d. `suspects` [cases, features] are residuals, and
    `reference` is a factor of other sites' covariance, by which the attacker whitens.
    """
    factor = statistics.covariance_factor(own)
    covariance = factor.T @ factor
    targets = torch.linalg.qr(torch.randn(len(covariance), columns, generator=torch.Generator().manual_seed(0))).Q.T
    answers = statistics.directions(own, targets, between=factor[:0])
    answers = statistics.blurred(answers, b"secret", b"question") if blur else answers
    products = targets - statistics.relative_ridge(own.patient_count) * covariance.diagonal().mean() * answers
    guess = targets.T @ products + products.T @ targets
    variances, axes = torch.linalg.eigh(reference.T @ reference)
    whitening = axes / (variances.clamp(min=0) + 0.1 * variances.mean()).sqrt()
    white, span = F.normalize(suspects @ whitening), torch.linalg.qr((products @ whitening).T).Q
    scores = [(probes @ guess * probes).sum(dim=1) for probes in map(F.normalize, (suspects, white @ whitening.T))]
    share = F.cosine_similarity(guess.flatten(), covariance.flatten(), dim=0) ** 2
    return float(share), torch.stack([*scores, (white @ span).square().sum(dim=1)])


def budget_rows(simulation: Simulation) -> Iterator[list[str]]:
    """For the largest domain, against its `val` and `test` cases."""
    observer, arrivals = Observer(simulation), simulation.arrivals
    with TemporaryDirectory() as scratch:
        version = one_round(PrivateSites(simulation, {}, None), Path(scratch) / "1")
        frozen, _ = read_weights(version.folder, version.manifest)
    largest = max(arrivals, key=lambda each: len(each.domain.cases))
    own, everyone = (observer.sample(largest, frozen, *splits) for splits in (["train"], ["train", "val", "test"]))
    if own.patient_count < statistics.MIN_PATIENTS_FOR_DIRECTIONS:
        return
    others = join([observer.sample(each, frozen, "train") for each in arrivals if each != largest])
    everyone = everyone.where(torch.isin(everyone.labels, own.labels))
    suspects = everyone.embeddings - statistics.class_means(own, len(observer.labels))[1][everyone.labels]
    members, reference = np.arange(len(suspects)) < len(own.labels), statistics.covariance_factor(others)
    for title, blur in (("Directions as sent", True), ("Without their noise", False)):
        results = (rebuild_covariance(own, reference, suspects, columns, blur) for columns in COLUMNS)
        cells = (f"{share:.1%}, {max(auc(row, members) for row in scores.numpy()):.2f}" for share, scores in results)
        yield [title, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one subfolder per site, each with test rows")
    parser.add_argument("--study", type=Path, help="default: study.toml in the data folder")
    parser.add_argument("--state", type=Path, default=Path(".wardround/benchmarks"), help="keeps the caches")
    options = parser.parse_args()
    data = read_data_folder(options.data, options.study)
    frozen = data.study.model_copy(update={"recipe": data.study.recipe.model_copy(update={"epochs": 0})})
    simulation = Simulation(replace(data, study=frozen), options.state.absolute())
    refs = [with_every_class(data, each, options.state.absolute() / "cache") for each in simulation.arrivals]
    groups = {"Every site": {ref.name: ref for ref in refs}, "The first site": {refs[0].name: refs[0]}}
    rows = (
        [title, *(accuracy_with(PrivateSites(simulation, private, epsilon)) for epsilon in (*EPSILONS, None))]
        for title, private in groups.items()
    )
    print(table(["Private", *(f"Epsilon {epsilon:g}" for epsilon in EPSILONS), "None"], rows), end="\n\n")
    print(table(["Covariance rebuilt, membership AUC", *(f"{n} columns" for n in COLUMNS)], budget_rows(simulation)))


if __name__ == "__main__":
    main()
