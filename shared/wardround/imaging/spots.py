"""Finds the spots of a volume that deserve a closer look: small things with an edge all around them.

Most anatomy comes in sheets and tubes, whose edges face a few ways. The edge of a nodule, a cyst or a ring faces one
centre from every side, whether it is bright or dark. This is the convergence index of Kobatake and Hashimoto (1999).
Nothing here is learnt. Lengths are in voxels, and grey values run from 0 to about 1.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from wardround.protocol.study import MAX_CLOSE_UPS

# A slope well above this counts in full, so that a clear edge is worth no less than a glaring one.
_CLEAR_SLOPE = 0.07
_SCREENING_RADII = (1.4, 2.0, 2.8, 4.0, 5.6, 8.0)
_CANDIDATES = 300
_FINALISTS = 24
_CENTRING_STEPS = (0.6, 0.35)
_RADII = 1.15 ** torch.arange(16)
_RAYS = 34
_UNEVENNESS_PENALTY = 0.7
# Below this radius, texture is often round by chance.
_TELLING_RADIUS = 3.0
_MIN_DISTANCE = 6.0
# A single slice has many discs. One scores this much more if it ends, by differing clearly from the slices beyond it.
_ENDING_BONUS = 0.3
_CLEAR_CONTRAST = 0.15
# The score of the roundest thing in ordinary anatomy, by how many dimensions were searched.
_ORDINARY_SCORE = {2: 1.09, 3: 0.55}
# As a share of the field. It allows for a head that is turned by about 10 degrees.
_PAIR_TOLERANCE = 0.13
_MAX_PAIR_DISCOUNT = 0.25


def find_spots(grey: Tensor, thickness: float | None) -> tuple[Tensor, Tensor]:
    """The places [spots, 3] of the best spots in `grey` [slices, rows, columns], and how much each stands out [spots].

    That is about 0 for the roundest thing in ordinary anatomy, and 0.2 or more for a clear finding. Voxels are cubes,
    unless the slices have a `thickness`: then each is searched alone.
    """
    axes = (1, 2) if thickness else (0, 1, 2)
    # With its edge repeated, even a single slice has a slope.
    slopes = torch.stack(torch.gradient(F.pad(grey[None], [1] * 6, "replicate")[0]))[:, 1:-1, 1:-1, 1:-1]
    if thickness:
        slopes[0] = 0
    edges = slopes * (slopes.square().sum(dim=0) + _CLEAR_SLOPE**2).rsqrt()
    candidates = _peaks(_convergence(edges, axes), axes)
    roundness = _Roundness(grey, edges, _rays(in_plane=bool(thickness)), thickness)
    best_first = roundness(candidates).argsort(descending=True, stable=True)
    centres, scores = _centred(roundness, candidates[best_first[:_FINALISTS]], axes)
    spots, spot_scores = torch.zeros(MAX_CLOSE_UPS, 3), torch.zeros(MAX_CLOSE_UPS)
    for place in range(MAX_CLOSE_UPS):
        best = scores.argmax()
        spots[place], spot_scores[place] = centres[best], scores[best]
        scores[(centres - centres[best]).norm(dim=1) < _MIN_DISTANCE] = 0
    return spots, spot_scores - _ORDINARY_SCORE[len(axes)]


def discount_pairs(places: Tensor, prominences: Tensor) -> Tensor:
    """`prominences` [spots], lowered for a spot that has a twin on the body's other side, as an eye has.

    `places` [spots, 3] are in RAS, from the body's centre, as shares of the field. The discount is limited, so that a
    clear finding on both sides still stands out.
    """
    mirrored = places * torch.tensor([-1, 1, 1])
    are_twins = (torch.cdist(places, mirrored) < _PAIR_TOLERANCE) & (torch.cdist(places, places) > _PAIR_TOLERANCE)
    return prominences - (are_twins * prominences).amax(dim=1).clamp(0, _MAX_PAIR_DISCOUNT)


@dataclass(frozen=True)
class _Roundness:
    """The strict score: how well every ray meets an edge head on, at about one radius. A ring has two such edges."""

    grey: Tensor
    edges: Tensor
    rays: Tensor
    thickness: float | None

    def __call__(self, centres: Tensor) -> Tensor:
        """[centres, 3] to [centres]."""
        met = _at(self.edges, centres[:, None, None] + self.rays[:, None] * _RADII[:, None])
        outwards = (met * self.rays.T[:, None, :, None]).sum(dim=0)
        head_on = outwards * (outwards.abs() * (met.square().sum(dim=0) + 1e-12).rsqrt()) ** 3
        # [rising or falling, centres, rays, radii]. Nothing is a true sphere, so an edge may be a step early or late.
        evidence = torch.stack([F.max_pool1d(sign * head_on, 3, stride=1, padding=1) for sign in (1, -1)])
        mean = evidence.mean(dim=2)
        unevenness = (evidence - mean[:, :, None]).square().mean(dim=2).sqrt()
        all_around = (mean - _UNEVENNESS_PENALTY * unevenness).relu() * _credit(_RADII)
        if self.thickness:
            all_around *= 1 + _ENDING_BONUS * self._ending(centres, self.thickness)
        return all_around.amax(dim=2).norm(dim=0)

    def _ending(self, centres: Tensor, thickness: float) -> Tensor:
        """[dark or bright, centres, radii], from 0 to 1. It is 0 for a vessel, or the cap of a large round organ."""
        inside = centres[:, None, None] + self.rays[:8, None] * 0.65 * _RADII[:, None]
        beyond = (_RADII / thickness + 0.5).ceil()[:, None] * torch.tensor([1, 0, 0])
        before, own, after = (_at(self.grey[None], inside + side * beyond)[0].mean(dim=1) for side in (-1, 0, 1))
        contrasts = torch.stack([torch.minimum(before, after) - own, own - torch.maximum(before, after)])
        return (contrasts / _CLEAR_CONTRAST).tanh().relu()


def _at(values: Tensor, points: Tensor) -> Tensor:
    """`values` [channels, slices, rows, columns] at `points` [a, b, c, 3], as [channels, a, b, c]."""
    grid = (2 * points + 1) / torch.tensor(values.shape[1:]) - 1
    return F.grid_sample(values[None], grid.flip(-1)[None], padding_mode="border", align_corners=False)[0]


def _centred(roundness: _Roundness, centres: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`centres` [spots, 3], moved by part of a voxel to where they are roundest, and their roundness [spots]."""
    forwards = torch.eye(3)[list(axes)]
    moves = torch.cat([torch.zeros(1, 3), forwards, -forwards])
    for step in _CENTRING_STEPS:
        tried = centres[:, None] + step * moves
        scores, best = roundness(tried.flatten(0, 1)).view(len(centres), -1).max(dim=1)
        centres = tried[torch.arange(len(centres)), best]
    return centres, scores


def _convergence(edges: Tensor, axes: tuple[int, ...]) -> Tensor:
    """[slices, rows, columns]: a quick, lenient score, which is the flux of `edges` through the best spheres."""
    sides = edges.shape[1:]
    padded = tuple(16 * math.ceil((sides[axis] + 4) / 16) for axis in axes)
    edges = F.pad(edges, [1] * 6)
    divergence = sum(edges[axis].roll(-1, axis) - edges[axis].roll(1, axis) for axis in axes)
    spectrum = torch.fft.rfftn(torch.as_tensor(divergence)[1:-1, 1:-1, 1:-1], padded, axes)
    outwards, inwards = torch.zeros(2, *sides)
    for ball in _balls(padded):
        flux = torch.fft.irfftn(spectrum * ball, padded, axes)[: sides[0], : sides[1], : sides[2]]
        outwards, inwards = torch.maximum(outwards, flux), torch.minimum(inwards, flux)
    return torch.hypot(outwards, inwards)


@lru_cache(maxsize=4)
def _balls(sides: tuple[int, ...]) -> list[Tensor]:
    """The spectra of soft balls. A divergence summed over one is the mean flux through its surface, by Gauss."""
    offsets = torch.stack(torch.meshgrid([torch.fft.fftfreq(side, 1 / side) for side in sides], indexing="ij"))
    distances = offsets.norm(dim=0)
    spectra = []
    for radius in _SCREENING_RADII:
        ball = ((radius - distances) / (0.2 * radius + 0.5) + 0.5).clamp(0, 1)
        surface = ball.sum() * len(sides) / radius
        spectra.append(torch.fft.rfftn(ball / surface * _credit(torch.tensor(radius))).real.contiguous())
    return spectra


def _peaks(scores: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The indices [candidates, 3] of the highest local maxima."""
    nearby = scores
    for axis in axes:
        nearby = torch.maximum(nearby, torch.maximum(nearby.roll(1, axis), nearby.roll(-1, axis)))
    peaks = (scores == nearby) & (scores >= scores.mean())
    return peaks.nonzero()[scores[peaks].argsort(descending=True, stable=True)[:_CANDIDATES]]


def _rays(in_plane: bool) -> Tensor:
    """[rays, 3]: directions spread evenly over a circle or a sphere, along a golden spiral."""
    steps = torch.arange(_RAYS) + 0.5
    heights = torch.zeros(_RAYS) if in_plane else 1 - 2 * steps / _RAYS
    angles = steps * math.pi * (3 - math.sqrt(5))
    widths = (1 - heights**2).sqrt()
    return torch.stack([heights, widths * angles.cos(), widths * angles.sin()], dim=1)


def _credit(radii: Tensor) -> Tensor:
    return 1.1 * (radii / _TELLING_RADIUS).clamp(max=1) ** 0.35
