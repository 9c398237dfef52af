"""What users wait for: a whole study and its later rounds, and how the sites' work grows with their number."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.timing.bench import Bench, Figures, with_ratios
from benchmarks.tiny import write_pictures
from wardround.protocol.replies import Progress, Reply
from wardround.protocol.study import Study
from wardround.protocol.tasks import Task
from wardround_cli.simulation.data_folder import DataFolder
from wardround_cli.simulation.federation import Simulation
from wardround_client.consent.policy import Policy
from wardround_server.rounds.roster import Sites

FEW, MANY = 10, 40
_POLICIES = ("standard", "trusting")


def whole_study(bench: Bench) -> Figures:
    """`wardround simulate`, with no cache. An earlier release that knew no policies did what `trusting` does."""
    commands = {each: [sys.executable, "-m", "wardround_cli", "simulate", "--policy", each] for each in _POLICIES}
    if bench.earlier:
        commands["earlier"] = [str(bench.earlier), "simulate"]
    figures = {}
    for name, command in commands.items():
        run = _simulate(command, bench.folder, bench.scratch / f"study-{name}")
        figures |= {f"{name}_{key}": value for key, value in run.items()}
    if not bench.earlier:
        return figures
    return with_ratios({"earlier": figures["earlier_seconds"] / figures["trusting_seconds"]}, figures)


def _simulate(command: list[str], data: Path, state: Path) -> Figures:
    """From the start to the last version's manifest, and from each manifest to the next."""
    start = time.time()
    ran = subprocess.run([*command, data, "--state", state, "--json"], check=True, stdout=subprocess.PIPE)
    summary = json.loads(ran.stdout)
    ends = sorted(path.stat().st_mtime for path in Path(summary["model"]).parent.glob("*/manifest.json"))
    return {
        "seconds": ends[-1] - start,
        "rounds_seconds": [round(end - begin, 1) for begin, end in pairwise([start, *ends])],
        "accuracy": summary["accuracy"],
        "balanced_accuracy": summary["balanced_accuracy"],
    }


@dataclass
class _Meter:
    """Adds up what all sites do, and nothing of the coordinator's."""

    sites: Sites | None = None
    processor_s: float = 0
    embedded: int = 0

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        start = time.process_time()
        replies = self.sites.ask(tasks)
        self.processor_s += time.process_time() - start
        return replies

    def on_progress(self, _: str, progress: Progress) -> None:
        if progress.activity == "embedding" and not progress.done:
            self.embedded += progress.total


def many_sites(bench: Bench) -> Figures:
    """A study of 10 sites is the first 10 rounds of one of 40. Each site has 72 made-up pictures."""
    folders = {f"site-{number}": bench.scratch / "many-sites" / str(number) for number in range(MANY)}
    for seed, folder in enumerate(folders.values()):
        write_pictures(folder, ["a", "b"], seed)
    data = DataFolder(Study(name="many", kind="image", labels=["a", "b"]), folders, None)
    figures: Figures = {}
    for policy in _POLICIES:
        meter = _Meter()
        simulation = Simulation(data, bench.scratch / f"many-{policy}", Policy(level=policy), False, meter.on_progress)
        meter.sites = simulation.sites
        totals = [{"processor_s": meter.processor_s, "embedded": meter.embedded} for _ in simulation.run(meter)]
        for name, many in totals[MANY - 1].items():
            few = totals[FEW - 1][name]
            figures |= {f"{policy}_{name}_{FEW}": few, f"{policy}_{name}_{MANY}": many}
            figures[f"{policy}_{name}_growth"] = many / few
    return figures
