"""What the coordinator keeps beside a model version to build the next one: each domain's contribution."""

from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from wardround.files import write_atomically
from wardround.protocol import wire
from wardround.protocol.base import Frozen, Sha256
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Directions, Factors, Histograms, Means
from wardround.protocol.wire import Array

FEDERATION_FILE = "contributions.safetensors"
DECODER_FILE = "decoder.safetensors"


class Contribution(Frozen):
    """`adapter` names the adapter that the statistics were made under. They stand in while a site is offline.

    `merged` says whether the version's adapter holds this domain's B.
    """

    domain: DomainRef
    adapter: Sha256
    means: Means
    directions: Directions = Directions(directions=None)
    mean_variance: float | None = None
    factors: Factors | None = None
    histograms: Histograms | None = None
    merged: bool = False

    @property
    def cases(self) -> int:
        return int(self.means.counts.sum())


class Space(Frozen):
    """A `basis` [features, width] made for `classes`, and the within-class scatter in it.

    `cases` counts those of the domains that gave a full scatter.
    """

    basis: Array
    within: Array
    cases: int
    classes: tuple[int, ...]


class Federation(Frozen):
    """Its format is the one in the manifest of the version that it lies beside."""

    contributions: tuple[Contribution, ...]
    space: Space | None


class _Decoder(Frozen):
    """DRDN's, which the next training goes on with. No prediction needs it."""

    weights: Array


def read_federation(folder: Path) -> Federation:
    return wire.decode((folder / FEDERATION_FILE).read_bytes(), TypeAdapter(Federation))


def read_decoder(folder: Path) -> np.ndarray:
    return wire.decode((folder / DECODER_FILE).read_bytes(), TypeAdapter(_Decoder)).weights


def write_decoder(folder: Path, weights: np.ndarray) -> None:
    write_atomically(folder / DECODER_FILE, wire.encode(_Decoder(weights=weights)))
