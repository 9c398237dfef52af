"""A transformer block with two paths through the same weights: one for patches, and one for task tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

_MLP_RATIO = 4


class Block(nn.Module):
    """Pre-norm self-attention and an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, _MLP_RATIO * width)
        self.fc2 = nn.Linear(_MLP_RATIO * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x)
        return self.finish(x, product(scores(q, k).softmax(dim=-1), v))

    def project(self, x: Tensor) -> Tensor:
        """[pictures, tokens, width] to Q, K and V: [3, pictures, heads, tokens, width / heads]."""
        return self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class LocalBlock(Block):
    """With ConViT's spatial prior: attention = (1 - g) softmax(Q K^T) + g softmax(-sharpness |offset - centre|^2).

    Each head learns its gate g, its centre and its sharpness, and starts as one tap of a convolution.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        side = math.ceil(math.sqrt(heads))
        self.gates = nn.Parameter(torch.ones(heads))
        self.centres = nn.Parameter(grid_places(side)[:heads] - (side - 1) / 2)
        self.sharpness = nn.Parameter(torch.ones(heads))

    def patch_path(self, x: Tensor, qkv: Tensor, places: Tensor) -> Tensor:
        """`x` is [pictures, patches, width], and `places` [pictures or 1, patches, 2] their rows and columns."""
        q, k, v = qkv
        offsets = (places[:, None] - places[:, :, None])[:, None] - self.centres[:, None, None]
        prior = (-self.sharpness[:, None, None] * offsets.square().sum(dim=-1)).softmax(dim=-1)
        gates = self.gates.sigmoid()[:, None, None]
        attention = scores(q, k).softmax(dim=-1) * (1 - gates).to(v.dtype) + (gates * prior).to(v.dtype)
        return self.finish(x, product(attention, v))

    def task_path(self, tokens: Tensor, qkv: Tensor) -> Tensor:
        """[tasks, width] to [pictures, tasks, width]. Each attends to itself and the patches, and to no other task."""
        (_, k, v), (own_q, own_k, own_v) = qkv, self.project(tokens[None])
        to_itself = (own_q * own_k).sum(dim=-1, keepdim=True) * own_q.shape[-1] ** -0.5
        attention = torch.cat([to_itself.expand(k.shape[0], -1, -1, -1), scores(own_q, k)], dim=-1).softmax(dim=-1)
        return self.finish(tokens, attention[..., :1] * own_v + product(attention[..., 1:], v))


def scores(q: Tensor, k: Tensor) -> Tensor:
    return product(q * q.shape[-1] ** -0.5, k.transpose(-1, -2))


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. On CUDA a batched product with a side of 1, or else its gradient, would need a C compiler."""
    if 1 in (*left.shape[-2:], right.shape[-1]):
        return (left[..., None] * right[..., None, :, :]).sum(dim=-2)
    return left @ right


def grid_places(side: int) -> Tensor:
    """[side * side, 2]: the row and column of each cell."""
    return torch.cartesian_prod(*2 * [torch.arange(side, dtype=torch.float32)])


def draw_weights(module: nn.Module, generator: Generator) -> None:
    """Starts every linear layer anew from `generator`. Torch's own generator is shared by all threads."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=(3 * layer.in_features) ** -0.5, generator=generator)
            nn.init.zeros_(layer.bias)
