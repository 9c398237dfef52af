"""The coordinator's one handle on Flower. It keeps a SuperLink running, and opens attempts on it."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from wardround.errors import WardroundError
from wardround.processes import Child, Supervisor
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Progress
from wardround_server.flower.attempt import Attempt
from wardround_server.flower.presence import Presence
from wardround_server.flower.superlink import READY_LINE, LinkLost, Run, SuperLink
from wardround_server.rounds.sites import Sites

__all__ = ["Link", "LinkLost"]

_START_WAIT_S = 120
_KEEP_ALIVE_S = 15

log = logging.getLogger(__name__)


class Link:
    """Flower's files live in `state / "flower"`. Every method may be called from any thread."""

    def __init__(self, state: Path) -> None:
        self.presence = Presence()
        self._folder = state.absolute() / "flower"
        self._supervisor = Supervisor("The SuperLink", self._launch, self._read_line, self._note_exit)
        self._last_lines: deque[str] = deque(maxlen=20)
        self._changed = threading.Condition()
        self._starting_run = threading.Lock()
        self._ready: SuperLink | None = None
        self._stopped = False

    def start(self) -> None:
        """Returns at once. What needs the SuperLink waits for it."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._supervisor.start()

    def stop(self) -> None:
        """Ends held fleet calls, and running attempts with `LinkLost`. Sites keep working. Repeatable."""
        with self._changed:
            superlink, self._ready, self._stopped = self._ready, None, True
            self._changed.notify_all()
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

    def register_node(self, public_key_pem: str) -> str:
        with _explained():
            node = self.superlink().register_node(public_key_pem)
        self.presence.left(node)
        return node

    def unregister_node(self, node_id: str) -> None:
        with _explained():
            self.superlink().unregister_node(node_id)
        self.presence.left(node_id)

    def online_nodes(self) -> set[str]:
        return self.presence.online()

    @contextmanager
    def attempt(
        self,
        nodes: Mapping[str, str],
        on_progress: Callable[[DomainRef, Progress], None],
        is_cancelled: Callable[[], bool],
    ) -> Iterator[Sites]:
        """One Flower run. `nodes` gives each site's node id; `on_progress` is called from other threads."""
        superlink = self.superlink()
        with self._starting_run:
            run = superlink.start_run()
        over = threading.Event()
        threading.Thread(target=_keep_alive, args=(run, over), daemon=True).start()
        try:
            yield Attempt(run, self.presence, nodes, on_progress, is_cancelled, lambda: self._ready is not superlink)
        finally:
            over.set()
            superlink.stop_run(run.id)

    def _launch(self) -> Child:
        self._launched = SuperLink(self._folder)
        return self._launched.launch()

    def _read_line(self, line: str) -> None:
        self._last_lines.append(line)
        if READY_LINE in line and not self._ready:
            self._launched.stop_stale_runs()
            self.presence.listen_afresh()
            with self._changed:
                self._ready = None if self._stopped else self._launched
                self._changed.notify_all()

    def _note_exit(self) -> None:
        self._ready = None
        if not self._stopped:
            log.warning("The SuperLink's last words:\n%s", "\n".join(self._last_lines))
        self._last_lines.clear()


def _keep_alive(run: Run, over: threading.Event) -> None:
    while not over.wait(_KEEP_ALIVE_S):
        run.keep_alive()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except LinkLost as error:
        raise WardroundError(
            "link_unavailable",
            "The coordinator's Flower SuperLink is not running.",
            "Try again in a minute. If it stays so, the coordinator's log says why.",
        ) from error
