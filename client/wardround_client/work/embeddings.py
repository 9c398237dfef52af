"""A domain's embeddings under each recent adapter or network. They are kept on disk, and never leave the site."""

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

from wardround.files import write_atomically
from wardround.learning.statistics import Sample
from wardround.learning.training import TrainingSet
from wardround.model.embedder import Embedder, embedding_shape, open_embedder
from wardround.model.prototypes import Head
from wardround.model.vit.backbone import load_backbone
from wardround.model.vit.encoder import Encoder
from wardround.protocol import wire
from wardround.protocol.replies import Progress
from wardround.protocol.study import Study
from wardround.protocol.tasks import Adapter, StudyState, Weights
from wardround_client.dataset.domain import Domain
from wardround_client.work.holdout import split_cases

OnProgress = Callable[[Progress], None]

_WEIGHTS: TypeAdapter[Weights] = TypeAdapter(Weights)
_ADAPTERS_KEPT = 8


class Embeddings:
    """All that is under `folder` is a cache: it can be deleted between rounds."""

    def __init__(self, folder: Path, study: StudyState, domain: Domain) -> None:
        self.study = study
        self.domain = domain
        self.splits = split_cases(domain.cases, domain.patients_per_class)
        self._folder = folder
        numbers: dict[str, int] = {}
        self.patients = torch.tensor([numbers.setdefault(case.patient, len(numbers)) for case in domain.cases])
        self.labels = torch.tensor([case.label for case in domain.cases])

    @property
    def backbone(self) -> Encoder:
        return load_backbone(self.study.settings.backbone, self.study.backbone_sha256)

    @property
    def seed(self) -> int:
        return self.study.settings.seed + int(self.domain.digest[:8], 16)

    def folder(self, adapter: str) -> Path:
        key = f"{self.domain.digest} {self.study.backbone_sha256} {adapter}"
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def keep_adapter(self, adapter: Weights) -> None:
        write_atomically(self.folder(adapter.digest) / "adapter", wire.encode(adapter))
        by_age = sorted(self._folder.iterdir(), key=lambda folder: folder.stat().st_mtime_ns)
        for folder in by_age[:-_ADAPTERS_KEPT]:
            shutil.rmtree(folder)

    def keep_frozen(self, like: Weights) -> str:
        """The digest of an adapter that leaves the backbone as it is."""
        if not isinstance(like, Adapter):
            raise ValueError("A network that learns from scratch has no frozen backbone.")
        self.keep_adapter(frozen := Adapter(a=like.a, b=np.zeros_like(like.b)))
        return frozen.digest

    def adapter(self, digest: str) -> Weights:
        return _read_adapter(self.folder(digest))

    def training_set(self, adapter: str, on_progress: OnProgress) -> TrainingSet:
        indices = self.splits["train"]
        return TrainingSet(
            read=partial(self._read, indices),
            labels=self.labels[indices],
            study=self.study.settings,
            embeddings=self.sample(adapter, "train", on_progress).embeddings,
        )

    def sample(self, adapter: str, split: str, on_progress: OnProgress) -> Sample:
        indices = self.splits[split]
        rows = hashlib.sha256(str(indices).encode()).hexdigest()
        path = self.folder(adapter) / f"{rows}.safetensors"
        if not path.exists():
            embeddings = self._embed(adapter, indices, on_progress)
            write_atomically(path, safetensors.torch.save({"embeddings": embeddings}))
        embeddings = safetensors.torch.load_file(path)["embeddings"]
        return Sample(embeddings, self.labels[indices], self.patients[indices])

    def tested(self, adapter: str, head: Head, on_progress: OnProgress) -> Sample:
        """The `test` cases, embedded as a prediction by `head` would embed them."""
        sample = self.sample(adapter, "test", on_progress)
        settled = self._network(adapter).recheck_close_calls(
            head, sample.embeddings, partial(self._read, self.splits["test"])
        )
        return replace(sample, embeddings=settled)

    def _read(self, indices: Sequence[int], places: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.domain.pixels([indices[place] for place in places]))

    def _network(self, adapter: str) -> Embedder:
        return _last_network(self.study.settings, self.study.backbone_sha256, self.folder(adapter))

    def _embed(self, adapter: str, indices: Sequence[int], on_progress: OnProgress) -> Tensor:
        settings, network = self.study.settings, self._network(adapter)
        step, (parts, width) = network.cases_per_batch(settings), embedding_shape(settings, self.adapter(adapter))
        embeddings = torch.empty(len(indices), parts * width)
        for start in range(0, len(indices), step):
            on_progress(Progress(activity="embedding", done=start, total=len(indices)))
            pixels = torch.from_numpy(self.domain.pixels(indices[start : start + step]))
            embeddings[start : start + step] = network.embed(pixels)
        return embeddings


def _read_adapter(folder: Path) -> Weights:
    return wire.decode((folder / "adapter").read_bytes(), _WEIGHTS)


@lru_cache(maxsize=1)
def _last_network(study: Study, backbone_sha256: str, folder: Path) -> Embedder:
    return open_embedder(study, backbone_sha256, _read_adapter(folder))
