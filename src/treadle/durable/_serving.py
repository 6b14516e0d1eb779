"""A worker with a connection of its own, checked before it takes any run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from treadle.durable._temporal import Temporal
from treadle.durable._worker import CONCURRENCY, DRAIN_S, journal_of, logger, worker
from treadle.runtime._agent import Agent

_FAREWELL_S = 5.0


@asynccontextmanager
async def serve(agent: Agent[Any], address: str, queue: str, concurrency: int | None) -> AsyncIterator[None]:
    """Serve while the block lasts, then drain. A worker that would fail every run doesn't start."""
    temporal = Temporal(address)
    await journal_of(agent).read("any")
    await agent._setup.toolbox()
    await temporal.check_namespace()
    most = CONCURRENCY if concurrency is None else concurrency
    serving = worker(agent, await temporal.client(), queue, concurrency=most)
    try:
        async with asyncio.timeout(None) as patience, serving:
            yield
            patience.reschedule(asyncio.get_running_loop().time() + DRAIN_S + _FAREWELL_S)
    except TimeoutError:
        logger.warning("The drain got no answer from a server. Temporal hands the runs on by itself.")
