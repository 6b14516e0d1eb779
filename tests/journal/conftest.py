import sqlite3
from contextlib import closing

import pytest
from support.postgres import Postgres


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def where(request, tmp_path):
    """A place with no journal in it yet, of each kind in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "runs.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def sql(where, request):
    """Run a statement on the journal from outside."""

    def run(statement):
        if where.startswith("postgresql:"):
            return request.getfixturevalue("postgres").sql(statement, where)
        with closing(sqlite3.connect(where, isolation_level=None)) as connection:
            return connection.execute(statement.replace("treadle_", "")).fetchall()

    return run
