"""Faults after which a study should not end as an undisturbed one, each with what must hold instead.

They share one study, in which north and south have each taught a domain under the default policy.
"""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.faults.consortium import SITE_TIMEOUT_S, Consortium, NotSurvived
from benchmarks.tiny import write_study
from wardround.protocol.views import RoundView

_STUDY = "drills"
_LABELS = ("red", "green", "blue")
_SPLITS = ["train"] * 24 + ["val"] * 8 + ["test"] * 4


class Drills:
    def __init__(self, consortium: Consortium) -> None:
        self._consortium = consortium
        self._data = consortium.root / "drills"
        consortium.network.holds_messages = False
        for seed, name in enumerate(("north", "south", "beside", "long"), start=100):
            _write_colours(self._data / name, _LABELS, seed)
        self._create(_STUDY, epochs=1)
        for site in "north", "south":
            self._teach(site)

    def restore_after_a_withdrawal(self) -> str:
        """South withdraws after the backup, and is off when the restored coordinator starts a round."""
        consortium = self._consortium
        consortium.command("backup", consortium.root / "backup.zip")
        consortium.at_site("south", "withdraw", "--study", _STUDY, "--yes")
        used = self._ended(self._latest()).number
        consortium.services["south"].stop()
        consortium.restore(consortium.root / "backup.zip")
        round_ = self._start("north/north")
        self._when(round_, "wait for south's word", lambda now: _waits_for(now, "south", "unconfirmed"))
        consortium.services["south"].start()
        version = self._published(self._ended(round_))
        _require(self._sites_in(version) == ["north"], f"Version {version} holds what south had withdrawn.")
        _require(version > used, f"The number {version} may have been used before the restore.")
        self._teach("south")
        return f"version {version} has nothing of south"

    def rotated_labels_with_no_judge(self) -> str:
        """Rotated labels stay out while the one earlier site judges, has changed its folder, or is off.

        Honest ones get in while it is off.
        """
        consortium = self._consortium
        self._ended(consortium.ask(lambda client: client.withdraw(_STUDY, "south")).round)
        _write_colours(self._data / "rotated", _LABELS[1:] + _LABELS[:1], seed=200)
        consortium.offer(_STUDY, "south", self._data / "rotated")
        self._require_rejection("south/rotated")
        sheet = self._data / "north" / "labels.csv"
        rows = sheet.read_text()
        sheet.write_text(rows.rpartition("\n")[0])
        self._require_rejection("south/rotated")
        sheet.write_text(rows)
        consortium.services["north"].stop()
        self._require_rejection("south/rotated")
        self._teach("south")
        consortium.services["north"].start()
        consortium.wait_for_sites()
        return "they were rejected three times, and an honest arrival was published"

    def hung_disk_at_an_earlier_site(self) -> str:
        """South is withdrawn while north hangs in a read. Another study at north must end first."""
        consortium = self._consortium
        self._create("beside", epochs=0)
        consortium.offer("beside", "north", self._data / "beside")
        pipe = self._hang_cache("north")
        began = time.monotonic()
        withdrawal = consortium.ask(lambda client: client.withdraw(_STUDY, "south")).round
        self._when(withdrawal, "say that it waits for north", lambda now: _waits_for(now, "north", "no_progress"))
        self._published(self._ended(self._start("north/beside", "beside")))
        _require(not self._now(withdrawal).has_ended, "The other study had to wait for the one that hung.")
        version = self._published(self._ended(withdrawal))
        took_s = time.monotonic() - began
        [north] = consortium.ask(lambda client: client.version(_STUDY, version)).domains
        _require(north.absent == "site_stuck" and took_s < 2 * SITE_TIMEOUT_S, f"After {took_s:.0f} s: {north}")
        os.close(os.open(pipe, os.O_WRONLY))
        pipe.unlink(missing_ok=True)
        return f"the withdrawal took {took_s:.0f} s"

    def cancel_after_a_restart(self) -> str:
        """The coordinator is killed in a training. The round shows it again, and a cancel ends it at the site."""
        consortium = self._consortium
        self._create("long", epochs=200, batch_size=2)
        consortium.offer("long", "north", self._data / "long", "trusting")
        round_ = self._start("north/long", "long")
        self._when(round_, "train", _is_training)
        consortium.services["coordinator"].kill()
        self._when(round_, "show the training again", lambda now: now.attempts > 1 and _is_training(now))
        asked_at = time.monotonic()
        consortium.ask(lambda client: client.cancel_round("long", round_.number))
        ended = self._ended(round_)
        has_stopped = consortium.services["north"].has_said("long, round 1, long, step train: cancelled")
        _require(ended.state == "cancelled" and has_stopped, f"The round ended, and the site trains on: {ended}")
        shutil.rmtree(consortium.root / "north" / "embeddings" / "long")
        return f"the site stopped within {time.monotonic() - asked_at:.1f} s"

    def _create(self, study: str, **recipe: float) -> None:
        self._consortium.command("study", "create", write_study(self._data / f"{study}.toml", study, _LABELS, **recipe))

    def _teach(self, site: str) -> None:
        self._consortium.offer(_STUDY, site, self._data / site)
        self._published(self._ended(self._start(f"{site}/{site}")))

    def _require_rejection(self, domain: str) -> None:
        before = self._consortium.ask(lambda client: client.study(_STUDY)).published_version
        ended = self._ended(self._start(domain))
        after = self._consortium.ask(lambda client: client.study(_STUDY)).published_version
        _require((ended.state, after) == ("rejected", before), f"{domain} was not held back: {ended}")

    def _hang_cache(self, site: str) -> Path:
        """Puts a pipe in place of a cached picture. Opening it blocks, as on a dead mount."""
        state = self._consortium.root / site
        offer = json.loads((state / "offers" / _STUDY / f"{site}.json").read_text())
        entry = min((state / "cache" / offer["pixels"]).iterdir())
        entry.unlink()
        os.mkfifo(entry)
        return entry

    def _start(self, domain: str, study: str = _STUDY) -> RoundView:
        self._consortium.wait_for_sites([domain.partition("/")[0]])
        return self._consortium.ask(lambda client: client.start_round(study, [domain]))

    def _latest(self) -> RoundView:
        return self._consortium.ask(lambda client: client.rounds(_STUDY))[-1]

    def _now(self, round_: RoundView) -> RoundView:
        return self._consortium.ask(lambda client: client.round(round_.study, round_.number)) or round_

    def _when(self, round_: RoundView, what: str, condition: Callable[[RoundView], bool]) -> RoundView:
        def reached() -> RoundView | None:
            now = self._now(round_)
            _require(condition(now) or not now.has_ended, f"The round did not {what}: {now}")
            return now if condition(now) else None

        return self._consortium.wait_for(f"round {round_.number} of {round_.study} to {what}", reached)

    def _ended(self, round_: RoundView) -> RoundView:
        return self._when(round_, "end", lambda now: now.has_ended)

    def _published(self, round_: RoundView) -> int:
        _require(round_.state == "succeeded", f"The round did not succeed: {round_}")
        return round_.version

    def _sites_in(self, version: int) -> list[str]:
        results = self._consortium.ask(lambda client: client.version(_STUDY, version)).domains
        return [result.domain.site for result in results]


# In an order in which each finds the study as it needs it.
DRILLS = {
    "restore": Drills.restore_after_a_withdrawal,
    "rotated-labels": Drills.rotated_labels_with_no_judge,
    "hung-disk": Drills.hung_disk_at_an_earlier_site,
    "cancel": Drills.cancel_after_a_restart,
}


def _write_colours(folder: Path, labels: Sequence[str], seed: int) -> None:
    """Red, green and blue pictures under these `labels`. Even a tiny backbone tells them apart, as the gate needs."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    rows = ["path,label,patient,split"]
    for label, colour in zip(labels, 40 + 160 * np.eye(3), strict=True):
        for split in _SPLITS:
            name = f"{seed}-{len(rows)}"
            pixels = random.normal(colour, 20, (32, 32, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{name}.png")
            rows.append(f"{name}.png,{label},{name},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))


def _waits_for(round_: RoundView, site: str, reason: str) -> bool:
    return any(item.waiting and (item.waiting.site, item.waiting.reason) == (site, reason) for item in round_.progress)


def _is_training(round_: RoundView) -> bool:
    return any(item.activity == "training" and item.done for item in round_.progress)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise NotSurvived(otherwise)
