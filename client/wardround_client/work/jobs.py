"""Runs tasks in the background, one at a time, so that every message can be answered within seconds."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from wardround.errors import Cancelled
from wardround.protocol.exchange import Answer, Status
from wardround.protocol.replies import Failure, Progress, Reply
from wardround.protocol.tasks import Task

Perform = Callable[[Task, Callable[[Progress], None]], Reply]

# Most tasks end within this time, and so cost one message. A node takes one message at a time, so this is also
# how long an order to cancel can be kept waiting.
WAIT_S = 4.0
ABANDONED_AFTER_S = 60.0

log = logging.getLogger(__name__)


@dataclass
class _Job:
    task: Task
    asked_at: float = field(default_factory=time.monotonic)
    progress: Progress | None = None
    reply: Reply | None = None
    dropped: bool = False
    handed_out: bool = False

    @property
    def round(self) -> tuple[str, int]:
        return self.task.study.settings.name, self.task.round

    def __str__(self) -> str:
        study, number = self.round
        return f"{study}, round {number}, {self.task.domain.name}, step {self.task.request.step}"


class Jobs:
    """`start`, `poll` and `cancel` may each be repeated. A reply can be polled again until the next `start`, in
    case it was lost. A task that is started again after its reply is performed again.
    """

    def __init__(self, perform: Perform, wait_s: float = WAIT_S, abandoned_after_s: float = ABANDONED_AFTER_S):
        self._perform, self._wait_s, self._abandoned_after_s = perform, wait_s, abandoned_after_s
        self._jobs: dict[bytes, _Job] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="jobs", daemon=True).start()

    def start(self, task_id: bytes, task: Task) -> Answer:
        with self._changed:
            self._jobs = {each: job for each, job in self._jobs.items() if not job.handed_out}
            self._jobs.setdefault(task_id, _Job(task))
            self._changed.notify_all()
        return self.poll(task_id)

    def task(self, task_id: bytes) -> Task | None:
        with self._changed:
            return job.task if (job := self._jobs.get(task_id)) else None

    def poll(self, task_id: bytes) -> Answer:
        with self._changed:
            if not (job := self._jobs.get(task_id)):
                return Status(step="unknown")
            self._drop_abandoned(needed=job)
            self._changed.wait_for(lambda: job.reply, self._wait_s)
            job.asked_at = time.monotonic()
            job.handed_out = job.reply is not None
            return job.reply or job.progress or Status(step="accepted")

    def cancel(self, task_id: bytes) -> Answer:
        with self._changed:
            if job := self._jobs.pop(task_id, None):
                job.dropped = True
        return Status(step="unknown")

    def _drop_abandoned(self, needed: _Job) -> None:
        """Work that nobody asks about goes on, since its coordinator may be restarting, until another round
        needs the site."""
        long_ago = time.monotonic() - self._abandoned_after_s
        for task_id, job in list(self._jobs.items()):
            if job.round != needed.round and job.asked_at <= long_ago:
                self.cancel(task_id)

    def _work(self) -> None:
        while True:
            self._run(self._next())

    def _next(self) -> _Job:
        with self._changed:
            while not (waiting := [job for job in self._jobs.values() if not job.reply]):
                self._changed.wait()
            return waiting[0]

    def _run(self, job: _Job) -> None:
        started = time.monotonic()
        try:
            reply = self._perform(job.task, lambda progress: _report(job, progress))
        except Cancelled:
            log.info("%s: cancelled.", job)
            return
        except Exception:
            log.exception("%s: an unexpected error.", job)
            reply = Failure(code="site_error")
        if isinstance(reply, Failure):
            log.warning("%s: failed. The coordinator is told only the code %s.", job, reply.code)
        else:
            log.info("%s: done in %.1f s.", job, time.monotonic() - started)
        with self._changed:
            job.reply = reply
            self._changed.notify_all()


def _report(job: _Job, progress: Progress) -> None:
    if job.dropped:
        raise Cancelled
    if not job.progress or job.progress.activity != progress.activity:
        log.info("%s: %s.", job, progress.activity)
    job.progress = progress
