"""A scripted model server on loopback, which speaks all four protocols, plain and streamed.

    with Server([call("add", a=1, b=2), "It is 3."]) as server:
        agent = Agent(server.model("anthropic"), tools=[add])  # or any of PROTOCOLS
        assert agent.run_sync("1 + 2?").text == "It is 3."
        assert server.requests[-1].results == ["3"]

Each request takes the script's next step, which is one of:

- a text, a `call(...)`, or a list of calls;
- `Say(text, calls, stop=, usage=, reasoning=, delay=, cut=, ...)`, for a reply with more to it;
- `Fail(status, message, code=, headers=)`, an error in the protocol's own form;
- `Raw(body, status=, headers=)`, sent as it is; a list of bytes goes out chunk by chunk;
- `Drop()`, which closes the connection without a word;
- a function, sync or async, from the `Seen` request to any of these.

In place of the list, one function may answer every request. A request past the script's end gets a 400, and
so does one that the strictest vendor would refuse; `server.rejected` lists the reasons for the latter.
For a subprocess, pass `server.base_url(protocol)`.
"""

import asyncio
import inspect
import itertools
import json
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from aiohttp import web

from support import replies
from support.requests import Refused, Seen, read_request

PROTOCOLS = ("openai-chat", "openai-responses", "anthropic", "gemini")


@dataclass
class Call:
    """`arguments` is a dict, or text to send as it is. An `id` of None is made up, and "" is left out."""

    name: str
    arguments: Any = field(default_factory=dict)
    id: str | None = None


def call(name, /, **arguments):
    return Call(name, arguments)


@dataclass
class Say:
    text: str | list[str] = ""  # a list gives the stream's deltas
    calls: list[Call] = field(default_factory=list)
    stop: str | None = None  # end, tool_calls, length, refusal, pause, or a vendor's own word
    usage: tuple[int, ...] = (10, 5)  # input (cached included), output, and perhaps cached
    reasoning: str = ""  # comes with `replies.signature(reasoning)`
    delay: float = 0  # seconds before the response
    gap: float = 0  # seconds between a stream's events
    cut: str = ""  # before the model has finished: "close" cleanly, "reset", "stall", or send an "error"


@dataclass
class Fail:
    status: int = 500
    message: str = "Something went wrong."
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Raw:
    body: Any
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


class Drop:
    pass


class Server:
    def __init__(self, script=(), *, strict=True, ssl=None):
        self.script = script if callable(script) else list(script)
        self.requests: list[Seen] = []
        self.rejected: list[str] = []
        self.active = 0  # requests that are being answered now
        self._strict = strict
        self._ssl = ssl
        self._ids = itertools.count(1)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start())
        return self

    def __exit__(self, *_):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def base_url(self, protocol="openai-chat"):
        return self.url if protocol in ("anthropic", "gemini") else f"{self.url}/v1"

    def model(self, protocol="openai-chat", name="test", **options):
        """A `Model` that talks to this server. `protocol` may also be a preset, such as "mistral"."""
        from treadle.models._model import Model

        return Model(f"{protocol}:{name}", base_url=self.base_url(protocol), **options)

    @property
    def connections(self):
        """How many connections are open."""
        return sum(each.transport is not None for each in self._runner.server.connections)

    def close_connections(self):
        """Hang up on every client, as a server does with connections that have been idle."""

        async def close():
            for connection in self._runner.server.connections:
                connection.force_close()
            await asyncio.sleep(0.01)

        self._run(close())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024, ssl_context=self._ssl).start()
        self.url = f"{'https' if self._ssl else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        self.active += 1
        try:
            seen = Seen(request.path_qs, request.headers.copy(), await request.content.read())
            seen.peer = request.transport.get_extra_info("peername")
            self.requests.append(seen)
            return await self._respond(request, seen, await self._next_step(seen))
        finally:
            self.active -= 1

    async def _next_step(self, seen):
        try:
            read_request(seen)
        except Refused as refusal:
            if self._strict:
                self.rejected.append(str(refusal))
                return Fail(400, f"Invalid request: {refusal}")
        if not self.script:
            return Fail(400, "The script has no more steps.")
        step = self.script if callable(self.script) else self.script.pop(0)
        step = step(seen) if callable(step) else step
        step = await step if inspect.isawaitable(step) else step
        if isinstance(step, str):
            return Say(step)
        if isinstance(step, Call | list):
            return Say(calls=step if isinstance(step, list) else [step])
        return step

    async def _respond(self, request, seen, step):
        if isinstance(step, Drop):
            request.transport.abort()
            return web.Response()
        if isinstance(step, Fail):
            body = replies.error(seen.protocol, step.status, step.message, step.code)
            return web.json_response(body, status=step.status, headers=step.headers)
        if isinstance(step, Raw):
            body = json.dumps(step.body) if isinstance(step.body, dict) else step.body
            chunks = body if isinstance(body, list) else [body]
            return await _send(request, web.StreamResponse(status=step.status, headers=step.headers), chunks)
        await asyncio.sleep(step.delay)
        calls = [replace(c, id=f"call_{next(self._ids)}") if c.id is None else c for c in step.calls]
        chunks = replies.render(seen.protocol, replace(step, calls=calls), seen.stream)
        if not seen.stream and not step.cut:
            return web.Response(body=chunks[0], content_type="application/json")
        kind = "text/event-stream" if seen.stream else "application/json"
        response = web.StreamResponse(headers={"Content-Type": kind})
        return await _send(request, response, chunks, step.gap, step.cut)


async def _send(request, response, chunks, gap=0, cut=""):
    await response.prepare(request)
    for chunk in chunks:
        await response.write(chunk.encode() if isinstance(chunk, str) else chunk)
        await asyncio.sleep(gap)
    if cut == "stall":
        await asyncio.Event().wait()
    if cut == "reset":
        request.transport.abort()
    return response
