import asyncio
import contextlib

import pytest
from support.server import PROTOCOLS, Server

from treadle import Agent


class Stage:
    """Runs agents against a scripted server, through one protocol and one of the four edges."""

    def __init__(self, protocol, edge, stack):
        self.protocol, self.edge, self._stack = protocol, edge, stack
        self.servers = []

    def agent(self, script, model=None, **options):
        self.server = self._stack.enter_context(Server(script))
        self.servers.append(self.server)
        self.requests = self.server.requests
        return Agent(self.server.model(self.protocol, **(model or {})), **options)

    def run(self, agent, prompt="Go.", **options):
        return self._through(agent, "run", "stream", prompt, **options)

    def resume(self, agent, run, decisions=None, **options):
        return self._through(agent, "resume", "resume_stream", run, decisions, **options)

    def _through(self, agent, plain, streamed, *arguments, **options):
        async def drain():
            return [event async for event in getattr(agent, streamed)(*arguments, **options)]

        if self.edge == "sync":
            return getattr(agent, f"{plain}_sync")(*arguments, **options)
        if self.edge == "async":
            return asyncio.run(getattr(agent, plain)(*arguments, **options))
        if self.edge == "stream":
            return asyncio.run(drain())[-1].result
        return list(getattr(agent, f"{streamed}_sync")(*arguments, **options))[-1].result


def staged(protocol, edge):
    with contextlib.ExitStack() as stack:
        stage = Stage(protocol, edge, stack)
        yield stage
        assert [reason for server in stage.servers for reason in server.rejected] == []


@pytest.fixture
def paid():
    """What a test's paying tool has really paid."""
    return []


EDGES = ("async", "sync", "stream", "stream_sync")


@pytest.fixture(params=list(zip(PROTOCOLS, EDGES, strict=True)), ids="-".join)
def stage(request):
    """Each protocol and each edge once."""
    yield from staged(*request.param)


@pytest.fixture(params=[(p, e) for p in PROTOCOLS for e in ("async", "stream_sync")], ids="-".join)
def every_stage(request):
    """Each protocol, plain and streamed."""
    yield from staged(*request.param)
