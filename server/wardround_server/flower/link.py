"""The coordinator's one handle on Flower. It keeps a SuperLink running, and opens attempts on it."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from wardround.files import write_atomically
from wardround.processes import Child, Supervisor
from wardround.protocol.base import Frozen
from wardround_server.chores import repeating
from wardround_server.flower.presence import RETURN_S, SILENCE_S, Presence
from wardround_server.flower.sites import FlowerSites, Patience, Watcher, cancel_at
from wardround_server.flower.superlink import READY_LINE, LinkLost, SuperLink
from wardround_server.state import DEFAULT_SITE_TIMEOUT_S, StateFolder

if TYPE_CHECKING:
    from wardround_server.rounds.roster import Sites

__all__ = ["Link", "LinkLost"]

_START_WAIT_S = 120
_KEEP_ALIVE_S = 15
_NOTICE_EVERY_S = 0.25
# Stands for the rounds that the last process left running, until the first of them goes on.
_INHERITED = ""

log = logging.getLogger(__name__)


class Notice(Frozen):
    """What the process that runs the SuperLink tells the other processes of its state folder, and its successor."""

    machine: str = ""
    local_url: str = ""
    online: frozenset[str] = frozenset()
    in_round: bool = False
    awaited: frozenset[str] = frozenset()


class Link:
    """Only one process of a state folder starts its Link. Every method may be called from any thread.

    `enrolled` gives the ids of the nodes that may connect now. `local_url` is this process's own address.
    """

    def __init__(
        self,
        state: Path,
        enrolled: Callable[[], Collection[str]],
        local_url: str = "",
        site_timeout_s: float = DEFAULT_SITE_TIMEOUT_S,
    ) -> None:
        self.state = StateFolder(state.absolute())
        self.enrolled = enrolled
        self.site_timeout_s = site_timeout_s
        self.presence = Presence()
        self.is_here = False
        self._local_url = local_url
        self._folder = self.state.root / "flower"
        self._notice_file = self._folder / "notice.json"
        self._supervisor = Supervisor("The SuperLink", self._launch, self._read_line, self._note_exit)
        self._last_lines: deque[str] = deque(maxlen=20)
        self._changed = threading.Condition()
        self._chores = ExitStack()
        self._ready: SuperLink | None = None
        self._stopped = False
        # By study. An entry outlasts an attempt that is lost, since the next one goes on with the same round.
        self._round_began: dict[str, float] = {}

    def start(self) -> None:
        """Returns at once. What needs the SuperLink waits for it."""
        before = self.notice()
        if before.in_round:
            self._round_began[_INHERITED] = time.monotonic()
            self.presence.expect(before.awaited, RETURN_S)
        self.is_here = True
        self._supervisor.start()
        self._chores.enter_context(repeating("tell other processes who is online", self._tell, _NOTICE_EVERY_S))

    def stop(self) -> None:
        """Ends held fleet calls, and running attempts with `LinkLost`. Sites keep working. Repeatable."""
        with self._changed:
            superlink = self._ready
            self._ready = None
            self._stopped = True
            self._changed.notify_all()
        self._chores.close()
        self.presence.close()
        if superlink:
            superlink.hang_up()
        self._supervisor.stop()

    def is_ready(self) -> bool:
        return self._ready is not None

    def superlink(self, wait_s: float = _START_WAIT_S) -> SuperLink:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._stopped, wait_s)
            if self._ready is None:
                raise LinkLost("The SuperLink is not running.")
            return self._ready

    def notice(self) -> Notice:
        """The file is made anew at each start, so one that is absent or unreadable only means no news."""
        try:
            return Notice.model_validate_json(self._notice_file.read_bytes())
        except (OSError, ValueError):
            return Notice()

    def online_nodes(self) -> set[str]:
        return self.presence.online() if self.is_here else set(self.notice().online)

    @contextmanager
    def attempt(self, study: str, nodes: Mapping[str, str], watcher: Watcher) -> Iterator["Sites"]:
        """One Flower run. `nodes` gives each site's node id."""
        began = self._round_began.setdefault(study, self._round_began.pop(_INHERITED, time.monotonic()))
        superlink = self.superlink()
        run = superlink.start_run()
        patience = Patience(self.presence, self.enrolled, began)
        is_over = True
        try:
            with repeating("keep the Flower run alive", run.keep_alive, _KEEP_ALIVE_S):
                yield FlowerSites(
                    run, patience, nodes, watcher, self.site_timeout_s, lambda: self._ready is not superlink
                )
        except LinkLost:
            is_over = False
            raise
        finally:
            if is_over:
                del self._round_began[study]
            superlink.stop_run(run.id)

    def call_off(self, study: str, nodes: Mapping[str, str]) -> list[str]:
        """Ends the study's work at every site that may be connected. Returns those that have not answered."""
        superlink = self.superlink()
        awaited = self.presence.awaited(time.monotonic())
        sites = [site for site, node in nodes.items() if node in awaited]
        run = superlink.start_run()
        with ThreadPoolExecutor(max(1, len(sites))) as pool:
            answered = list(pool.map(lambda site: cancel_at(run, self.presence, nodes[site], study), sites))
        superlink.stop_run(run.id)
        if self._ready is not superlink:
            raise LinkLost("The SuperLink stopped.")
        self._round_began.pop(study, None)
        self._round_began.pop(_INHERITED, None)
        return sorted(site for site, has_answered in zip(sites, answered, strict=True) if not has_answered)

    def _tell(self) -> None:
        beginnings = list(self._round_began.values())
        notice = Notice(
            machine=socket.gethostname(),
            local_url=self._local_url,
            online=frozenset(self.presence.online()),
            in_round=bool(beginnings),
            awaited=frozenset(self.presence.awaited(min(beginnings, default=time.monotonic()))),
        )
        if notice != self.notice():
            write_atomically(self._notice_file, notice.model_dump_json().encode())

    def _launch(self) -> Child:
        self._launched = SuperLink(self._folder)
        return self._launched.launch()

    def _read_line(self, line: str) -> None:
        self._last_lines.append(line)
        if READY_LINE in line and not self._ready:
            self.presence.listen_afresh()
            self.presence.expect(self.enrolled(), SILENCE_S)
            with self._changed:
                self._ready = None if self._stopped else self._launched
                self._changed.notify_all()

    def _note_exit(self) -> None:
        self._ready = None
        if not self._stopped:
            log.warning("The SuperLink's last words:\n%s", "\n".join(self._last_lines))
        self._last_lines.clear()
