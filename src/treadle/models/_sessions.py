"""One pool of connections for each event loop, shared by every model, and closed when the loop ends."""

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator

import aiohttp

_IDLE_S = 0.05
_MANY_LOOPS = 32
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: object = None) -> None:
        """Stay silent: a loop that ends without shutting down leaves idle sockets to the collector."""


class _Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.session = aiohttp.ClientSession(
            connector=_Connector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), timeout=_TIMEOUT
        )
        self.used_at = loop.time()
        self.lifetime = self._live(loop)

    async def _live(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None]:
        """A loop closes its suspended generators as it shuts down, which is the only notice that it gives."""
        try:
            yield
        finally:
            if _pools.get(loop) is self:
                _pools.pop(loop, None)
            await self.session.close()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}
_inherited: list[_Pool] = []


async def session(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    pool = _pools.get(loop)
    if pool is None:
        _drop_abandoned(loop.time())
        pool = _pools[loop] = _Pool(loop)
        await anext(pool.lifetime)
    now = loop.time()
    idle_s, pool.used_at = now - pool.used_at, now
    if idle_s > _IDLE_S:
        # The loop may have been blocked or stopped. Two turns let it see which connections the server closed.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
    return pool.session


def _drop_abandoned(now: float) -> None:
    """Let go of loops that were closed without shutting down and, where they pile up, of those just left."""
    for loop, pool in _pools.copy().items():
        is_left = len(_pools) > _MANY_LOOPS and not loop.is_running() and now - pool.used_at > 1
        if (is_left or loop.is_closed()) and _pools.pop(loop, None) is not None:
            pool.session.detach()


def _leave_to_parent() -> None:
    """A forked child must neither use its parent's connections nor close them."""
    _inherited.extend(_pools.values())
    _pools.clear()


@atexit.register
def _leave_to_system() -> None:
    for pool in (*_pools.values(), *_inherited):
        pool.session.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
