"""What a version's weights do to a case. Past this point the two methods are alike."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from wardround.model.drdn.served import ServedNetwork
from wardround.model.prototypes import Head
from wardround.model.vit.backbone import load_backbone
from wardround.model.vit.network import Network
from wardround.model.vit.pooling import embedding_parts, pooling_of
from wardround.protocol.study import Study
from wardround.protocol.tasks import Weights
from wardround.protocol.whole_network import WholeNetwork


class Embedder(Protocol):
    def cases_per_batch(self, study: Study) -> int: ...

    def embed(self, pixels: Tensor) -> Tensor:
        """[cases, inputs, views, 3, size, size] to [cases, features], on the CPU."""
        ...

    def recheck_close_calls(self, head: Head, embeddings: Tensor, read: Callable[[Sequence[int]], Tensor]) -> Tensor:
        """`embeddings`, made again where rounding could change the label. `read` gives the pixels of some rows."""
        ...

    def evidence(self, head: Head, pixels: Tensor, column: int) -> Tensor:
        """[inputs, views, 3, size, size] to [inputs, views, grid, grid]: how much each patch speaks for a class."""
        ...


def open_embedder(study: Study, backbone_sha256: str, weights: Weights) -> Embedder:
    if isinstance(weights, WholeNetwork):
        return ServedNetwork(study, weights)
    backbone = load_backbone(study.backbone, backbone_sha256)
    return Network(backbone, torch.tensor(weights.a), torch.tensor(weights.b), pooling_of(study))


def embedding_shape(study: Study, weights: Weights) -> tuple[int, int]:
    """How many parts an embedding joins, each of length 1, and the width of each."""
    if isinstance(weights, WholeNetwork):
        return len(study.inputs) * len(weights.tokens), weights.tokens.shape[2]
    return embedding_parts(study), weights.b.shape[2]
