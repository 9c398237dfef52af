import tempfile
from contextlib import suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError

from tests.operations.databases import database_url
from wardround.errors import MismatchError, WardroundError
from wardround.protocol.labels import NewLabel
from wardround.protocol.study import Study
from wardround_server.refusals import Conflict
from wardround_server.store import audit, studies
from wardround_server.store.database import Database
from wardround_server.store.tables import LabelRow, Row


@pytest.fixture
def url(tmp_path):
    return database_url(tmp_path)


def test_the_migrations_make_the_tables_that_the_code_declares(url):
    with Database(url).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Row.metadata) == []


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
                studies.add_labels(session, "someone", study := studies.get(session, "s"), batch)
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
