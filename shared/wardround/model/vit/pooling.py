"""From a picture's tokens to one vector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.model.vit.encoder import Tokens

PARTS = 4
_CENTRE_SPREAD = 0.17


def centre_weights(grid: int) -> Tensor:
    """[grid * grid]: a bell around the centre, whose standard deviation is a share of the picture's side."""
    offsets = (torch.arange(grid) - (grid - 1) / 2) / (grid * _CENTRE_SPREAD)
    return (-(offsets[:, None] ** 2 + offsets**2) / 2).exp().flatten()


def pool(tokens: Tokens) -> Tensor:
    """[pictures, PARTS * width], in parts of length 1: the summary token, the mean patch token half way up, and a
    mean that favours the picture's centre both there and three quarters of the way up.
    """
    weights = centre_weights(tokens.grid).to(tokens.middle.device, non_blocking=True)[None]
    if tokens.kept is not None:
        weights = weights.take_along_dim(tokens.kept, dim=1)
    parts = (
        tokens.summary,
        tokens.middle.mean(dim=1),
        _weighted_sum(tokens.middle, weights),
        _weighted_sum(tokens.late, weights),
    )
    return torch.cat([F.normalize(part.float(), dim=-1) for part in parts], dim=-1)


def _weighted_sum(patches: Tensor, weights: Tensor) -> Tensor:
    """[pictures, patches, width] and [pictures or 1, patches] to [pictures, width]."""
    # Not a batched product: on CUDA its gradient, with an inner size of 1, would need a C compiler.
    return (weights[..., None] * patches).sum(dim=1)
