"""A transport to an MCP server that is our child process.

The SDK's own leaves the server running if we are killed, takes a line of any length, prints a traceback
for each stray one, and misses the server's death while a child of it holds the pipe.
"""

import asyncio
import json
import os
import signal
import subprocess
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from treadle.sandbox._group import ProcessGroup
from treadle.tools._mcp_config import Stdio
from treadle.tools._outcome import ToolError

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_STRAY_LINES = 10_000  # in a row; a banner or a few lines of log do no harm

_TAIL_BYTES = 2000
_GRACE_S = 1


class Diagnostics(asyncio.Protocol):
    """What a server says beside the protocol. It goes into errors, and never to the terminal."""

    def __init__(self) -> None:
        self.fate = ""
        self._tail = b""

    def data_received(self, data: bytes) -> None:
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def __str__(self) -> str:
        text = self._tail.decode(errors="replace").strip()
        printable = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
        return self.fate + (f" Its last output:\n{printable}" if text else "")


@asynccontextmanager
async def child_transport(address: Stdio, diagnostics: Diagnostics) -> AsyncIterator[Any]:
    if address.cwd is not None and not os.path.isdir(address.cwd):
        raise ToolError(f"its `cwd`, {address.cwd!r}, is not a folder")
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        group = ProcessGroup()
        stack.callback(group.kill)
        process = subprocess.Popen(
            [address.command, *address.args],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=address.cwd,
            env=get_default_environment() | address.env,
            process_group=group.id,
        )
        ended = asyncio.Event()

        def wait() -> None:
            process.wait()
            loop.call_soon_threadsafe(ended.set)

        threading.Thread(target=wait, name="treadle-mcp-wait", daemon=True).start()
        stdout = asyncio.StreamReader(MAX_MESSAGE_BYTES)
        for protocol, pipe in (
            (asyncio.StreamReaderProtocol(stdout), process.stdout),
            (diagnostics, process.stderr),
        ):
            reading, _ = await loop.connect_read_pipe(lambda each=protocol: each, pipe)  # type: ignore[misc]
            stack.callback(reading.close)
        stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)

        to_session, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, from_session = anyio.create_memory_object_stream[SessionMessage]()
        for stream in (to_session, incoming, outgoing, from_session):
            stack.callback(stream.close)

        async def outlive() -> None:
            await ended.wait()
            diagnostics.fate = diagnostics.fate or f" It exited with status {process.returncode}."
            group.kill()  # which closes the pipes, once what was written to them has been read
            await asyncio.sleep(_GRACE_S)
            to_session.close()

        for job in (_read(stdout, to_session, diagnostics, ended), _write(from_session, stdin), outlive()):
            stack.callback(asyncio.create_task(job).cancel)
        try:
            yield incoming, outgoing
        finally:
            with anyio.CancelScope(shield=True):
                if not stdin.is_closing():
                    stdin.abort()
                for number in (signal.SIGTERM, signal.SIGKILL):
                    if not await _set_within(ended, _GRACE_S / 2):
                        group.send(number)
                        process.send_signal(number)  # it may have left the group
                await ended.wait()


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    with anyio.move_on_after(seconds):
        await event.wait()
    return event.is_set()


async def _write(messages: MemoryObjectReceiveStream[SessionMessage], stdin: asyncio.WriteTransport) -> None:
    async for each in messages:
        if not stdin.is_closing():
            stdin.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _read(
    stdout: asyncio.StreamReader,
    session: MemoryObjectSendStream[SessionMessage],
    diagnostics: Diagnostics,
    ended: asyncio.Event,
) -> None:
    with session, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        strays = 0
        try:
            while strays <= MAX_STRAY_LINES and (line := await stdout.readline()):
                if (message := _parse(line)) is None:
                    diagnostics.data_received(line)
                    strays += 1
                else:
                    await session.send(message)
                    strays = 0
        except ValueError:
            diagnostics.fate = f" It sent a line of over {MAX_MESSAGE_BYTES >> 20} MB."
        if strays > MAX_STRAY_LINES:
            diagnostics.fate = " It keeps printing what is not MCP."
        elif not diagnostics.fate:
            await _set_within(ended, _GRACE_S / 2)  # for its exit status and its last words


def _parse(line: bytes) -> SessionMessage | None:
    try:
        # Unlike pydantic's parser, this one takes the half characters of text that JavaScript has cut.
        fields = json.loads(line.decode("utf-8-sig", errors="replace"))
        return SessionMessage(jsonrpc_message_adapter.validate_python(fields, by_name=False))
    except ValueError, RecursionError:
        return None
