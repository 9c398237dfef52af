"""A domain's embeddings under each recent adapter. They are kept on disk, and never leave the site."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from wardround.files import write_whole
from wardround.learning.statistics import Sample
from wardround.learning.training import TrainingSet
from wardround.model.backbone import load_backbone
from wardround.model.embedding import cases_per_batch
from wardround.model.encoder import Encoder
from wardround.model.network import Network
from wardround.model.prototypes import Head
from wardround.protocol import wire
from wardround.protocol.replies import Progress
from wardround.protocol.tasks import Adapter, StudyState
from wardround_client.dataset.domain import Domain
from wardround_client.holdout import split_cases

OnProgress = Callable[[Progress], None]

_ADAPTER = TypeAdapter(Adapter)
_ADAPTERS_KEPT = 8


class Embeddings:
    """All that is under `folder` is a cache: it can be deleted between rounds."""

    def __init__(self, folder: Path, study: StudyState, domain: Domain) -> None:
        self.study = study
        self.domain = domain
        self.splits = split_cases(domain.cases, domain.patients_per_class)
        self._folder = folder
        numbers: dict[str, int] = {}
        self._patients = torch.tensor([numbers.setdefault(case.patient, len(numbers)) for case in domain.cases])
        self._labels = torch.tensor([case.label for case in domain.cases])

    @property
    def backbone(self) -> Encoder:
        return load_backbone(self.study.settings.backbone, self.study.backbone_sha256)

    def folder(self, adapter: str) -> Path:
        key = f"{self.domain.digest} {self.study.backbone_sha256} {adapter}"
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def keep_adapter(self, adapter: Adapter) -> None:
        write_whole(self.folder(adapter.digest) / "adapter", wire.encode(adapter))
        by_age = sorted(self._folder.iterdir(), key=lambda folder: folder.stat().st_mtime_ns)
        for folder in by_age[:-_ADAPTERS_KEPT]:
            shutil.rmtree(folder)

    def keep_frozen(self, like: Adapter) -> str:
        """The digest of an adapter that leaves the backbone as it is."""
        self.keep_adapter(frozen := Adapter(a=like.a, b=np.zeros_like(like.b)))
        return frozen.digest

    def adapter(self, digest: str) -> Adapter:
        return _read_adapter(self.folder(digest))

    def training_set(self, adapter: str, on_progress: OnProgress) -> TrainingSet:
        indices = self.splits["train"]
        return TrainingSet(
            read=partial(self._read, indices),
            labels=self._labels[indices],
            may_mirror=self.study.settings.may_mirror,
            embeddings=self.sample(adapter, "train", on_progress).embeddings,
        )

    def sample(self, adapter: str, split: str, on_progress: OnProgress) -> Sample:
        indices = self.splits[split]
        rows = hashlib.sha256(str(indices).encode()).hexdigest()
        path = self.folder(adapter) / f"{rows}.safetensors"
        if not path.exists():
            embeddings = self._embed(self._network(adapter), indices, on_progress)
            write_whole(path, safetensors.torch.save({"embeddings": embeddings}))
        embeddings = safetensors.torch.load_file(path)["embeddings"]
        return Sample(embeddings, self._labels[indices], self._patients[indices])

    def tested(self, adapter: str, head: Head, on_progress: OnProgress) -> Sample:
        """The `test` cases, embedded as a prediction by `head` would embed them."""
        sample = self.sample(adapter, "test", on_progress)
        settled = self._network(adapter).settle(head, sample.embeddings, partial(self._read, self.splits["test"]))
        return replace(sample, embeddings=settled)

    def _read(self, indices: Sequence[int], places: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.domain.pixels([indices[place] for place in places]))

    def _network(self, adapter: str) -> Network:
        return _last_network(self.backbone, self.folder(adapter))

    def _embed(self, network: Network, indices: Sequence[int], on_progress: OnProgress) -> Tensor:
        settings = self.study.settings
        step = cases_per_batch(network.encoder, settings)
        embeddings = torch.empty(len(indices), len(settings.inputs) * Encoder.PARTS * network.encoder.shape.width)
        for start in range(0, len(indices), step):
            on_progress(Progress(activity="embedding", done=start, total=len(indices)))
            pixels = torch.from_numpy(self.domain.pixels(indices[start : start + step]))
            embeddings[start : start + step] = network.embed(pixels)
        return embeddings


def _read_adapter(folder: Path) -> Adapter:
    return wire.decode((folder / "adapter").read_bytes(), _ADAPTER)


@lru_cache(maxsize=1)
def _last_network(backbone: Encoder, folder: Path) -> Network:
    adapter = _read_adapter(folder)
    return Network(backbone, torch.tensor(adapter.a), torch.tensor(adapter.b))
