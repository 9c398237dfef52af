"""A study run again, with other splits or fresh noise, by the real round code and the real site code.

The frozen backbone's embeddings are held in memory, so pixels are read only where a round trains an adapter.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from wardround.errors import InputError, RoundError
from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.model.version import read_model
from wardround.model.vit.pooling import pooling_of
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Failure, Reply
from wardround.protocol.results import Manifest
from wardround.protocol.study import MIN_PATIENTS_PER_CLASS
from wardround.protocol.tasks import Familiar, StudyState, Task, Weights
from wardround_cli.simulation.federation import Simulation, Version
from wardround_client.consent.account import set_noise_key
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import Domain
from wardround_client.work.embeddings import Embeddings
from wardround_client.work.worker import Worker
from wardround_server.rounds.run import run_round

Exchange = tuple[Task, Reply]


class Entry(NamedTuple):
    """A case. `index` is its place in the domain as that was read."""

    label: int
    patient: str
    split: str
    index: int  # type: ignore[assignment]  # Nobody needs the tuple's method of that name.


@dataclass(frozen=True)
class Cohort:
    """A site's cases, which stand in for its `Domain`. `frozen` [cases, features] and `read` go by an entry's index."""

    name: str
    study: StudyState
    cases: Sequence[Entry]
    frozen: Tensor
    read: Callable[[Sequence[int]], np.ndarray] | None = None
    patients_per_class: int = MIN_PATIENTS_PER_CLASS
    left_out: int = 0

    @classmethod
    def of(cls, name: str, study: StudyState, sample: Sample, tested: Tensor) -> Self:
        """Of plain embeddings. `tested` [cases] marks the `test` rows."""
        rows = zip(sample.labels.tolist(), sample.patients.tolist(), tested.tolist(), strict=True)
        cases = [
            Entry(label, str(patient), "test" if is_test else "train", index)
            for index, (label, patient, is_test) in enumerate(rows)
        ]
        return cls(name, study, cases, sample.embeddings)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.name} {self.cases}".encode()).hexdigest()

    @property
    def secret(self) -> str:
        return self.digest

    @cached_property
    def sample(self) -> Sample:
        numbers: dict[str, int] = {}
        patients = [numbers.setdefault(case.patient, len(numbers)) for case in self.cases]
        labels = [case.label for case in self.cases]
        embeddings = self.frozen[[case.index for case in self.cases]]
        pooling = pooling_of(self.study.settings)
        layout = {"measurements": pooling.measurements, "parts": len(self.study.settings.inputs) * pooling.parts}
        return Sample(embeddings, torch.tensor(labels), torch.tensor(patients), None, **layout)

    @cached_property
    def classes(self) -> np.ndarray:
        """[patients], numbered as in `sample`: each one's rarest class."""
        rows = self.sample.by_patient()
        sizes = rows.labels.bincount()
        rarity = sizes[rows.labels] * len(sizes) + rows.labels
        rarest = torch.zeros(rows.patient_count, dtype=torch.long)
        return (rarest.scatter_reduce(0, rows.patients, rarity, "amin", include_self=False) % len(sizes)).numpy()

    @property
    def splits(self) -> np.ndarray:
        """[patients]"""
        return np.array(list({case.patient: case.split for case in self.cases}.values()), dtype=object)

    @property
    def tested(self) -> Tensor:
        """[cases]: whether each is a `test` row."""
        return torch.tensor([case.split == "test" for case in self.cases])

    def pixels(self, indices: Sequence[int]) -> np.ndarray:
        assert self.read, "a cohort of plain embeddings cannot train"
        return self.read([self.cases[index].index for index in indices])

    def with_splits(self, splits: Sequence[str | None], salt: str) -> Self:
        """`splits` is [patients], and None leaves one out. A new `salt` makes the site hold out other patients.

        A class with too few patients teaches nothing, as when a folder is read.
        """
        cases = [
            case._replace(patient=f"{salt} {case.patient}", split=splits[patient])
            for case, patient in zip(self.cases, self.sample.patients.tolist(), strict=True)
            if splits[patient]
        ]
        teaching = {(case.label, case.patient) for case in cases if case.split == "train"}
        sizes = Counter(label for label, _ in teaching)
        kept = [case for case in cases if case.split == "test" or sizes[case.label] >= self.patients_per_class]
        return replace(self, cases=kept)


def cohorts_of(simulation: Simulation) -> list[Cohort]:
    """Their embeddings come from the cache that the simulation's own sites use."""
    cohorts = []
    for arrival in simulation.arrivals:
        site = simulation.sites.embeddings(arrival)
        order = torch.tensor([index for indices in site.splits.values() for index in indices])
        frozen = site.sample(site.frozen(), *site.splits).embeddings[order.argsort()]
        cases = [Entry(case.label, case.patient, case.split, n) for n, case in enumerate(arrival.domain.cases)]
        cohorts.append(Cohort(arrival.ref.name, arrival.study, cases, frozen, arrival.domain.pixels))
    return cohorts


def folded(cohorts: Sequence[Cohort], folds: int, repeat: int) -> list[Sequence[Cohort]]:
    """So many studies of the same sites, in one of which each patient is tested. Each `repeat` deals them anew."""
    random = np.random.default_rng(repeat)
    return list(zip(*(in_folds(each, folds, random) for each in cohorts), strict=True))


def in_folds(cohort: Cohort, count: int, random: np.random.Generator) -> list[Cohort]:
    """So many versions of a site, in one of which each patient is tested. Each class is dealt out evenly."""
    folds = deal(cohort.classes, count, random)
    salt = str(random.integers(2**32))
    return [cohort.with_splits(np.where(folds == fold, "test", "train").tolist(), salt) for fold in range(count)]


def deal(classes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """[patients]: a random one of `count` folds for each, class by class."""
    order = random.permutation(len(classes))
    return order[classes[order].argsort(kind="stable")].argsort() % count


@dataclass(frozen=True)
class Model:
    """A version's files, as anyone who downloads it has them."""

    manifest: Manifest
    weights: Weights
    head: Head
    familiar: Familiar
    folder: Path

    @classmethod
    def of(cls, version: Version) -> Self:
        weights, prototypes, familiar = read_model(version.folder, version.manifest)
        return cls(version.manifest, weights, Head.from_message(prototypes), familiar, version.folder)


class Replay:
    """The `cohorts` arrive in turn, at sites that have sent nothing yet. Use it in a `with` block.

    `published` has the model that stands after each arrival, which is None until there is one. `manifests` has those
    of the rounds that were held back too.
    """

    def __init__(self, cohorts: Sequence[Cohort], policy: Policy, seed: int) -> None:
        self.cohorts = cohorts
        self.policy = policy
        self.exchanges: list[Exchange] = []
        self.published: list[Model | None] = []
        self.manifests: list[Manifest] = []
        self._scratch = TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        set_noise_key(self._folder, hashlib.sha256(f"replay {seed}".encode()).digest())
        self.sites = {each.name: _HeldEmbeddings(self._folder / "embeddings" / each.name, each) for each in cohorts}
        self._worker = _CohortWorker(self._folder, self.sites)

    def __enter__(self) -> Self:
        parent, model, waiting = None, None, []
        for number, cohort in enumerate(self.cohorts, start=1):
            waiting.append(DomainRef(site=cohort.name, name=cohort.name, digest=cohort.digest))
            folder = self._folder / "models" / str(number)
            try:
                manifest = run_round(cohort.study, number, waiting, self, parent, folder)
            except RoundError as error:
                if error.code == "data_unusable":
                    waiting.pop()
                elif error.code != "too_few_classes":
                    raise
            else:
                waiting = []
                self.manifests.append(manifest)
                if manifest.verdict.accepted:
                    parent, model = folder, Model.of(Version(manifest, folder))
            self.published.append(model)
        return self

    def __exit__(self, *error: object) -> None:
        self._scratch.cleanup()

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        replies = [self._answer(task) for task in tasks]
        self.exchanges.extend(zip(tasks, replies, strict=True))
        return replies

    def _answer(self, task: Task) -> Reply:
        """At a small epsilon a site may have nothing to send, and the study goes on without it."""
        try:
            return self._worker.answer(task, lambda _: None, self.policy)
        except InputError as error:
            if error.code != "data_unusable":
                raise
            return Failure(code="data_unusable")


class _HeldEmbeddings(Embeddings):
    def __init__(self, folder: Path, cohort: Cohort) -> None:
        super().__init__(folder, cohort.study, cast(Domain, cohort), lambda _: None)
        self._cohort = cohort
        self._frozen = self.frozen()

    def sample(self, adapter: str, *splits: str) -> Sample:
        if adapter != self._frozen:
            return super().sample(adapter, *splits)
        indices = [index for split in splits for index in self.splits[split]]
        return self._cohort.sample.where(torch.tensor(indices, dtype=torch.long))

    def tested(self, adapter: str, head: Head, split: str = "test") -> Sample:
        """Close calls are not made again in floats."""
        return self.sample(adapter, split)


class _CohortWorker(Worker):
    def __init__(self, state: Path, sites: dict[str, _HeldEmbeddings]) -> None:
        super().__init__(state, lambda study, name: None)
        self._sites = sites

    def embeddings(self, study: StudyState, ref: DomainRef, *_: object) -> Embeddings:
        self._sites[ref.name].study = study
        return self._sites[ref.name]
