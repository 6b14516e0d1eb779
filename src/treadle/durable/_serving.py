"""A worker with a connection of its own, checked before it takes any run."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from treadle.durable._temporal import Temporal
from treadle.durable._worker import CONCURRENCY, journal_of, worker
from treadle.runtime._agent import Agent


@asynccontextmanager
async def serve(agent: Agent[Any], address: str, queue: str, concurrency: int | None) -> AsyncIterator[None]:
    """Serve while the block lasts, then drain. A worker that would fail every run doesn't start."""
    temporal = Temporal(address)
    await journal_of(agent).read("any")
    await agent._setup.toolbox()
    await temporal.check_namespace()
    most = CONCURRENCY if concurrency is None else concurrency
    async with worker(agent, await temporal.client(), queue, concurrency=most):
        yield
