"""A whole study under a plan of faults, and what must hold afterwards."""

import hashlib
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
from wardround.protocol.views import RoundView
from wardround_server.rounds.stored import read_contributions

_STUDY = "noise"


@dataclass(frozen=True)
class Outcome:
    rounds: list[RoundView]
    refused: list[RoundView]
    resumed_at: list[int]
    weights_sha256: str


@contextmanager
def consortium_for(plan: Plan, root: Path, postgres: str | None = None) -> Iterator[Consortium]:
    write_backbone(root / "backbone")
    (root / "data").mkdir()
    for index in range(len(plan.rounds)):
        # The third class arrives with the second domain.
        write_pictures(root / "data" / _domain(index), LABELS[: 2 + index], seed=index)
    write_study(root / "data" / "study.toml", _STUDY, LABELS, epochs=50, batch_size=6)
    consortium = Consortium(root, plan.sites, postgres)
    try:
        consortium.start()
        yield consortium
    finally:
        consortium.stop()


def survive(consortium: Consortium, plan: Plan, report: Callable[[str], None]) -> Outcome:
    """Raises `NotSurvived` unless the study ends as an undisturbed one does."""
    undisturbed = ThreadPoolExecutor(max_workers=1).submit(_simulate, consortium)
    consortium.command("study", "create", consortium.root / "data" / "study.toml")
    rounds = []
    for index, faults in enumerate(plan.rounds):
        site = plan.sites[index % len(plan.sites)]
        consortium.offer(_STUDY, site, consortium.root / "data" / _domain(index))
        round_ = Round(consortium, _STUDY, site, _domain(index))
        round_.suffer(faults, lambda fault, index=index: report(f"Domain {index + 1}: {fault}"))
        if round_.view.state != "succeeded":
            raise NotSurvived(f"The round did not succeed: {round_.view}")
        [version] = consortium.state.models.glob(f"*/{round_.view.version}")
        found = _fingerprint(version)
        expected = _fingerprint(undisturbed.result() / str(index + 1))
        if found != expected:
            raise NotSurvived(f"The version is {found}, and the undisturbed one {expected}.")
        report(f"Domain {index + 1} is in, after {round_.view.attempts} attempt(s), with the undisturbed weights.")
        rounds.append(round_)
    refused = [view for each in rounds for view in each.refused]
    _require_each_once(consortium, [each.view for each in rounds], refused)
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
    consortium.offer("endless", site, consortium.root / "data" / _domain(1))
    lines = consortium.services[site].lines
    for _ in range(count):
        round_ = Round(consortium, "endless", site, _domain(1))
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


def _simulate(consortium: Consortium) -> Path:
    """The folder of the versions that the same rounds make with no network and no fault."""
    root = consortium.root
    options = "--state", root / "undisturbed", "--policy", "trusting", "--json"
    summary = json.loads(consortium.command("simulate", root / "data", *options))
    return Path(summary["model"]).parent


def _fingerprint(version: Path) -> dict[str, object]:
    """Each domain's B counts too, since the weights do not hold it when the gate keeps the earlier adapter."""
    trained = [
        (each.domain.name, each.cases, hashlib.sha256(wire.encode(each.factors)).hexdigest())
        for each in read_contributions(version)
    ]
    return {"weights": hashlib.sha256((version / WEIGHTS_FILE).read_bytes()).hexdigest(), "domains": trained}


def _require_each_once(consortium: Consortium, accepted: list[RoundView], refused: list[RoundView]) -> None:
    """Every round still stands as it ended, and the versions form one line that ends in the published one."""
    rounds, versions = consortium.ask(lambda client: (client.rounds(_STUDY), client.versions(_STUDY)))
    if rounds != sorted(accepted + refused, key=lambda view: view.number):
        raise NotSurvived(f"The rounds have changed since they ended: {rounds}")
    numbers = [view.version for view in accepted]
    line = [(number, parent, number == numbers[-1]) for number, parent in zip(numbers, [None, *numbers], strict=False)]
    if sorted((each.version, each.parent, each.published) for each in versions) != line:
        raise NotSurvived(f"The versions are not those of the rounds {numbers}, each built on the one before.")
