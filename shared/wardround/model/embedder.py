"""What a version's weights do to a case. Past this point the two methods are alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from wardround.model.drdn.served import network_shape, open_network
from wardround.model.prototypes import Head
from wardround.model.vit.backbone import load_backbone
from wardround.model.vit.network import Network
from wardround.model.vit.pooling import pooling_of
from wardround.protocol.study import Study
from wardround.protocol.tasks import Adapter, Weights

W = TypeVar("W", bound=Weights)


class Embedder(Protocol):
    def cases_per_batch(self, study: Study) -> int: ...

    def embed(self, pixels: Tensor) -> Tensor:
        """[cases, inputs, views, 3, size, size] to [cases, features], on the CPU."""
        ...

    def embed_plainly(self, pixels: Tensor) -> Tensor:
        """As `embed`, in torch's own floats and in one batch, so that it can be exported."""
        ...

    def close_calls(self, head: Head, embeddings: Tensor) -> list[int]:
        """The rows whose label the rounding in `embed` could have changed."""
        ...

    def embed_exactly(self, pixels: Tensor) -> Tensor:
        """As `embed`, with no such rounding."""
        ...

    def evidence(self, head: Head, pixels: Tensor, column: int) -> Tensor:
        """[inputs, views, 3, size, size] to [inputs, views, grid, grid]: how much each patch speaks for a class."""
        ...


@dataclass(frozen=True)
class EmbeddingShape:
    """It joins so many `parts`, each of length 1. They have so many `features` in all, and end with `measurements`.

    What comes before those is pooled from a backbone, in so many `pooled_parts` of one width.
    """

    parts: int
    features: int
    measurements: int = 0
    pooled_parts: int = 1


@dataclass(frozen=True)
class _Loader(Generic[W]):
    """How one method's weights are put to work."""

    open: Callable[[Study, str, W], Embedder]
    shape: Callable[[Study, W], EmbeddingShape]


def open_embedder(study: Study, backbone_sha256: str, weights: Weights) -> Embedder:
    return _LOADERS[study.method].open(study, backbone_sha256, weights)


def embedding_shape(study: Study, weights: Weights) -> EmbeddingShape:
    return _LOADERS[study.method].shape(study, weights)


def _open_adapter(study: Study, backbone_sha256: str, adapter: Adapter) -> Embedder:
    backbone = load_backbone(study.backbone, backbone_sha256)
    return Network(backbone, torch.tensor(adapter.a), torch.tensor(adapter.b), pooling_of(study))


def _adapter_shape(study: Study, adapter: Adapter) -> EmbeddingShape:
    pooling = pooling_of(study)
    pooled = len(study.inputs) * pooling.parts
    features = pooled * adapter.b.shape[2] + pooling.measurements
    return EmbeddingShape(pooled + pooling.measured_inputs, features, pooling.measurements, pooled)


def _network_shape(study: Study, network: Any) -> EmbeddingShape:
    parts, width = network_shape(study, network)
    return EmbeddingShape(parts, parts * width)


_LOADERS: dict[str, _Loader[Any]] = {
    "dk-ddil": _Loader(_open_adapter, _adapter_shape),
    "drdn": _Loader(open_network, _network_shape),
}
