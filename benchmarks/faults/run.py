"""A whole study under a plan of faults, and what must hold afterwards."""

import hashlib
import itertools
import json
import random
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.consortium import Consortium, NotSurvived
from benchmarks.faults.plan import LABELS, Plan
from benchmarks.faults.rounds import Round
from benchmarks.tiny import write_backbone, write_pictures, write_study
from wardround.model.version import WEIGHTS_FILE
from wardround.protocol import wire
from wardround.protocol.study import read_study
from wardround.protocol.views import RoundView
from wardround_cli.simulation.data_folder import noise_key_of
from wardround_client.consent.account import set_noise_key
from wardround_server.rounds.stored import read_contributions


@dataclass(frozen=True)
class Outcome:
    rounds: list[RoundView]
    refused: list[RoundView]
    resumed_at: list[int]
    weights_sha256: str


@contextmanager
def consortium_for(plan: Plan, root: Path, postgres: str | None = None) -> Iterator[Consortium]:
    write_backbone(root / "backbone")
    seeds = itertools.count()
    for policy, rounds in plan.studies.items():
        for index in range(len(rounds)):
            # The third class arrives with the second domain.
            write_pictures(root / "data" / policy / _domain(index), LABELS[: 2 + index], next(seeds))
        write_study(root / "data" / policy / "study.toml", policy, LABELS, epochs=50, batch_size=6)
    consortium = Consortium(root, plan.sites, postgres)
    try:
        consortium.start()
        yield consortium
    finally:
        consortium.stop()


def survive(consortium: Consortium, plan: Plan, policy: str, report: Callable[[str], None]) -> Outcome:
    """Raises `NotSurvived` unless the study of this `policy` ends as an undisturbed one does."""
    data = consortium.root / "data" / policy
    undisturbed = ThreadPoolExecutor(max_workers=1).submit(_simulate, consortium, policy)
    consortium.command("study", "create", data / "study.toml")
    # With the simulation's key, noise that a fault had drawn anew would show in the weights.
    for site in plan.sites:
        set_noise_key(consortium.root / site, noise_key_of(read_study(data / "study.toml")))
    rounds = []
    for index, faults in enumerate(plan.studies[policy]):
        title = f"Domain {index + 1} under {policy}"
        site = plan.sites[index % len(plan.sites)]
        consortium.offer(policy, site, data / _domain(index), policy)
        round_ = Round(consortium, policy, site, _domain(index))
        round_.suffer(faults, lambda fault, title=title: report(f"{title}: {fault}"))
        if round_.view.state != "succeeded":
            raise NotSurvived(f"The round did not succeed: {round_.view}")
        found = _fingerprint(round_.folder)
        expected = _fingerprint(undisturbed.result() / str(index + 1))
        if found != expected:
            raise NotSurvived(f"The version is {found}, and the undisturbed one {expected}.")
        report(f"{title} is in, after {round_.view.attempts} attempt(s), with the undisturbed weights.")
        rounds.append(round_)
    refused = [view for each in rounds for view in each.refused]
    _require_each_once(consortium, policy, [each.view for each in rounds], refused)
    consortium.command("audit", "verify")
    resumed_at = [step for each in rounds for step in each.resumed_at]
    return Outcome([each.view for each in rounds], refused, resumed_at, str(found["weights"]))


def time_cancels(consortium: Consortium, count: int, seed: int) -> Iterator[float]:
    """Seconds from the request until the site says that its training has stopped."""
    if not count:
        return
    site, chance = consortium.sites[0], random.Random(seed)
    endless = write_study(consortium.root / "endless.toml", "endless", LABELS, epochs=200, batch_size=2)
    consortium.command("study", "create", endless)
    write_pictures(consortium.root / "endless", LABELS, seed=50)
    consortium.offer("endless", site, consortium.root / "endless", "trusting")
    lines = consortium.services[site].lines
    for _ in range(count):
        round_ = Round(consortium, "endless", site, "endless")
        round_.carry_past(lambda step: step == "train")
        round_.carry_for(chance.uniform(2, 6))
        seen, asked_at = len(lines), time.monotonic()
        round_.cancel()
        round_.carry_past(lambda _, seen=seen: "train: cancelled" in "".join(lines[seen:]))
        yield time.monotonic() - asked_at
        round_.finish()
        # The next training would otherwise go on from this one's checkpoint, and might end.
        shutil.rmtree(consortium.root / site / "embeddings" / "endless")


def _domain(index: int) -> str:
    return f"scanner-{index + 1}"


def _simulate(consortium: Consortium, policy: str) -> Path:
    """The folder of the versions that the same rounds make with no network and no fault."""
    options = "--policy", policy, "--state", consortium.root / "undisturbed", "--json"
    summary = json.loads(consortium.command("simulate", consortium.root / "data" / policy, *options))
    return Path(summary["model"]).parent


def _fingerprint(version: Path) -> dict[str, object]:
    """All that each domain sent counts too, since the weights do not hold a B that was not merged."""
    sent = [
        (each.domain.name, release.step, hashlib.sha256(wire.encode(release)).hexdigest())
        for each in read_contributions(version)
        for release in (each.summary, each.projection, each.factors)
        if release
    ]
    return {"weights": hashlib.sha256((version / WEIGHTS_FILE).read_bytes()).hexdigest(), "domains": sent}


def _require_each_once(consortium: Consortium, study: str, accepted: list[RoundView], refused: list[RoundView]) -> None:
    """Every round still stands as it ended, and the versions form one line that ends in the published one."""
    rounds, versions = consortium.ask(lambda client: (client.rounds(study), client.versions(study)))
    if rounds != sorted(accepted + refused, key=lambda view: view.number):
        raise NotSurvived(f"The rounds have changed since they ended: {rounds}")
    numbers = [view.version for view in accepted]
    line = [(number, parent, number == numbers[-1]) for number, parent in zip(numbers, [None, *numbers], strict=False)]
    if sorted((each.version, each.parent, each.published) for each in versions) != line:
        raise NotSurvived(f"The versions are not those of the rounds {numbers}, each built on the one before.")
