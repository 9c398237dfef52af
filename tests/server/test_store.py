import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import MetaData, create_engine, text
from sqlalchemy.exc import IntegrityError

from tests.operations.databases import database_url
from wardround.errors import MismatchError, WardroundError
from wardround.protocol.labels import NewLabel
from wardround.protocol.study import Study
from wardround.protocol.views import RoundView
from wardround_server.refusals import Conflict
from wardround_server.state import sqlite_url
from wardround_server.store import audit, rounds, sites, studies, versions
from wardround_server.store.database import Database
from wardround_server.store.labels import add as add_labels
from wardround_server.store.tables import LabelRow, Row


@pytest.fixture
def url(tmp_path):
    return database_url(tmp_path)


def test_the_migrations_make_the_tables_that_the_code_declares(url):
    with Database(url).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []


def test_the_rows_of_the_first_release_are_migrated_whole(url, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "0.1.0" / "coordinator.zip", tmp_path / "stored")
    with create_engine(sqlite_url(tmp_path / "stored" / "coordinator.db")).connect() as stored:
        (tables := MetaData()).reflect(stored)
        assert stored.scalar(text("SELECT version_num FROM alembic_version")) == "0001"
        tables.remove(tables.tables["alembic_version"])
        rows = {table: stored.execute(table.select()).mappings().all() for table in tables.sorted_tables}
    with create_engine(url).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "wardround_server.store:migrations")
        command.upgrade(config, "0001")
        for table in filter(rows.get, rows):
            connection.execute(table.insert(), [dict(row) for row in rows[table]])
        before = [connection.execute(table.select().order_by(*table.primary_key)).all() for table in rows]
    with Database(url).writing() as session:
        assert [session.execute(table.select().order_by(*table.primary_key)).all() for table in rows] == before
        study = studies.get(session, "grain")
        assert [
            RoundView.model_validate(each, from_attributes=True).changes for each in rounds.page(session, study, 0, 9)
        ] == [[], []]
        assert [version.scores for version in versions.kept(session, study)] == [{}, {}]
        assert not sites.unconfirmed(session)
        assert study.first_free_number == 1


def test_a_database_from_a_newer_release_is_refused(url):
    with Database(url).writing() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(MismatchError, match=r"format 9999.*newer release.*Upgrade"):
        Database(url)


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "coordinator.db").write_text("not a database " * 100)
    with pytest.raises(WardroundError, match=r"coordinator\.db.*not a database"):
        Database(f"sqlite:///{tmp_path / 'coordinator.db'}")


def test_a_mistyped_url_is_refused_without_its_password():
    with pytest.raises(WardroundError, match="WARDROUND_DATABASE_URL") as caught:
        Database("postgress://user:hunter2@localhost/db")
    assert "hunter2" not in str(caught.value)


def test_a_failed_transaction_leaves_nothing(url):
    database = Database(url)
    with pytest.raises(IntegrityError), database.writing() as session:
        audit.record(session, "someone", "label.set", "absent")
        session.flush()
        session.add(LabelRow(study="absent", id=0, name="orphan", aliases=[]))
    with database.reading() as session:
        assert audit.entries(session, after=0, limit=10) == []


NAMES = st.sampled_from(["a", "A", "b", "B ", "c", "d e", "D  E", "\uff46", "f"])
LABELS = st.builds(NewLabel, name=NAMES, aliases=st.lists(NAMES, max_size=2))


@given(batches=st.lists(st.lists(LABELS, max_size=3), max_size=5))
def test_labels_keep_their_ids_and_never_share_a_name(batches):
    with tempfile.TemporaryDirectory() as folder:
        database, before = Database(f"sqlite:///{folder}/db"), ()
        with database.writing() as session:
            studies.create(session, "someone", Study(name="s", kind="image"), "0" * 64)
        for batch in batches:
            with suppress(Conflict), database.writing() as session:
                add_labels(session, "someone", study := studies.get(session, "s"), batch)
                known = studies.state_of(study).labels
                assert all(any(new.keys <= label.keys for label in known) for new in batch)
            with database.reading() as session:
                labels = studies.state_of(studies.get(session, "s")).labels
            keys = [key for label in labels for key in label.keys]
            assert len(keys) == len(set(keys))
            assert [label.id for label in labels] == list(range(len(labels)))
            assert [label.name for label in labels[: len(before)]] == [label.name for label in before]
            before = labels
        database.close()
