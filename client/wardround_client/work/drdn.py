"""A domain's turn with a DRDN network. Its exemplars come from the site's own earlier domains, and stay here."""

import hashlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from wardround.learning.drdn.learner import Decoder, Learner
from wardround.learning.drdn.lessons import Lessons, choose_exemplars, rank_cases
from wardround.learning.drdn.training import DrdnTraining
from wardround.model.device import best_device
from wardround.model.drdn.network import empty_network, flatten, pack, recipe_of, unflatten, unpack
from wardround.protocol import wire
from wardround.protocol.replies import Reply, TrainedNetwork
from wardround.protocol.study import Study
from wardround.protocol.tasks import TrainNetwork
from wardround_client.dataset.domain import Domain
from wardround_client.work import checkpoints
from wardround_client.work.embeddings import Embeddings

# Reading a small picture takes longer than learning from it.
_MAX_BYTES_IN_MEMORY = 1 << 30


def train_network(request: TrainNetwork, own: Embeddings, replayed: Sequence[Embeddings]) -> Reply:
    settings = own.study.settings
    splits = str([each.splits["train"] for each in (own, *replayed)]).encode()
    key = hashlib.sha256(wire.encode(request) + wire.encode(settings) + splits).hexdigest()

    def begin() -> DrdnTraining:
        lessons = gather_lessons(own, replayed)
        learner = _learner(request, settings, lessons.labels.unique().tolist(), Generator().manual_seed(own.seed))
        return DrdnTraining(learner, lessons, own.seed, best_device())

    return checkpoints.train_once(own.folder(key) / "network", begin, _taught, own.on_progress)


def gather_lessons(own: Embeddings, replayed: Sequence[Embeddings]) -> Lessons:
    """All of the domain's training cases, and the buffer. The balanced stage takes the buffer as it will be next."""
    domains, capacity = (own, *replayed), recipe_of(own.study.settings).exemplars
    cases = [(each.domain, index) for each in domains for index in each.splits["train"]]
    labels = torch.cat([each.labels[each.splits["train"]] for each in domains])
    ranks, new = torch.cat([_ranks(each) for each in domains]), len(own.splits["train"])
    used = torch.cat([torch.arange(new), new + choose_exemplars(labels[new:], ranks[new:], capacity)])
    balanced = choose_exemplars(labels[used], ranks[used], capacity if len(used) > new else 0)
    read = _reader([cases[place] for place in used.tolist()], own.domain.cache.shape)
    return Lessons(read, labels[used], balanced, own.study.settings.may_mirror)


def _ranks(embeddings: Embeddings) -> Tensor:
    """Drawn from the pixels' hashes, so the buffer needs no file, and is the same in a rebuild."""
    indices, seed = embeddings.splits["train"], embeddings.study.settings.seed.to_bytes(4)
    hashes = (hashlib.sha256(seed + embeddings.domain.cases[index].content).digest() for index in indices)
    draws = torch.tensor([int.from_bytes(each[:4]) / 2**32 for each in hashes], dtype=torch.float64)
    return rank_cases(embeddings.labels[indices], embeddings.patients[indices], draws)


def _reader(cases: Sequence[tuple[Domain, int]], shape: tuple[int, ...]) -> Callable[[Sequence[int]], Tensor]:
    def read(places: Sequence[int]) -> Tensor:
        pixels = torch.empty(len(places), *shape, dtype=torch.uint8)
        for row, (domain, index) in enumerate(cases[place] for place in places):
            pixels[row] = torch.from_numpy(domain.pixels([index])[0])
        return pixels

    if len(cases) * math.prod(shape) > _MAX_BYTES_IN_MEMORY:
        return read
    everything = read(range(len(cases)))
    return lambda places: everything[list(places)]


def _learner(request: TrainNetwork, study: Study, label_ids: Sequence[int], generator: Generator) -> Learner:
    decoder = Decoder(recipe_of(study), study.size_px)
    if request.weights and request.decoder is not None:
        network = unpack(study, request.weights)
        unflatten(decoder, request.decoder)
    else:
        network = empty_network(study)
        network.draw_backbone(generator)
        decoder.draw(generator)
    return Learner(network, decoder, label_ids, request.is_open, generator)


def _taught(training: DrdnTraining) -> TrainedNetwork:
    return TrainedNetwork(weights=pack(training.learner.network), decoder=flatten(training.learner.decoder))
