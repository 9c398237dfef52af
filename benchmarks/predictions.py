"""A simulation's predictions on `test` rows. The model is never told which site a case is from."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from benchmarks.figures import Predictions, Truth
from benchmarks.observer import Observer, join
from wardround.cases.listing import open_listing
from wardround.cases.rows import Row
from wardround.model.prototypes import Head
from wardround.model.version import read_weights
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Arrival, Version
from wardround_client.dataset.domain import Case


def held_out_cases(arrivals: Iterable[Arrival]) -> list[tuple[int, Case]]:
    """Each with its domain's place in `arrivals`."""
    return [(n, case) for n, each in enumerate(arrivals) for case in each.domain.cases if case.split == "test"]


def files_of(data: DataFolder, arrival: Arrival) -> Iterator[tuple[Case, Row, list[str]]]:
    """Each case's row, and its files: the inputs, and then any mask."""
    listing = open_listing(data.sites[arrival.ref.name], data.study)
    rows = {row.number or row.shown: row for row in listing.rows() if isinstance(row, Row)}
    for case in arrival.domain.cases:
        row = rows[case.row or case.path]
        yield case, row, [listing.folder.full(listing.folder.find(path)) for path in row.paths]


def truth_of(arrivals: Sequence[Arrival]) -> Truth:
    cases, numbers = held_out_cases(arrivals), {}
    patients = [numbers.setdefault((domain, case.patient), len(numbers)) for domain, case in cases]
    return Truth(*map(np.array, ([case.label for _, case in cases], [domain for domain, _ in cases], patients)))


def published_after_each(versions: Iterable[Version]) -> Iterator[tuple[Version, Version]]:
    """Each round's version, and the one that is then published."""
    published = None
    for version in versions:
        published = version if version.manifest.verdict.accepted else published
        yield version, published


def predict(observer: Observer, version: Version, arrivals: Sequence[Arrival]) -> np.ndarray:
    adapter, prototypes = read_weights(version.folder, version.manifest)
    head = Head.from_message(prototypes)
    tested = join([observer.tested(each, adapter, head) for each in arrivals])
    return probabilities(head, tested.embeddings, len(observer.labels))


def probabilities(head: Head, embeddings: torch.Tensor, label_count: int) -> np.ndarray:
    known = head.logits(embeddings).softmax(dim=1)
    return torch.zeros(len(known), label_count).index_copy(1, head.label_ids, known).numpy()


def predict_rounds(observer: Observer, versions: Iterable[Version]) -> Predictions:
    arrivals = observer.simulation.arrivals
    return [
        predict(observer, published, arrivals[: each.manifest.version])
        for each, published in published_after_each(versions)
    ]
