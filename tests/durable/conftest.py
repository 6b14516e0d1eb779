import contextlib
import os
import secrets
from pathlib import Path

import pytest
from support.postgres import Postgres
from support.temporal import Temporal, Workers, without_temporal_settings
from temporalio.client import Client

from treadle import Agent
from treadle.durable import RemoteAgent, worker
from treadle.testing import ScriptedModel


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="package")
def temporal():
    with Temporal("other") as server:
        yield server


@pytest.fixture(autouse=True)
def _no_temporal_settings(monkeypatch):
    wanted = without_temporal_settings()
    for name in os.environ.keys() - wanted.keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", wanted["TEMPORAL_CONFIG_FILE"])


@pytest.fixture
def new_journal(postgres):
    def make():
        schema = f"journal_{secrets.token_hex(4)}"  # much quicker to make than a database
        postgres.sql(f"CREATE SCHEMA {schema}")
        return f"{postgres.url()}?options=-csearch_path%3D{schema}"

    return make


@pytest.fixture
def journal(new_journal):
    return new_journal()


@pytest.fixture
def queue():
    return f"queue-{secrets.token_hex(4)}"


@pytest.fixture
def remote(queue, temporal, journal):
    return RemoteAgent(queue, temporal=temporal.address, journal=journal)


@pytest.fixture
async def client(temporal):
    return await Client.connect(temporal.address)


@pytest.fixture
def serving(client, queue, journal):
    """Serve an agent from this process, while the block lasts. `script` may also be a model."""

    @contextlib.asynccontextmanager
    async def serve(script, *, queue=queue, journal=journal, concurrency=100, **options):
        model = script if hasattr(script, "send") else ScriptedModel(script)
        async with worker(Agent(model, journal=journal, **options), client, queue, concurrency=concurrency):
            yield model

    return serve


class Ledger:
    """Where the tools of clerk.py note each call as it begins."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def calls(self, run_id=None):
        """(run id, tool, the call's number, the worker's process id)"""
        rows = (line.split() for line in self.path.read_text().splitlines())
        return [
            (run, tool, int(number), int(pid)) for run, tool, number, pid in rows if run_id in (None, run)
        ]

    def open_gate(self):
        self.path.with_name("gate").touch()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def workers(temporal, queue, journal, ledger):
    clerk = f"{Path(__file__).with_name('clerk.py')}:agent"
    with Workers(temporal.address, clerk, queue, JOURNAL=journal, LEDGER=str(ledger.path)) as processes:
        yield processes
