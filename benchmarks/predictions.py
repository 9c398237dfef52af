"""A study's answers for its tested cases. The published model is never told which site a case is from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from benchmarks.figures import Answers, Predictions, Truth
from wardround.cases.listing import open_listing
from wardround.cases.rows import Row
from wardround.learning.familiarity import is_unfamiliar
from wardround.learning.own_model import own_classifier
from wardround.model.prototypes import Head
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import Familiar
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Arrival, Simulation, Version
from wardround_cli.simulation.replay import Cohort, Model, Replay, folded
from wardround_client.consent.policy import Policy
from wardround_client.dataset.domain import Case
from wardround_client.work.embeddings import Embeddings

OURS = "wardround"
OWN_MODELS = "Each hospital's own model"

# By the name of a method.
Methods = dict[str, Predictions]


@dataclass(frozen=True)
class Outcome:
    """A finished study. `published` has the model that stood after each of the `sites` arrived, if any."""

    sites: Sequence[Embeddings]
    published: Sequence[Model | None]

    @classmethod
    def of(cls, simulation: Simulation, versions: Iterable[Version]) -> Self:
        accepted = {each.manifest.version: Model.of(each) for each in versions if each.manifest.verdict.accepted}
        published, model = [], None
        for number in range(1, len(simulation.arrivals) + 1):
            model = accepted.get(number, model)
            published.append(model)
        return cls([simulation.sites.embeddings(each) for each in simulation.arrivals], published)

    @property
    def label_count(self) -> int:
        return max(len(site.study.labels) for site in self.sites)

    def predictions(self) -> Predictions:
        return [
            Answers.joined([self.answers(model, site) for site in self.sites[:count]])
            for count, model in enumerate(self.published, start=1)
        ]

    def answers(self, model: Model | None, site: Embeddings, head: Head | None = None) -> Answers:
        """By `model`, or by another `head` under its weights. With no model, no case gets a label."""
        if model is None:
            cases = len(site.splits["test"])
            return Answers(np.zeros((cases, self.label_count), np.float32), np.ones(cases, bool))
        site.keep(model.weights)
        head = head or model.head
        return answers_of(head, site.tested(model.weights.digest, head).embeddings, self.label_count, model.familiar)

    def own_models(self) -> Predictions:
        """Each site's cases, by the last version joined with that site's exact statistics."""
        model = self.published[-1]
        return [Answers.joined([self.answers(model, site, model and self._own(model, site)) for site in self.sites])]

    def methods(self) -> Methods:
        return {OURS: self.predictions(), OWN_MODELS: self.own_models()}

    def _own(self, model: Model, site: Embeddings) -> Head:
        site.keep(model.weights)
        taught, held_out = (site.sample(model.weights.digest, split) for split in ("train", "val"))
        prior_weight = site.study.settings.recipe.prior_weight
        return own_classifier(model.head, taught, held_out, self.label_count, prior_weight).head


class Design:
    """Which cases are tested: the `test` rows, or with `folds` every patient in turn, dealt anew in each repeat."""

    def __init__(self, cohorts: Sequence[Cohort], folds: int | None = None) -> None:
        self.cohorts = cohorts
        self.folds = folds
        tested = [
            (domain, case)
            for domain, each in enumerate(cohorts)
            for case in each.cases
            if folds or case.split == "test"
        ]
        numbers: dict[tuple[int, str], int] = {}
        self.truth = Truth(
            labels=np.array([case.label for _, case in tested]),
            domains=np.array([domain for domain, _ in tested]),
            patients=np.array([numbers.setdefault((domain, case.patient), len(numbers)) for domain, case in tested]),
        )
        self._places = {(domain, case.index): place for place, (domain, case) in enumerate(tested)}

    def runs(self, method: Callable[[Sequence[Cohort], int], Methods], repeats: int) -> dict[str, list[Predictions]]:
        """`method` takes the sites and a seed, and answers their `test` rows. Its folds' answers are put together."""
        runs = defaultdict(list)
        for repeat in range(repeats):
            studies = self._studies(repeat)
            answered = [method(each, repeat * len(studies) + fold) for fold, each in enumerate(studies)]
            for name in answered[0]:
                runs[name].append(self._together(studies, [each[name] for each in answered]))
        return dict(runs)

    def replays(self, policy: Policy, repeats: int) -> tuple[dict[str, list[Predictions]], list[Manifest]]:
        """Ours and the hospitals' own models, with fresh noise each time, and the manifests of all their rounds."""
        manifests = []

        def replayed(cohorts: Sequence[Cohort], seed: int) -> Methods:
            with Replay(cohorts, policy, seed) as replay:
                manifests.extend(replay.manifests)
                return Outcome(list(replay.sites.values()), replay.published).methods()

        return self.runs(replayed, repeats), manifests

    def _studies(self, repeat: int) -> list[Sequence[Cohort]]:
        return folded(self.cohorts, self.folds, repeat) if self.folds else [self.cohorts]

    def _together(self, studies: Sequence[Sequence[Cohort]], by_fold: Sequence[Predictions]) -> Predictions:
        places = [
            [self._places[n, case.index] for n, each in enumerate(study) for case in each.cases if case.split == "test"]
            for study in studies
        ]
        rounds = []
        for parts in zip(*by_fold, strict=True):
            so_far = np.concatenate([each[: len(part.labels)] for each, part in zip(places, parts, strict=True)])
            rounds.append(Answers.joined(parts).where(so_far.argsort()))
        return rounds


def answers_of(head: Head, embeddings: Tensor, label_count: int, familiar: Familiar | None = None) -> Answers:
    known = head.logits(embeddings).softmax(dim=1)
    probabilities = torch.zeros(len(known), label_count).index_copy(1, head.label_ids, known).numpy()
    if familiar is None:
        return Answers.always_given(probabilities)
    return Answers(probabilities, is_unfamiliar(embeddings, familiar).numpy())


def files_of(data: DataFolder, arrival: Arrival) -> Iterator[tuple[Case, Row, list[str]]]:
    """Each case's row, and its files: the inputs, and then any mask."""
    listing = open_listing(data.sites[arrival.ref.name], data.study)
    rows = {row.number or row.shown: row for row in listing.rows() if isinstance(row, Row)}
    for case in arrival.domain.cases:
        row = rows[case.row or case.path]
        yield case, row, [listing.folder.full(listing.folder.find(path)) for path in row.paths]
