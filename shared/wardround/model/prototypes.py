"""The classifier: cosines to class prototypes, in a whitened space."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.protocol.tasks import Prototypes

# Every case gets one more coordinate of this size. Without it a cosine would ignore how far out a case lies, and
# with two classes could only be 1 or -1.
LIFT = 2.0


@dataclass(frozen=True)
class Head:
    """logits = scale * cos((embedding - centre) @ projection, prototypes) + log_prior

    `label_ids` (ascending), `counts` and `log_prior` are [classes], `centre` is [features], `projection`
    is [features, width], `prototypes` is [classes, width + 1] with rows of length 1, and `scale` is [].
    """

    label_ids: Tensor
    counts: Tensor
    centre: Tensor
    projection: Tensor
    prototypes: Tensor
    scale: Tensor
    log_prior: Tensor

    def whiten(self, embeddings: Tensor) -> Tensor:
        """[cases, features] to [cases, width + 1], each of length 1."""
        return F.normalize(F.pad((embeddings - self.centre) @ self.projection, (0, 1), value=LIFT), dim=-1)

    def cosines(self, embeddings: Tensor) -> Tensor:
        return self.whiten(embeddings) @ self.prototypes.T

    def logits(self, embeddings: Tensor) -> Tensor:
        return self.scale * self.cosines(embeddings) + self.log_prior

    def classify(self, embeddings: Tensor, among: Tensor | None = None) -> Tensor:
        """The likeliest label id of each case, optionally `among` some label ids."""
        logits = self.logits(embeddings)
        if among is not None:
            logits = logits.masked_fill(~torch.isin(self.label_ids, among), -torch.inf)
        return self.label_ids[logits.argmax(dim=1)]

    def class_points(self) -> Tensor:
        """[classes, width]: the prototypes before the lift, where half a squared distance is a fall in a logit."""
        return self.scale.sqrt() * self.prototypes[:, :-1] / self.prototypes[:, -1:]

    def sharpened(self, sharpness: float) -> Self:
        return replace(self, scale=self.scale * sharpness)

    def to(self, device: torch.device) -> Self:
        return type(self)(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def to_message(self) -> Prototypes:
        return Prototypes(**{name: tensor.numpy() for name, tensor in vars(self).items()})

    @classmethod
    def from_message(cls, message: Prototypes) -> "Head":
        kind = cls if message.projection.size else TrainedHead
        return kind(**{name: torch.tensor(array) for name, array in message})


class TrainedHead(Head):
    """A network's own heads. Nothing is whitened: `centre` and `projection` are empty, and `prototypes` is
    [classes, features].
    """

    def whiten(self, embeddings: Tensor) -> Tensor:
        return embeddings
