"""A site at work: one for each state folder."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from wardround.errors import WardroundError
from wardround_client.state import SiteState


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
    from wardround_client.consent.guard import Guard
    from wardround_client.flower.client_app import client_app
    from wardround_client.flower.supernode import SuperNode
    from wardround_client.work.jobs import Jobs
    from wardround_client.work.worker import Worker

    guard = Guard(state, Worker(state.root, state.find_folder, find_policy=state.find_policy).perform)
    node = SuperNode(state, client_app(Jobs(guard.perform), guard.release), guard.release)
    try:
        node.start()
        yield
    finally:
        node.stop()


def _lock(state: SiteState, wait_s: float) -> FileLock:
    return FileLock(state.root / "run.lock", timeout=wait_s)
