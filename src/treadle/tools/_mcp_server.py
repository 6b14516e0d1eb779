"""An MCP server that any thread or event loop may call, and that is started again when it is lost."""

import asyncio
import atexit
import functools
import os
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from treadle.core._errors import ConfigError
from treadle.tools._mcp_config import ServerSpec
from treadle.tools._mcp_connection import Connection, explain, watch_responses
from treadle.tools._outcome import OutcomeUnknown, ToolError

MAX_TOOLS = 50_000
_CHECK_S = 2
_MCP_BODIES = ("application/json", "text/event-stream")


class _Hub:
    """The event loop on which all of a process's connections live, in a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.connections: set[Connection] = set()
        threading.Thread(target=self.loop.run_forever, name="treadle-mcp", daemon=True).start()
        atexit.register(self._close, os.getpid())

    def _close(self, owner: int) -> None:
        if os.getpid() == owner:
            with suppress(TimeoutError):
                _submit(_stop(self.connections)).result(10)


_hub_of = functools.cache(lambda pid: _Hub())  # a forked child has no thread for its parent's
_hub_lock = threading.Lock()


def _hub() -> _Hub:
    with _hub_lock:
        return _hub_of(os.getpid())


def _submit[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _hub().loop)


async def _stop(connections: set[Connection]) -> None:
    await asyncio.gather(*(each.stop() for each in connections & _hub().connections))


class Server:
    """The public methods hand their work to the hub, where all state is kept. No call is sent twice."""

    def __init__(self, spec: ServerSpec) -> None:
        self.spec = spec
        self.own_name = "mcp"
        self._current: Connection | None = None
        self._connections: set[Connection] = set()
        # The collector may run anywhere, so this takes no lock.
        loop, connections = _hub().loop, self._connections
        forget = weakref.finalize(self, loop.call_soon_threadsafe, lambda: _submit(_stop(connections)))
        forget.atexit = False

    def list_tools(self) -> Future[list[types.Tool]]:
        """Fails with ConfigError."""
        return _submit(self._list_tools())

    def call(self, name: str, arguments: dict[str, Any]) -> Future[types.CallToolResult]:
        """Fails with OutcomeUnknown where the server may have acted, and otherwise with ToolError."""
        return _submit(self._call(name, arguments))

    def close(self) -> Future[None]:
        return _submit(_stop(self._connections))

    async def _list_tools(self) -> list[types.Tool]:
        connection, client = await self._connect(ConfigError)
        self.own_name = client.server_info.name if client.server_info else self.own_name
        seen = watch_responses()
        try:
            async with asyncio.timeout(self.spec.timeout_s):
                tools = await _all_pages(client)
            return list({each.name: each for each in tools}.values())
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND:
                return []  # it has only resources or prompts
            failure = self._explain(error, seen) + str(connection.diagnostics)
        await connection.stop()
        raise ConfigError(f"The {self.spec} did not list its tools: {failure}")

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        connection, client = await self._connect(ToolError)
        seen = watch_responses()
        connection.calls += 1
        try:
            async with asyncio.timeout(self.spec.timeout_s):
                return await client.call_tool(name, arguments)
        except asyncio.CancelledError:
            connection.doubtful = True
            raise
        except Exception as error:
            refused, failure = _was_refused(error, seen), self._explain(error, seen)
            if not refused or isinstance(error, SessionNotFoundError | ConnectionClosedError):
                failure += f"{connection.diagnostics}\nThe next call connects to it anew."
                self._retire(connection)
        finally:
            connection.calls -= 1
            await self._stop_if_spent(connection)
        # Raised out here, because a lost connection anywhere behind an error makes its outcome unknown.
        if refused:
            raise ToolError(f"The {self.spec} did not take the call: {failure}")
        raise OutcomeUnknown(f"The {self.spec} gave no answer: {failure}")

    async def _connect(self, failure: type[Exception]) -> tuple[Connection, Client]:
        hub, connection = _hub(), self._current
        if connection in hub.connections and (connection.lost or not await self._responds(connection)):
            self._retire(connection)
            await self._stop_if_spent(connection)
        if (connection := self._current) not in hub.connections or connection is None:
            connection = self._current = Connection(self.spec)
            for register in (hub.connections, self._connections):
                register.add(connection)
                connection.task.add_done_callback(functools.partial(_drop, register, connection))
        if (client := await connection.opened()) is None:
            self._retire(connection)
            raise failure(f"The {self.spec} did not start: {connection.failure}{connection.diagnostics}")
        return connection, client

    async def _responds(self, connection: Connection) -> bool:
        if connection.doubtful and connection.client:
            try:
                async with asyncio.timeout(min(_CHECK_S, self.spec.timeout_s)):
                    await connection.client.list_tools()
            except Exception:
                return False
            connection.doubtful = False
        return True

    def _retire(self, connection: Connection) -> None:
        if self._current is connection:
            self._current = None

    async def _stop_if_spent(self, connection: Connection) -> None:
        """A retired server gets to finish the calls of other runs, whose outcomes would else be unknown."""
        if connection is not self._current and not connection.calls:
            with suppress(TimeoutError):  # a hung HTTP server is slow to take leave of, too
                await asyncio.wait_for(connection.stop(), _CHECK_S)

    def _explain(self, error: Exception, seen: list[httpx2.Response]) -> str:
        if isinstance(error, TimeoutError):
            return f"it timed out after {self.spec.timeout_s:g} s."
        return explain(error, seen)


def _drop(register: set[Connection], connection: Connection, _: object) -> None:
    register.discard(connection)


async def _all_pages(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor: str | None = None
    seen: set[str] = set()
    while True:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
        if cursor in seen or max(len(tools), len(seen)) > MAX_TOOLS:
            raise ToolError("the list has no end")
        seen.add(cursor)


def _was_refused(error: Exception, seen: list[httpx2.Response]) -> bool:
    """Whether the call never arrived, or the server itself answered it with an error."""
    if isinstance(error, ConnectionClosedError):
        return isinstance(error.__cause__, httpx2.ConnectError) and not seen
    if not isinstance(error, MCPError):
        return False
    if seen and not seen[-1].is_success:
        return seen[-1].status_code < 500 and seen[-1].status_code != 408
    if seen and seen[-1].status_code == 202:
        return False
    if seen and not seen[-1].headers.get("content-type", "").lower().startswith(_MCP_BODIES):
        return False
    return error.code not in (types.PARSE_ERROR, types.REQUEST_TIMEOUT, types.CONNECTION_CLOSED)
