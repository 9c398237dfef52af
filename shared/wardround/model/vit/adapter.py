"""DK-DDIL's dynamic-rank adapter, on Q, K, V and the projection of every block."""

import math

import torch
from torch import Tensor, nn

from wardround.model.vit.encoder import Architecture, Encoder

ADAPTED_LAYERS = 4
_INITIAL_SCORE = 1.0


def make_a(shape: Architecture, rank: int, seed: int) -> Tensor:
    """The study's frozen input side, [depth, 2, rank, width], with orthonormal rows."""
    noise = torch.randn(shape.depth, 2, shape.width, rank, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.qr(noise).Q.mT.contiguous()


class DynamicRank(nn.Module):
    """One domain's B = (max rank / sum(m)) * U diag(m) V for each layer, so that W becomes W + B A.

    m is 1 where sigmoid(score) is over the layer's threshold, and for its `min_rank` best scores. Its
    gradient is that of sigmoid(score) - threshold. V lets m choose among learned directions, not rows of A.
    """

    def __init__(self, depth: int, width: int, max_rank: int, min_rank: int) -> None:
        super().__init__()
        layers = (depth, ADAPTED_LAYERS)
        self.min_rank = min(min_rank, max_rank)
        self.u = nn.Parameter(torch.zeros(*layers, width, max_rank))
        self.v = nn.Parameter(torch.eye(max_rank).repeat(*layers, 1, 1))
        self.scores = nn.Parameter(torch.full((*layers, max_rank), _INITIAL_SCORE))
        self.thresholds = nn.Parameter(torch.full((*layers, 1), 0.5))

    def mask(self) -> Tensor:
        """[depth, 4, max rank], each exactly 0 or 1."""
        margin = self.scores.sigmoid() - self.thresholds
        active = (margin > 0).scatter(-1, self.scores.topk(self.min_rank).indices, True)
        return active + (margin - margin.detach())

    def sparsity(self) -> Tensor:
        return self.scores.sigmoid().mean()

    def scaled_u(self) -> Tensor:
        mask = self.mask()
        return self.u * (mask / mask.mean(dim=-1, keepdim=True)).unsqueeze(-2)

    def forward(self) -> Tensor:
        """B, [depth, 4, width, max rank]."""
        return self.scaled_u() @ self.v


def max_b_norm(width: int) -> float:
    """The largest Frobenius norm of one layer's B: half that of a layer which keeps every length."""
    return math.sqrt(width) / 2


@torch.no_grad()
def active_factors(adapter: DynamicRank) -> tuple[Tensor, Tensor, Tensor]:
    """The mask, and what it keeps in float16: U's columns [active, width] and V's rows [active, max rank]."""
    mask = adapter.mask().bool()
    excess = torch.linalg.matrix_norm(adapter(), keepdim=True) / max_b_norm(adapter.u.shape[2])
    return mask, (adapter.scaled_u() / excess.clamp(min=1)).mT[mask].half(), adapter.v[mask].half()


def expand_factors(mask: Tensor, u_columns: Tensor, v_rows: Tensor) -> Tensor:
    """B, [depth, 4, width, max rank], from what `active_factors` gave."""
    u = torch.zeros(*mask.shape, u_columns.shape[1]).index_put((mask,), u_columns.float())
    v = torch.zeros(*mask.shape, v_rows.shape[1]).index_put((mask,), v_rows.float())
    return u.mT @ v


def fold(encoder: Encoder, a: Tensor, b: Tensor) -> Encoder:
    """An encoder with B A added to its weights. It shares all other weights with `encoder`."""
    a, b = a.to(encoder.device, torch.float32), b.to(encoder.device, torch.float32)
    folded = encoder.sharing_weights()
    for index in range(encoder.shape.depth):
        updates = {"qkv": b[index, :3].flatten(0, 1) @ a[index, 0], "proj": b[index, 3] @ a[index, 1]}
        for name, update in updates.items():
            weight = folded.get_parameter(f"blocks.{index}.{name}.weight")
            layer = folded.get_submodule(f"blocks.{index}.{name}")
            layer.weight = nn.Parameter(weight + update, requires_grad=False)
    return folded
