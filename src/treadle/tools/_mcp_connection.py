"""One life of an MCP server: from the handshake until it is stopped or lost."""

import asyncio
import logging
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types import Implementation

from treadle.tools._mcp_config import Http, ServerSpec
from treadle.tools._mcp_stdio import MAX_MESSAGE_BYTES, Diagnostics, child_transport
from treadle.tools._outcome import describe_failure

# With no handler at all, the SDK's tracebacks would go to the terminal. It names one logger "client".
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())

_responses: ContextVar[list[httpx2.Response]] = ContextVar("responses")


def watch_responses() -> list[httpx2.Response]:
    """A list that holds the latest HTTP response to this task's requests, once there is one.

    The SDK reports a gateway's 504, after which a write may have happened, as it does a server's own error.
    """
    _responses.set([])
    return _responses.get()


class Connection:
    """The SDK's session must be entered and left in one task, so a task of its own holds it."""

    def __init__(self, spec: ServerSpec) -> None:
        self.client: Client | None = None
        self.failure = "it was closed."
        self.diagnostics = Diagnostics()
        self.calls = 0
        self.doubtful = False
        """A call was given up, so the server may be stuck."""
        self._spec = spec
        self._settled = asyncio.Event()
        self._life = anyio.CancelScope()
        self.task = asyncio.create_task(self._live())

    @property
    def lost(self) -> bool:
        return self._life.cancel_called or self.task.done() or bool(self.diagnostics.fate)

    async def opened(self) -> Client | None:
        """The client, or None with the reason in `failure`."""
        await self._settled.wait()
        return self.client

    async def stop(self) -> None:
        self._life.cancel()
        await asyncio.shield(self.task)

    async def _live(self) -> None:
        seen = watch_responses()
        try:
            with self._life:
                self._life.deadline = anyio.current_time() + self._spec.timeout_s
                await self._serve()
            if self._life.deadline <= anyio.current_time():
                self.failure = f"it timed out after {self._spec.timeout_s:g} s."
        except Exception as error:
            self.failure = explain(error, seen)
        finally:
            self.client = None
            self._settled.set()

    async def _serve(self) -> None:
        # The handshake goes first: an older server may ignore the newer probe, which then takes 10 s.
        try:
            await self._hold("legacy")
        except* MCPError as errors:
            if self.client or errors.subgroup(ConnectionClosedError):
                raise
            self.diagnostics = Diagnostics()
            await self._hold("auto")

    async def _hold(self, mode: str) -> None:
        async with Client(
            self._transport(),
            mode=mode,
            cache=None,
            client_info=Implementation(name="treadle", version="1"),
            validate_tool_results=False,  # a write that was done must not look failed for its result's shape
        ) as self.client:
            self._life.deadline = float("inf")
            self._settled.set()
            await anyio.sleep_forever()

    def _transport(self) -> Any:
        address = self._spec.address
        if isinstance(address, Http):
            return _http_transport(address)
        if sys.platform == "win32":  # where the SDK puts the server in a job that ends with us
            parameters = StdioServerParameters(**vars(address))
            return stdio_client(parameters, errlog=subprocess.DEVNULL)
        return child_transport(address, self.diagnostics)


@asynccontextmanager
async def _http_transport(address: Http) -> AsyncIterator[Any]:
    if address.sse:
        async with sse_client(address.url, address.headers, max_sse_event_size=MAX_MESSAGE_BYTES) as streams:
            yield streams
        return
    async with (
        httpx2.AsyncClient(headers=address.headers, timeout=None, event_hooks={"response": [_note]}) as http,
        streamable_http_client(
            address.url,
            http_client=http,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


async def _note(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        _responses.get([])[:] = [response]


def explain(error: BaseException, seen: list[httpx2.Response]) -> str:
    """A failure as the end of a sentence."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, FileNotFoundError):
        return f"{error.filename!r} was not found. Install it, or give its full path without arguments."
    text = error.message if isinstance(error, MCPError) else describe_failure(error)
    if seen and not seen[-1].is_success:
        hint = "; check the `headers`" if seen[-1].status_code in (401, 403) else ""
        text += f" (HTTP {seen[-1].status_code}{hint})"
    return f"{text.rstrip('.')}."
