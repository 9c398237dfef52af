"""Runs one domain's round, and strikes it with its faults."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty

import psutil
import safetensors.numpy

from benchmarks.faults.consortium import Consortium, NotSurvived, Service
from benchmarks.faults.network import Message
from benchmarks.faults.plan import PHASES, Fault, phase_at
from wardround.protocol.views import RoundView

# Long enough for the sites to count as offline.
CUT_S = 50
FULL_DISK_S = 10
# A site gives up on a call after 30 s, so it has sent the message again before the first copy arrives.
LATE_S = 32
_STALLED_S = 120
_LOOK_S = 0.05
_VIEW_S = 1


class Round:
    def __init__(self, consortium: Consortium, study: str, site: str, domain: str) -> None:
        self._consortium, self._study, self._site, self._domain = consortium, study, site, domain
        self._viewed_at = self._excused_until = 0.0
        self.resumed_at: list[int] = []
        self.refused: list[RoundView] = []
        self._start()

    def suffer(self, faults: Sequence[Fault], on_strike: Callable[[Fault], None]) -> None:
        for fault in faults:
            # Storing a version takes only some hundredths of a second.
            look_s = 0.005 if fault.phase == "store" else _LOOK_S
            message = self.carry_until(lambda step, due=fault: self._is_due(due, step) or self.has_ended(), look_s)
            if self.has_ended():
                raise NotSurvived(f"The round ended before the fault '{fault}': {self.view}")
            on_strike(fault)
            self._strike(fault, message or Message(fault.phase))
        self.finish()

    def finish(self) -> None:
        self.carry_past(lambda _: self.has_ended())

    def cancel(self) -> None:
        self._consortium.ask(lambda client: client.cancel_round(self._study, self.view.number))

    @property
    def folder(self) -> Path | None:
        """That of the round's version, once it is stored."""
        return next(self._consortium.state.models.glob(f"{self._study}-*/{self.view.number}"), None)

    def has_ended(self) -> bool:
        return self.view.has_ended

    def carry_until(self, is_due: Callable[[str | None], bool], look_s: float = _LOOK_S) -> Message | None:
        """Lets messages pass. The one at which `is_due` holds, if it holds at one, is returned still waiting."""
        moved_at = time.monotonic()
        while True:
            message = None
            with suppress(Empty):
                message, moved_at = self._consortium.network.messages.get(timeout=look_s), time.monotonic()
                self._phase = phase_at(message.step, self._phase)
            if is_due(message and message.step):
                return message
            if message:
                message.passes.set()
            elif time.monotonic() > self._viewed_at + _VIEW_S:
                self._look()
                if time.monotonic() > max(moved_at, self._excused_until) + _STALLED_S:
                    raise NotSurvived(f"No message has passed for {_STALLED_S} s: {self.view}")

    def carry_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        self.carry_past(lambda _: time.monotonic() > until)

    def carry_past(self, is_due: Callable[[str | None], bool]) -> None:
        message = self.carry_until(is_due)
        if message:
            message.passes.set()

    def _start(self) -> None:
        self._phase = PHASES[0]
        self._consortium.wait_for_sites()
        self.view = self._consortium.ask(
            lambda client: client.start_round(self._study, [f"{self._site}/{self._domain}"])
        )

    def _look(self) -> None:
        self._consortium.require_alive()
        self.view = self._consortium.ask(lambda client: client.round(self._study, self.view.number)) or self.view
        self._viewed_at = time.monotonic()

    def _is_due(self, fault: Fault, step: str | None) -> bool:
        if fault.phase == "train":
            return self._checkpoint() is not None
        if fault.phase == "store":
            # The version's files are in place, and the database is about to learn of them.
            return self.folder is not None
        return (self._phase, step) == (fault.phase, fault.message)

    def _strike(self, fault: Fault, message: Message) -> None:
        services, network = self._consortium.services, self._consortium.network
        others = [name for name in self._consortium.sites if name != self._site]
        site, coordinator = services[self._site if fault.at_arrival else others[0]], services["coordinator"]
        match fault.kind:
            case "kill worker":
                site.kill()
            case "dropped connection":
                message.is_dropped = True
            case "database connections cut":
                self._consortium.cut_database_connections()
            case "kill SuperLink":
                coordinator.kill_child()
                self._phase = PHASES[0]
            case "kill coordinator":
                coordinator.kill()
                self._phase = PHASES[0]
            case "network cut":
                network.cut(CUT_S)
                self._excused_until = time.monotonic() + CUT_S
            case "repeated messages":
                network.repeat()
            case "late message":
                return threading.Timer(LATE_S, message.passes.set).start()
            case "full disk at site":
                return self._fill_disk(site, message)
            case "full disk at coordinator":
                coordinator.limit_files(0)
                threading.Timer(FULL_DISK_S, coordinator.limit_files, [psutil.RLIM_INFINITY]).start()
        message.passes.set()
        if (fault.kind, fault.phase) == ("kill worker", "train"):
            self._require_resumption(site)
        return None

    def _fill_disk(self, site: Service, message: Message) -> None:
        """A site ends the round by saying that its disk is full. An operator then makes room, and starts it again."""
        site.limit_files(0)
        message.passes.set()
        self.finish()
        site.limit_files(psutil.RLIM_INFINITY)
        if not self.view.error or self.view.error.code != "disk_full":
            raise NotSurvived(f"The round did not end by naming the site's full disk: {self.view}")
        self.refused.append(self.view)
        self._start()

    def _checkpoint(self) -> Path | None:
        pattern = f"embeddings/{self._study}/{self._domain}/**/*.checkpoint"
        return next((self._consortium.root / self._site).glob(pattern), None)

    def _require_resumption(self, site: Service) -> None:
        saved = int(safetensors.numpy.load_file(self._checkpoint())["done"])
        words = f"resumes at step {saved} "
        message = self.carry_until(lambda step: site.has_said(words) or step == "factors" or self.has_ended())
        if message:
            self._consortium.network.messages.put(message)
        if not site.has_said(words):
            raise NotSurvived(f"Training did not resume from its last checkpoint, at step {saved}.")
        self.resumed_at.append(saved)
