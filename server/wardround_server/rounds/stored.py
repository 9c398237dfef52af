"""What the coordinator keeps beside a model version to build the next one, and how format 1 of that is read."""

from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from wardround.files import write_atomically
from wardround.learning.merge import compact
from wardround.model.embedder import embedding_shape
from wardround.model.version import read_manifest, read_weights
from wardround.model.vit.adapter import LAYER_OF
from wardround.protocol import wire
from wardround.protocol.base import Frozen
from wardround.protocol.domains import DomainRef
from wardround.protocol.format_1 import Means
from wardround.protocol.replies import Factors
from wardround.protocol.tasks import Adapter, Weights
from wardround.protocol.wire import Array
from wardround_server.rounds.contributions import Contribution, Contributions

CONTRIBUTIONS_FILE = "contributions.safetensors"
DECODER_FILE = "decoder.safetensors"
_NEGLIGIBLE = 1e-3


class _Stored(Frozen):
    """Its format is the one in the manifest of the version that it lies beside."""

    contributions: tuple[Contribution, ...]


class _Decoder(Frozen):
    """DRDN's, which the next training goes on with. No prediction needs it."""

    weights: Array


def read_contributions(folder: Path) -> tuple[Contribution, ...]:
    manifest = read_manifest(folder)
    if manifest.format == 1:
        weights, _ = read_weights(folder, manifest)
        return _read_format_1(folder, weights, parts=embedding_shape(manifest.study.settings, weights).parts)
    return wire.decode((folder / CONTRIBUTIONS_FILE).read_bytes(), TypeAdapter(_Stored)).contributions


def write_contributions(folder: Path, contributions: Contributions) -> None:
    write_atomically(folder / CONTRIBUTIONS_FILE, wire.encode(_Stored(contributions=tuple(contributions.values()))))


def read_decoder(folder: Path) -> np.ndarray | None:
    if not (folder / DECODER_FILE).exists():
        return None
    return wire.decode((folder / DECODER_FILE).read_bytes(), TypeAdapter(_Decoder)).weights


def write_decoder(folder: Path, weights: np.ndarray) -> None:
    write_atomically(folder / DECODER_FILE, wire.encode(_Decoder(weights=weights)))


class _Directions(Frozen):
    step: str
    directions: Array | None


class _Histograms(Frozen):
    step: str
    surprises: Array
    distances: Array
    patients: Array


class _Contribution(Frozen):
    domain: DomainRef
    adapter: str
    means: Means
    directions: _Directions
    mean_variance: float | None
    factors: Factors | None
    histograms: _Histograms | None
    merged: bool


class _Space(Frozen):
    basis: Array
    within: Array
    cases: int
    classes: tuple[int, ...]


class _Federation(Frozen):
    contributions: tuple[_Contribution, ...]
    space: _Space | None


def _read_format_1(folder: Path, weights: Weights, parts: int) -> tuple[Contribution, ...]:
    """`weights` are the version's own, and its embeddings have a squared length of `parts`."""
    stored = wire.decode((folder / CONTRIBUTIONS_FILE).read_bytes(), TypeAdapter(_Federation))
    return tuple(
        Contribution(
            domain=each.domain,
            summary=each.means.to_summary(parts, _patients(each)),
            factors=_with_inputs(each.factors, weights) if each.factors and isinstance(weights, Adapter) else None,
            merged=each.merged,
        )
        for each in stored.contributions
    )


def _patients(stored: _Contribution) -> np.ndarray | None:
    if stored.histograms and stored.histograms.patients.shape == stored.means.counts.shape:
        return stored.histograms.patients
    return None


def _with_inputs(stored: Factors, adapter: Adapter) -> Factors:
    """There Q, K and V each had a mask, and V's rows mixed the rows of the study's one fixed `a`."""
    mask = torch.tensor(stored.mask)
    u, v = (
        torch.zeros(*mask.shape, rows.shape[1]).index_put((mask,), torch.tensor(rows).float())
        for rows in (stored.u_columns, stored.v_rows)
    )
    a, b = compact(torch.tensor(adapter.a).float(), u.mT @ v)
    strengths = b.square().sum(dim=2)
    by_layer = torch.stack([strengths[:, :3].sum(dim=1), strengths[:, 3]], dim=1)
    active = by_layer >= _NEGLIGIBLE**2 * by_layer[..., :1]
    return Factors(
        mask=active.numpy(), u_columns=b.mT[active[:, LAYER_OF]].half().numpy(), v_rows=a[active].half().numpy()
    )
