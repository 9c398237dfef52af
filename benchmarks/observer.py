"""Runs a simulation while keeping all that the sites send, and looks at their embeddings from outside."""

from collections.abc import Sequence

import torch

from wardround.learning.statistics import Sample
from wardround.model.prototypes import Head
from wardround.protocol.replies import Reply
from wardround.protocol.tasks import Adapter, Embed, Task
from wardround_cli.simulation.federation import Arrival, Simulation
from wardround_client.work.embeddings import Embeddings


class Observer:
    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.labels = simulation.arrivals[-1].study.labels
        self.exchanges: list[tuple[Task, Reply]] = []
        self.adapters: dict[str, Adapter] = {}

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        replies = self.simulation.sites.ask(tasks)
        self.exchanges.extend(zip(tasks, replies, strict=True))
        if isinstance(request := tasks[0].request, Embed):
            self.adapters[request.weights.digest] = request.weights
        return replies

    def embeddings(self, arrival: Arrival) -> Embeddings:
        return self.simulation.sites.worker.embeddings(arrival.study, arrival.ref, 0, lambda _: None)

    def sample(self, arrival: Arrival, adapter: Adapter, *splits: str) -> Sample:
        embeddings = self.embeddings(arrival)
        embeddings.keep_adapter(adapter)
        return join([embeddings.sample(adapter.digest, split, lambda _: None) for split in splits])

    def tested(self, arrival: Arrival, adapter: Adapter, head: Head) -> Sample:
        embeddings = self.embeddings(arrival)
        embeddings.keep_adapter(adapter)
        return embeddings.tested(adapter.digest, head, lambda _: None)


def join(samples: Sequence[Sample]) -> Sample:
    """Patients of different samples are taken to be different people."""
    patients, start = [], 0
    for sample in samples:
        distinct, numbers = sample.patients.unique(return_inverse=True)
        patients.append(numbers + start)
        start += len(distinct)
    embeddings, labels = (torch.cat([getattr(each, field) for each in samples]) for field in ("embeddings", "labels"))
    return Sample(embeddings, labels, torch.cat(patients))
