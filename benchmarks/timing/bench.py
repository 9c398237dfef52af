"""What the measures share: their data, a scratch folder, and a fair way to time several things."""

import csv
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.tiny import write_pictures
from wardround.protocol.recipe import Recipe
from wardround_cli.simulation.data_folder import DataFolder, read_data_folder
from wardround_cli.simulation.federation import Simulation
from wardround_client.consent.policy import Policy

Figures = dict[str, Any]
# Only under this policy does a site train, and so it costs the most time and sends the most.
TRUSTING = Policy(level="trusting")


@dataclass(frozen=True)
class Bench:
    """The fields after `scratch` are the command's options."""

    scratch: Path
    source: Path | None
    peers: tuple[str, ...]
    given_model: Path | None
    cases: int | None
    earlier: Path | None
    keep: Path

    @cached_property
    def folder(self) -> Path:
        """Of the study, as `wardround simulate` takes it."""
        if self.source:
            return self.source / "skin" if (self.source / "skin").is_dir() else self.source
        for seed in range(2):
            write_pictures(self.scratch / "pictures" / f"site-{seed}", ["a", "b", "c"], seed)
        return self.scratch / "pictures"

    @cached_property
    def data(self) -> DataFolder:
        return read_data_folder(self.folder, None)

    @cached_property
    def model(self) -> Path:
        if self.given_model:
            return self.given_model.absolute()
        study = self.data.study.model_copy(update={"recipe": Recipe(epochs=0)})
        versions = Simulation(replace(self.data, study=study), self.scratch / "frozen", TRUSTING).run()
        return [version for version in versions if version.manifest.verdict.accepted][-1].folder

    def rows(self, split: str, count: int | None) -> list[tuple[Path, str]]:
        """The files and labels of up to `count` of the rows in a `split`, spread evenly over all sites."""
        rows = []
        for folder in self.data.sites.values():
            with (folder / "labels.csv").open(encoding="utf-8") as sheet:
                rows += [(folder / row["path"], row["label"]) for row in csv.DictReader(sheet) if row["split"] == split]
        count = min(count or len(rows), len(rows))
        return [rows[place * len(rows) // count] for place in range(count)]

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


def with_ratios(ratios: Mapping[str, float], figures: Figures) -> Figures:
    """`ratios` says how many times as fast as each peer we are. The one that counts is the least."""
    fastest = min(ratios, key=ratios.__getitem__)
    each = {f"{name}_ratio": ratio for name, ratio in ratios.items()}
    return {"ratio": ratios[fastest], "fastest_peer": fastest, **each, **figures}
