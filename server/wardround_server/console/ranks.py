"""The rank that each domain's adapter chose in each layer. It comes from what single sites sent."""

import logging
from dataclasses import dataclass

from wardround.errors import WardroundError
from wardround_server.rounds.stored import read_contributions
from wardround_server.service import Coordinator
from wardround_server.store import studies, versions

_PARTS = ("Query, key and value", "Projection")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ranks:
    """`by_part` gives each part's rank in each block."""

    domain: str
    by_part: dict[str, list[int]]
    max_rank: int
    merged: bool


def read_ranks(coordinator: Coordinator, study: str, version: int) -> list[Ranks] | str:
    """Or the reason why there are none. The rest of the card is worth showing all the same."""
    with coordinator.database.reading() as session:
        folder = versions.folder_of(coordinator.state.models, studies.get(session, study), version)
    try:
        contributions = read_contributions(folder)
    except (OSError, WardroundError) as error:
        log.error("Cannot read the contributions in %s: %s", folder, error)
        return "The version's contributions are missing or damaged. Ask the operator to restore them from a backup."
    ranks = [
        Ranks(
            domain=each.domain.id,
            by_part=dict(zip(_PARTS, each.factors.mask.sum(axis=-1).T.astype(int).tolist(), strict=True)),
            max_rank=each.factors.mask.shape[-1],
            merged=each.merged,
        )
        for each in contributions
        if each.factors
    ]
    return ranks or "No domain of this version sent an adapter with ranks."
