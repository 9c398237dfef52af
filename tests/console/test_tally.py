"""The daily counts of unfamiliar inputs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from tests.console.harness import with_cookie
from tests.operations.databases import database_url
from tests.server.harness import STUDY, InProcessLink, coordinator, problem, write_picture
from wardround.protocol.results import Prediction
from wardround.protocol.views import DailyCounts
from wardround_server.console.clinician import Timeline
from wardround_server.prediction.tally import Tally
from wardround_server.state import StateFolder
from wardround_server.store import answers
from wardround_server.store.backup import back_up, restore
from wardround_server.store.database import Database
from wardround_server.store.tables import SignInRow, now


def prediction(version, unfamiliar):
    return Prediction(label=None, unfamiliar=unfamiliar, label_set=(), classes=(), study="s", model_version=version)


def stored(database):
    with database.reading() as session:
        return [(row.version, row.predictions, row.unfamiliar) for row in answers.since(session, "s", date(2000, 1, 1))]


@pytest.fixture
def database(tmp_path):
    with closing(Database(database_url(tmp_path))) as opened:
        yield opened


def test_many_threads_of_two_processes_lose_no_count(database):
    tallies = Tally(database), Tally(database)

    def work(number):
        (tally := tallies[number % 2]).count(prediction(1 + number // 300, number % 3 == 0))
        if number % 25 == 0:
            tally.flush()

    with tallies[0].flushing(), tallies[1].flushing(), ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(600)))
    assert stored(database) == [(1, 300, 100), (2, 300, 100)]


def test_counting_asks_nothing_of_the_database_and_outlasts_its_absence(database):
    def refuse(*_):
        raise OperationalError("", None, OSError())

    tally = Tally(database)
    event.listen(database.engine, "before_cursor_execute", refuse)
    tally.count(prediction(1, True))
    with pytest.raises(OperationalError):
        tally.flush()
    event.remove(database.engine, "before_cursor_execute", refuse)
    tally.flush()
    tally.flush()
    assert stored(database) == [(1, 1, 1)]


def test_counts_survive_a_stop_and_a_restore_and_sign_ins_do_not(tmp_path):
    with coordinator(tmp_path / "state", InProcessLink(tmp_path / "sites")) as client:
        with_cookie(client.app, client.token("clinician"))
        client.service.tally.count(prediction(3, True))
    back_up(client.service.state, tmp_path / "backup.zip")
    restore(tmp_path / "backup.zip", state := StateFolder(tmp_path / "again", database_url(tmp_path / "again")))
    with closing(Database(state.database_url)) as database, database.reading() as session:
        assert stored(database) == [(3, 1, 1)] and session.query(SignInRow).count() == 0


def test_the_route_counts_predictions_within_its_period(hub, tmp_path):
    def total(days):
        return sum(each["predictions"] for each in hub.ok("GET", f"{STUDY}/unfamiliar?days={days}"))

    before = total(7)
    with hub.service.database.writing() as session:
        answers.add(session, "colours", now().date() - timedelta(days=7), 1, 20, 3)
    assert hub.predict(write_picture(tmp_path / "red.png", "red", 5)).is_success
    assert (total(7), total(8)) == (before + 1, before + 21)
    problem(hub.get("/v1/studies/absent/unfamiliar"), 404)


def test_a_day_with_two_versions_is_one_bar():
    days = [(date(2026, 3, 1), 1, 10, 0), (date(2026, 3, 6), 1, 4, 1), (date(2026, 3, 6), 2, 6, 2)]
    counts = [DailyCounts(**dict(zip(DailyCounts.model_fields, day, strict=True))) for day in days]
    timeline = Timeline(counts, date(2026, 3, 10), 10)
    assert [(bar.left, bar.share) for bar in timeline.bars] == [(0, 0), (0.5, 0.3)] and timeline.top == 0.5
