"""From tokens to a case's embedding, which joins parts of length 1. Nothing here is learnt."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.model.vit.encoder import Encoder, Tokens
from wardround.protocol.study import Study

PARTS = 4
# The standard deviations of bells around the centre, as shares of the picture's side or of the volume's depth.
_CENTRE_SPREAD = 0.17
_WIDE_SPREAD = 0.25
_NARROW_SPREAD = 0.1
_DEPTH_SPREAD = 0.3
# A close-up counts half when its spot stands out by this much, and hardly at all when it is ordinary.
_HALF_PROMINENCE = 0.16
_PROMINENCE_SOFTNESS = 0.07
# How far one clear spot moves its part: enough to be told through privacy noise, and too little to drown the shape.
_SPOT_GAIN = 0.35


class AveragedViews:
    """Pools a picture, or a few slices of a volume, whose features are averaged."""

    parts = PARTS

    def pictures(self, pixels: Tensor) -> Tensor:
        """[cases, inputs, views, 3, size, size] to what the encoder is to see, [pictures, 3, size, size]."""
        return pixels.flatten(0, 2)

    def features(
        self, encoder: Encoder, pictures: Tensor, a: Tensor | None, b: Tensor | None, kept: Tensor | None
    ) -> Tensor:
        """[pictures, features]. The arguments are the encoder's."""
        return pool(encoder(pictures, a, b, kept))

    def join(self, features: Tensor, pixels: Tensor) -> Tensor:
        """The `features` of all the pictures in `pixels` to [cases, inputs * parts * width]."""
        return join_views(features.unflatten(0, pixels.shape[:3]))


@dataclass(frozen=True)
class SlabsAndSpots:
    """Pools a volume that is seen whole, into three parts: all of it, its centre, and its spots.

    A mean over a volume loses a small finding, so the close-ups are summed instead, each by how much its spot stands
    out. With no such spot that part is the same for everyone, and adds no variance to a study of shape.
    """

    close_ups: int
    parts = 3

    def pictures(self, pixels: Tensor) -> Tensor:
        """Close-ups turn grey, since their blue is only their weight."""
        pictures = pixels.clone()
        pictures[:, :, -self.close_ups :, 2] = pixels[:, :, -self.close_ups :, 0]
        return pictures.flatten(0, 2)

    def features(
        self, encoder: Encoder, pictures: Tensor, a: Tensor | None, b: Tensor | None, kept: Tensor | None
    ) -> Tensor:
        middle, late = encoder.patch_tokens(pictures, a, b, kept)
        return self.pool(middle, late, pictures.shape[-1] // encoder.shape.patch_px, kept)

    def pool(self, middle: Tensor, late: Tensor, grid: int, kept: Tensor | None = None) -> Tensor:
        """Patch tokens [pictures, patches, width] to [pictures, 2, width]: nearly all of each, and its centre."""
        parts = _bell_sum(middle, grid, kept, _WIDE_SPREAD), _bell_sum(late, grid, kept, _NARROW_SPREAD)
        return torch.stack(parts, dim=1).float()

    def join(self, features: Tensor, pixels: Tensor) -> Tensor:
        return self.join_weighted(features.unflatten(0, pixels.shape[:3]), self.weights(pixels))

    def weights(self, pixels: Tensor) -> Tensor:
        """[cases, inputs, close-ups], from 0 to 1."""
        centre = pixels.shape[-1] // 2
        prominences = pixels[:, :, -self.close_ups :, 2, centre, centre] / 127.5 - 1
        return torch.sigmoid((prominences - _HALF_PROMINENCE) / _PROMINENCE_SOFTNESS)

    def join_weighted(self, features: Tensor, weights: Tensor) -> Tensor:
        """`features` [cases, inputs, views, 2, width] and the close-ups' `weights` to [cases, inputs * 3 * width]."""
        wide, narrow = features[:, :, : -self.close_ups].unbind(dim=3)
        by_depth = _bell(narrow.shape[2], _DEPTH_SPREAD).to(features.device, non_blocking=True)
        close_ups = F.normalize(features[:, :, -self.close_ups :, 1], dim=-1)
        no_spot = features.shape[-1] ** -0.5
        parts = (
            wide.mean(dim=2),
            (by_depth[:, None] * narrow).sum(dim=2),
            no_spot + _SPOT_GAIN * (weights.to(features.device)[..., None] * close_ups).sum(dim=2),
        )
        return F.normalize(torch.stack(parts, dim=2), dim=-1).flatten(1)


Pooling = AveragedViews | SlabsAndSpots
AVERAGED_VIEWS = AveragedViews()


def pooling_of(study: Study) -> Pooling:
    return SlabsAndSpots(study.whole.close_ups) if study.whole else AVERAGED_VIEWS


def embedding_parts(study: Study) -> int:
    """How many parts a case's embedding joins, each as wide as the backbone."""
    return len(study.inputs) * pooling_of(study).parts


def centre_weights(grid: int, spread: float = _CENTRE_SPREAD) -> Tensor:
    """[grid * grid]: a bell around the centre, whose standard deviation is a share of the picture's side."""
    offsets = _offsets(grid, spread)
    return (-(offsets[:, None] ** 2 + offsets**2) / 2).exp().flatten()


def pool(tokens: Tokens) -> Tensor:
    """[pictures, PARTS * width], in parts of length 1: the summary token, the mean patch token half way up, and a
    mean that favours the picture's centre both there and three quarters of the way up.
    """
    parts = (
        tokens.summary,
        tokens.middle.mean(dim=1),
        _bell_sum(tokens.middle, tokens.grid, tokens.kept, _CENTRE_SPREAD),
        _bell_sum(tokens.late, tokens.grid, tokens.kept, _CENTRE_SPREAD),
    )
    return torch.cat([F.normalize(part.float(), dim=-1) for part in parts], dim=-1)


def join_views(features: Tensor) -> Tensor:
    """[cases, inputs, views, PARTS * width] to [cases, inputs * PARTS * width]: views are averaged, inputs joined."""
    parts = features.mean(dim=2).unflatten(-1, (PARTS, -1))
    return F.normalize(parts, dim=-1).flatten(1)


def _offsets(count: int, spread: float) -> Tensor:
    return (torch.arange(count) - (count - 1) / 2) / (count * spread)


def _bell(count: int, spread: float) -> Tensor:
    return (-(_offsets(count, spread) ** 2) / 2).exp()


def _bell_sum(patches: Tensor, grid: int, kept: Tensor | None, spread: float) -> Tensor:
    """[pictures, patches, width] to [pictures, width]."""
    weights = centre_weights(grid, spread).to(patches.device, non_blocking=True)[None]
    if kept is not None:
        weights = weights.take_along_dim(kept, dim=1)
    # Not a batched product: on CUDA its gradient, with an inner size of 1, would need a C compiler.
    return (weights[..., None] * patches).sum(dim=1)
