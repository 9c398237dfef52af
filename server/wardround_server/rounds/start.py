"""What a round builds on."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from wardround.model.version import read_manifest, read_weights
from wardround.protocol.domains import DomainRef
from wardround.protocol.tasks import Classifier, Weights
from wardround_server.rounds.contributions import Space, read_decoder, read_federation
from wardround_server.rounds.statistics import Contributions


@dataclass(frozen=True)
class Published:
    adapter: Weights
    classifier: Classifier


@dataclass(frozen=True)
class Start:
    """Only `published` and its `decoder` hold anything of the `dropped` domains, which leave or arrive again."""

    contributions: Contributions = field(default_factory=dict)
    dropped: tuple[DomainRef, ...] = ()
    version: int | None = None
    published: Published | None = None
    space: Space | None = None
    decoder: np.ndarray | None = None


def resume(parent: Path, dropped_ids: Collection[str]) -> Start:
    manifest, federation = read_manifest(parent), read_federation(parent)
    weights, prototypes = read_weights(parent, manifest)
    dropped = tuple(each.domain for each in federation.contributions if each.domain.id in dropped_ids)
    return Start(
        contributions={each.domain: each for each in federation.contributions if each.domain not in dropped},
        dropped=dropped,
        version=manifest.version,
        published=Published(weights, Classifier(adapter=weights.digest, prototypes=prototypes)),
        space=None if dropped else federation.space,
        decoder=read_decoder(parent) if manifest.study.settings.drdn else None,
    )
