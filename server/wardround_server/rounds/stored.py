"""What the coordinator keeps beside a model version to build the next one, and how format 1 of that is read."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from pydantic import TypeAdapter

from wardround.errors import MismatchError
from wardround.files import share_file, write_atomically
from wardround.learning.merge import compact
from wardround.model.embedder import embedding_shape
from wardround.model.version import read_manifest, read_weights
from wardround.model.vit.adapter import LAYER_OF
from wardround.protocol import wire
from wardround.protocol.base import Frozen, Sha256
from wardround.protocol.domains import DomainRef
from wardround.protocol.format_1 import Means
from wardround.protocol.replies import Factors, Projection, Summary
from wardround.protocol.tasks import Adapter, Weights
from wardround.protocol.versions import require_format
from wardround.protocol.wire import Array
from wardround_server.rounds.contributions import PARTS_FOLDER, Contribution, Contributions

CONTRIBUTIONS_FORMAT = 1
CONTRIBUTIONS_FILE = "contributions.json"
DECODER_FILE = "decoder.safetensors"
_ALL_IN_ONE_FILE = "contributions.safetensors"
_NEGLIGIBLE = 1e-3

Part = TypeVar("Part", bound=Frozen)


class _Entry(Frozen):
    """A contribution, with the hash of each part in the place of the part. `labels` is how many its study had."""

    domain: DomainRef
    labels: int
    summary: Sha256
    projection: Sha256 | None
    factors: Sha256 | None
    merged: bool


class _Index(Frozen):
    format: int = CONTRIBUTIONS_FORMAT
    contributions: list[_Entry]


class _AllInOne(Frozen):
    """As 0.2.0 wrote it. Its format is the one in the manifest of the version that it lies beside."""

    contributions: tuple[Contribution, ...]


class _Decoder(Frozen):
    """DRDN's, which the next training goes on with. No prediction needs it."""

    weights: Array


def read_contributions(folder: Path) -> tuple[Contribution, ...]:
    if (folder / CONTRIBUTIONS_FILE).exists():
        return tuple(_read_contribution(folder, entry) for entry in _read_index(folder).contributions)
    manifest = read_manifest(folder)
    if manifest.format == 1:
        weights, _ = read_weights(folder, manifest)
        return _read_format_1(folder, weights, parts=embedding_shape(manifest.study.settings, weights).parts)
    return wire.decode((folder / _ALL_IN_ONE_FILE).read_bytes(), TypeAdapter(_AllInOne)).contributions


def write_contributions(folder: Path, contributions: Contributions, parent: Path | None = None) -> None:
    """What the version in `parent` has too is a hard link, or a study's disk would grow with the square of its rounds.

    Each folder is still whole by itself, and a part is gone with the last version that holds it.
    """
    entries = [_write_contribution(folder, each, parent) for each in contributions.values()]
    write_atomically(folder / CONTRIBUTIONS_FILE, _Index(contributions=entries).model_dump_json().encode())


def _write_contribution(folder: Path, contribution: Contribution, parent: Path | None) -> _Entry:
    own = _without_later_labels(contribution)
    return _Entry(
        domain=own.domain,
        labels=len(contribution.summary.means),
        summary=_write_part(folder, own.summary, parent),
        projection=_write_part(folder, own.projection, parent) if own.projection else None,
        factors=_write_part(folder, own.factors, parent) if own.factors else None,
        merged=own.merged,
    )


def _without_later_labels(contribution: Contribution) -> Contribution:
    """Each new label of a study adds a row of zeros, which must not make every domain's parts new."""
    means = contribution.summary.means
    trimmed = contribution.with_labels(1 + np.flatnonzero(means.any(axis=1)).max(initial=0).item())
    loses_nothing = wire.encode(trimmed.with_labels(len(means))) == wire.encode(contribution)
    return trimmed if loses_nothing else contribution


def _write_part(folder: Path, part: Frozen, parent: Path | None) -> str:
    content = wire.encode(part)
    digest = hashlib.sha256(content).hexdigest()
    # The parent may lack it, or may just have been purged.
    with suppress(FileNotFoundError):
        if parent:
            share_file(_part_file(parent, digest), _part_file(folder, digest))
            return digest
    write_atomically(_part_file(folder, digest), content)
    return digest


def _read_index(folder: Path) -> _Index:
    path = folder / CONTRIBUTIONS_FILE
    try:
        stored = json.loads(path.read_bytes())
        require_format(str(path), stored["format"], CONTRIBUTIONS_FORMAT)
        return _Index.model_validate(stored)
    except (KeyError, TypeError, ValueError):
        raise _damaged(path) from None


def _read_contribution(folder: Path, entry: _Entry) -> Contribution:
    return Contribution(
        domain=entry.domain,
        summary=_read_part(folder, entry.summary, Summary),
        projection=_read_part(folder, entry.projection, Projection) if entry.projection else None,
        factors=_read_part(folder, entry.factors, Factors) if entry.factors else None,
        merged=entry.merged,
    ).with_labels(entry.labels)


def _read_part(folder: Path, digest: str, kind: type[Part]) -> Part:
    path = _part_file(folder, digest)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise _damaged(path)
    return wire.decode(content, TypeAdapter(kind))


def _part_file(folder: Path, digest: str) -> Path:
    return folder / PARTS_FOLDER / f"{digest}.safetensors"


def _damaged(path: Path) -> MismatchError:
    cause = f"The stored file {path.name} is damaged."
    return MismatchError("message_invalid", cause, "Restore the version's folder from a backup.")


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
    stored = wire.decode((folder / _ALL_IN_ONE_FILE).read_bytes(), TypeAdapter(_Federation))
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
