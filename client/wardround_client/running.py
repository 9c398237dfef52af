"""A site at work: one for each state folder."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from wardround.errors import WardroundError
from wardround_client import coordinator
from wardround_client.state import SiteState

if TYPE_CHECKING:
    from wardround_client.flower.node import Node
    from wardround_client.work.jobs import Jobs

_LOOK_S = 0.5
_TELL_AGAIN_S = 20

log = logging.getLogger(__name__)


def is_running(state: SiteState) -> bool:
    try:
        with _lock(state, wait_s=0):
            return False
    except Timeout:
        return True


def is_connected(state: SiteState) -> bool:
    return is_running(state) and state.connected_file.exists()


@contextmanager
def running(state: SiteState) -> Iterator[None]:
    try:
        # The wait outlasts a `site status` that is trying the lock.
        held = _lock(state, wait_s=1).acquire()
    except Timeout:
        raise WardroundError(
            "site_already_running",
            f"Another `wardround site run` is using {state.root}.",
            "Stop that one first. It picks up new domains by itself.",
        ) from None
    with held:
        state.connected_file.unlink(missing_ok=True)
        with _working(state):
            yield


@contextmanager
def _working(state: SiteState) -> Iterator[None]:
    from wardround_client.backbones import fetch_backbone
    from wardround_client.consent.guard import Guard
    from wardround_client.flower.client_app import client_app
    from wardround_client.flower.node import Node
    from wardround_client.work.jobs import Jobs
    from wardround_client.work.worker import Worker

    fetch = partial(fetch_backbone, state)
    worker = Worker(state.root, state.find_folder, find_policy=state.find_policy, fetch_backbone=fetch)
    guard = Guard(state, worker.perform)
    jobs = Jobs(guard.perform)
    node = Node(state, client_app(jobs, guard.release), guard.release)
    stopping = threading.Event()
    try:
        node.start()
        threading.Thread(target=_keep_in_step, args=[state, node, jobs, stopping], name="upkeep", daemon=True).start()
        yield
    finally:
        stopping.set()
        node.stop()


def _keep_in_step(state: SiteState, node: "Node", jobs: "Jobs", stopping: threading.Event) -> None:
    """Makes up for what either side missed while they were apart: a cancelled round, or a withdrawal.

    Any new connection may be to a coordinator that was restored from before a withdrawal.
    """
    confirmed_for = None
    while not stopping.wait(_LOOK_S):
        connection = node.connected_since
        if connection:
            jobs.drop_abandoned(connection)
        try:
            if connection not in (None, confirmed_for) or state.untold_withdrawals():
                for missed in coordinator.confirm_withdrawals(state):
                    log.warning("The coordinator had lost the withdrawal of %s, and has now carried it out.", missed)
                confirmed_for = connection
        except (WardroundError, OSError) as error:
            log.warning("The coordinator has not been told what this site has withdrawn. Trying again. %s", error)
            stopping.wait(_TELL_AGAIN_S)


def _lock(state: SiteState, wait_s: float) -> FileLock:
    return FileLock(state.root / "run.lock", timeout=wait_s)
