import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.flower.fleet import PATIENCE_S, SlowWork, doubled, eventually, task
from wardround.errors import MismatchError
from wardround.protocol import exchange
from wardround.protocol.exchange import Status
from wardround.protocol.replies import Failure
from wardround_client.work.jobs import Jobs


def test_a_quick_task_is_answered_by_its_start():
    assert Jobs(doubled, wait_s=PATIENCE_S).start(b"1", task()).means.tolist() == [2, 4, 6]


def test_a_failure_is_not_remembered():
    outcomes = [Failure(code="data_unusable"), Failure(code="domain_changed")]
    jobs = Jobs(lambda *_: outcomes.pop(0), wait_s=PATIENCE_S)
    assert [jobs.start(b"1", task()).code for _ in range(2)] == ["data_unusable", "domain_changed"]


def test_a_reply_that_was_lost_can_be_polled_until_the_next_start():
    performed = []
    jobs = Jobs(lambda task, _: performed.append(task) or doubled(task), wait_s=PATIENCE_S)
    assert [jobs.start(b"1", task()).step, jobs.poll(b"1").step, len(performed)] == ["means", "means", 1]
    jobs.start(b"2", task(domain="other"))
    assert jobs.poll(b"1") == Status(step="unknown")


def test_tasks_run_one_at_a_time_and_a_repeated_start_joins_the_first():
    work = SlowWork()
    jobs = Jobs(work, wait_s=0.05, abandoned_after_s=0)
    eventually(lambda: jobs.start(b"1", task()).step == "progress")
    assert jobs.start(b"2", task(domain="other")) == Status(step="accepted")
    assert (jobs.start(b"1", task()).step, work.starts) == ("progress", 1)
    work.released.set()
    eventually(lambda: jobs.poll(b"2").step == "means")
    assert (jobs.poll(b"1").step, work.starts) == ("means", 2)


def test_a_cancelled_task_can_be_started_again_at_once():
    work = SlowWork()
    jobs = Jobs(work, wait_s=0.05)
    eventually(lambda: jobs.start(b"1", task()).step == "progress")
    assert [jobs.cancel(b"1"), jobs.cancel(b"1"), jobs.poll(b"1")] == [Status(step="unknown")] * 3
    eventually(lambda: jobs.start(b"1", task()).step == "progress")
    assert (work.cancelled.is_set(), work.starts) == (True, 2)
    work.released.set()


@pytest.mark.parametrize(("abandoned_after_s", "dropped"), [(0, True), (PATIENCE_S, False)])
def test_work_that_nobody_asks_about_gives_way_to_another_round(abandoned_after_s, dropped):
    work = SlowWork()
    jobs = Jobs(work, wait_s=0.05, abandoned_after_s=abandoned_after_s)
    eventually(lambda: jobs.start(b"1", task(round=1)).step == "progress")
    jobs.start(b"2", task(round=2))
    assert (jobs.poll(b"1").step == "unknown") == dropped
    work.released.set()


@given(st.binary(min_size=1, max_size=200), st.integers(1, 64))
def test_parts_join_to_the_message_in_any_order_and_a_gap_is_refused(content, part_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "PART_BYTES", part_bytes)
        parts = exchange.split(content)
    assert max(len(part["bytes"]) for part in parts.values()) <= part_bytes
    assert exchange.join(dict(reversed(parts.items()))) == content
    del parts["0"]
    with pytest.raises(MismatchError):
        exchange.join(parts)
