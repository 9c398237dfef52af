"""The coordinator's one handle on Flower. It keeps a SuperLink running, and opens attempts on it."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from wardround.files import write_atomically
from wardround.processes import Child, Supervisor
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Progress
from wardround_server.chores import repeating
from wardround_server.flower.attempt import Attempt, Patience
from wardround_server.flower.notice import Notice
from wardround_server.flower.presence import RETURN_S, SILENCE_S, Presence
from wardround_server.flower.superlink import READY_LINE, LinkLost, SuperLink
from wardround_server.rounds.sites import Sites
from wardround_server.state import StateFolder

__all__ = ["Link", "LinkLost"]

_START_WAIT_S = 120
_KEEP_ALIVE_S = 15
_NOTICE_EVERY_S = 0.25

log = logging.getLogger(__name__)


class Link:
    """Only one process of a state folder starts its Link. Every method may be called from any thread.

    `enrolled` gives the ids of the nodes that may connect now. `local_url` is this process's own address.
    """

    def __init__(self, state: Path, enrolled: Callable[[], Collection[str]], local_url: str = "") -> None:
        self.state, self.enrolled, self._local_url = StateFolder(state.absolute()), enrolled, local_url
        self.presence = Presence()
        self.is_here = False
        self._folder = self.state.root / "flower"
        self._notice_file = self._folder / "notice.json"
        self._supervisor = Supervisor("The SuperLink", self._launch, self._read_line, self._note_exit)
        self._last_lines: deque[str] = deque(maxlen=20)
        self._changed = threading.Condition()
        self._chores = ExitStack()
        self._ready: SuperLink | None = None
        self._stopped = False
        # It outlasts an attempt that is lost, since the next one goes on with the same round.
        self._round_began: float | None = None

    def start(self) -> None:
        """Returns at once. What needs the SuperLink waits for it."""
        if (before := self.notice()).in_round:
            self._round_began = time.monotonic()
            self.presence.expect(before.awaited, RETURN_S)
        self.is_here = True
        self._supervisor.start()
        self._chores.enter_context(repeating("tell other processes who is online", self._tell, _NOTICE_EVERY_S))

    def stop(self) -> None:
        """Ends held fleet calls, and running attempts with `LinkLost`. Sites keep working. Repeatable."""
        with self._changed:
            superlink, self._ready, self._stopped = self._ready, None, True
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
        return Notice.read(self._notice_file)

    def online_nodes(self) -> set[str]:
        return self.presence.online() if self.is_here else set(self.notice().online)

    @contextmanager
    def attempt(
        self,
        nodes: Mapping[str, str],
        on_progress: Callable[[DomainRef, Progress], None],
        is_cancelled: Callable[[], bool],
    ) -> Iterator[Sites]:
        """One Flower run. `nodes` gives each site's node id; `on_progress` is called from other threads."""
        began = self._round_began = self._round_began or time.monotonic()
        superlink = self.superlink()
        run, patience = superlink.start_run(), Patience(self.presence, self.enrolled, began)
        is_over = True
        try:
            with repeating("keep the Flower run alive", run.keep_alive, _KEEP_ALIVE_S):
                yield Attempt(run, patience, nodes, on_progress, is_cancelled, lambda: self._ready is not superlink)
        except LinkLost:
            is_over = False
            raise
        finally:
            self._round_began = None if is_over else began
            superlink.stop_run(run.id)

    def _tell(self) -> None:
        notice = Notice(
            machine=socket.gethostname(),
            local_url=self._local_url,
            online=frozenset(self.presence.online()),
            in_round=self._round_began is not None,
            awaited=frozenset(self.presence.awaited(self._round_began or time.monotonic())),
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
