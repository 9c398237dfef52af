"""Each state folder's database: SQLite, or one of its own on the server that WARDROUND_TEST_POSTGRES names."""

import atexit
import os
import shutil
from pathlib import Path
from uuid import uuid4

from sqlalchemy import NullPool, create_engine, make_url, text

from wardround_server.state import StateFolder

POSTGRES = os.environ.get("WARDROUND_TEST_POSTGRES")
_names = {}


def database_url(root):
    if not POSTGRES:
        return StateFolder(Path(root)).database_url
    if Path(root) not in _names:
        _create(root, "template0")
    return make_url(POSTGRES).set(database=_names[Path(root)]).render_as_string(hide_password=False)


def database_environment(root):
    return {"WARDROUND_DATABASE_URL": database_url(root)} if POSTGRES else {}


def copy_state(source, target):
    """Of a coordinator that has stopped."""
    shutil.copytree(source, target)
    if POSTGRES:
        disconnect(source)
        _create(target, _names[Path(source)])


def disconnect(root):
    """Ends every connection, as a restart of the server does."""
    _execute(f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{_names[Path(root)]}'")


def _create(root, template):
    name = _names[Path(root)] = f"wardround_test_{uuid4().hex}"
    _execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    atexit.register(_execute, f"DROP DATABASE {name} WITH (FORCE)")


def _execute(statement):
    with create_engine(POSTGRES, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(text(statement))
