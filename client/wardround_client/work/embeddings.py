"""A domain's embeddings under each recent adapter or network. They are kept on disk, and never leave the site."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from wardround.files import write_atomically
from wardround.learning.statistics import Sample
from wardround.model.drdn.appearance import FEATURES_PER_INPUT, describe
from wardround.model.embedder import Embedder, EmbeddingShape, embedding_shape, open_embedder
from wardround.model.prototypes import Head
from wardround.model.vit.adapter import no_adapter
from wardround.model.vit.backbone import load_backbone
from wardround.model.vit.encoder import Encoder
from wardround.protocol import wire
from wardround.protocol.methods import method_of
from wardround.protocol.replies import Progress
from wardround.protocol.study import Study
from wardround.protocol.tasks import Adapter, StudyState, Weights
from wardround_client.dataset.domain import Domain
from wardround_client.work.holdout import split_cases

OnProgress = Callable[[Progress], None]

_WEIGHTS: TypeAdapter[Weights] = TypeAdapter(Weights)
_ADAPTERS_KEPT = 8
_PICTURES_DESCRIBED_AT_ONCE = 64


class Embeddings:
    """All that is under `folder` is a cache: it can be deleted between rounds."""

    def __init__(self, folder: Path, study: StudyState, domain: Domain, on_progress: OnProgress) -> None:
        self.study = study
        self.domain = domain
        self.on_progress = on_progress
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
        key = " ".join(
            [self.domain.digest, self.study.backbone_sha256, adapter, *self.study.settings.embedding_options]
        )
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def keep(self, weights: Weights) -> None:
        """Later steps name them by their digest. The embeddings under the oldest weights make room."""
        write_atomically(self.folder(weights.digest) / "adapter", wire.encode(weights))
        by_age = sorted(self._folder.iterdir(), key=lambda folder: folder.stat().st_mtime_ns)
        for folder in by_age[:-_ADAPTERS_KEPT]:
            shutil.rmtree(folder)

    def frozen(self) -> str:
        """The digest of an adapter that leaves the backbone as it is."""
        shape = self.backbone.shape
        a, b = no_adapter(shape.depth, shape.width)
        adapter = Adapter(a=a.half().numpy(), b=b.half().numpy())
        self.keep(adapter)
        return adapter.digest

    def weights(self, digest: str) -> Weights:
        return _read_weights(self.folder(digest))

    def shape(self, adapter: str) -> EmbeddingShape:
        return embedding_shape(self.study.settings, self.weights(adapter))

    def sample(self, adapter: str, *splits: str) -> Sample:
        indices = [index for split in splits for index in self.splits[split]]
        embeddings = torch.cat([self._embedded(adapter, self.splits[split]) for split in splits])
        shape, labels, patients = self.shape(adapter), self.labels[indices], self.patients[indices]
        return Sample(embeddings, labels, patients, measurements=shape.measurements, parts=shape.pooled_parts)

    def tested(self, adapter: str, head: Head, split: str = "test") -> Sample:
        """The cases of a `split`, embedded as a prediction by `head` would embed them."""
        sample, indices = self.sample(adapter, split), self.splits[split]
        for row in self._network(adapter).close_calls(head, sample.embeddings):
            sample.embeddings[row] = self._embedded_exactly(adapter, indices[row])
        return replace(sample, appearances=self.appearances(indices))

    def appearances(self, indices: Sequence[int]) -> Tensor | None:
        """[cases, features]. A method that has a backbone needs none."""
        settings = self.study.settings
        if method_of(settings).has_backbone:
            return None
        step = max(1, _PICTURES_DESCRIBED_AT_ONCE // (len(settings.inputs) * settings.views))
        return self._mapped(describe, indices, step, len(settings.inputs) * FEATURES_PER_INPUT)

    def read(self, indices: Sequence[int], places: Sequence[int]) -> Tensor:
        """The pixels of the cases at some `places` in `indices`."""
        return torch.from_numpy(self.domain.pixels([indices[place] for place in places]))

    def _network(self, adapter: str) -> Embedder:
        return _last_network(self.study.settings, self.study.backbone_sha256, _Kept(adapter, self.folder(adapter)))

    def _embedded(self, adapter: str, indices: Sequence[int]) -> Tensor:
        path = self.folder(adapter) / f"{hashlib.sha256(str(indices).encode()).hexdigest()}.safetensors"
        return cached_tensor(path, partial(self._embed, adapter, indices))

    def _embedded_exactly(self, adapter: str, index: int) -> Tensor:
        def embed() -> Tensor:
            return self._network(adapter).embed_exactly(torch.from_numpy(self.domain.pixels([index])))[0]

        return cached_tensor(self.folder(adapter) / f"exact-{index}.safetensors", embed)

    def _embed(self, adapter: str, indices: Sequence[int]) -> Tensor:
        settings, network = self.study.settings, self._network(adapter)
        return self._mapped(network.embed, indices, network.cases_per_batch(settings), self.shape(adapter).features)

    def _mapped(self, embed: Callable[[Tensor], Tensor], indices: Sequence[int], step: int, features: int) -> Tensor:
        embeddings = torch.empty(len(indices), features)
        for start in range(0, len(indices), step):
            self.on_progress(Progress(activity="embedding", done=start, total=len(indices)))
            pixels = torch.from_numpy(self.domain.pixels(indices[start : start + step]))
            embeddings[start : start + step] = embed(pixels)
        return embeddings


def cached_tensor(path: Path, make: Callable[[], Tensor]) -> Tensor:
    """It is made only if `path` does not hold it yet."""
    if not path.exists():
        write_atomically(path, safetensors.torch.save({"embeddings": make()}))
    (tensor,) = safetensors.torch.load_file(path).values()
    return tensor


@dataclass(frozen=True)
class _Kept:
    """Weights in one domain's `folder`. Another domain's are the same if their `digest` is."""

    digest: str
    folder: Path = field(compare=False)


def _read_weights(folder: Path) -> Weights:
    return wire.decode((folder / "adapter").read_bytes(), _WEIGHTS)


@lru_cache(maxsize=1)
def _last_network(study: Study, backbone_sha256: str, weights: _Kept) -> Embedder:
    return open_embedder(study, backbone_sha256, _read_weights(weights.folder))
