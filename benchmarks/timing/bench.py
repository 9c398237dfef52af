"""What the measures share: their data, a scratch folder, and a fair way to time several things."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from benchmarks.tiny import write_pictures
from wardround.protocol.recipe import Recipe
from wardround.protocol.study import Study
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_client.consent.policy import Policy

Figures = dict[str, float]
# Only under this policy does a site train, and so it costs the most time and sends the most.
TRUSTING = Policy(level="trusting")


@dataclass(frozen=True)
class Bench:
    source: Path | None
    scratch: Path

    @cached_property
    def data(self) -> DataFolder:
        if self.source:
            skin = self.source / "skin"
            return read_data_folder(skin if skin.is_dir() else self.source, None)
        folder = self.scratch / "pictures"
        write_pictures(folder, ["a", "b", "c"], seed=0)
        return DataFolder(Study(name="pictures", kind="image"), {"site": folder}, None)

    @cached_property
    def sites_by_size(self) -> list[str]:
        return sorted(self.data.sites, key=lambda name: sum(1 for _ in self.data.sites[name].rglob("*")))

    def simulation(self, site: str, state: str, **recipe: float) -> Simulation:
        study = self.data.study.model_copy(update={"recipe": Recipe(**recipe)})
        data = replace(self.data, study=study, sites={site: self.data.sites[site]})
        return Simulation(data, self.scratch / state, TRUSTING)


def in_turn(works: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Median seconds, after one turn to warm up. They take turns, so a change in the machine's load hits all alike."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(1 + turns)]
    return {name: statistics.median(turn[name] for turn in times[1:]) for name in works}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
