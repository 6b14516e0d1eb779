"""The streaming edge. A run starts no request or call while its reader is behind, or has left."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Self

from msgspec import Struct

from treadle.core._exchange import Delta
from treadle.runtime._blocking import Caller
from treadle.runtime._result import CallRecord, Result


class ToolStarted(Struct, frozen=True):
    step: int
    call: CallRecord


class ToolFinished(Struct, frozen=True):
    """A call has its result. One that was refused, denied or settled has no `ToolStarted` before this."""

    step: int
    call: CallRecord


class Retrying(Struct, frozen=True):
    """The model is asked again in `delay` seconds. The deltas of the attempt before this are void."""

    error: str
    delay: float


class Finished[Output](Struct, frozen=True):
    result: Result[Output]


type StreamEvent[Output] = Delta | ToolStarted | ToolFinished | Retrying | Finished[Output]


class Feed:
    """The events between a run and its reader."""

    def __init__(self) -> None:
        self.events: deque[StreamEvent[Any]] = deque()
        self.wanted = asyncio.Event()
        self.news = asyncio.Event()

    def emit(self, events: Iterable[StreamEvent[Any]]) -> None:
        self.events.extend(events)
        self.wanted.clear()
        self.news.set()


class Stream[Output]:
    """A run's events, as they happen. Leaving the loop or the `async with` block early cancels the run."""

    def __init__(self, run: Callable[[Feed], Coroutine[Any, Any, Result[Output]]]) -> None:
        self.result: Result[Output] | None = None
        """How the run ended, once the stream is exhausted or closed."""
        self._run = run
        self._feed = Feed()
        self._task: asyncio.Task[Result[Output]] | None = None
        self._closed = False

    async def __aiter__(self) -> AsyncIterator[StreamEvent[Output]]:
        events = self._feed.events
        try:
            while events or await self._fill():
                yield events.popleft()
        finally:
            await self.aclose()

    async def __anext__(self) -> StreamEvent[Output]:
        if self._feed.events or await self._fill():
            return self._feed.events.popleft()
        raise StopAsyncIteration

    async def _fill(self) -> bool:
        """Wait until there are events, and say whether there will be any."""
        if self._closed:
            return False
        feed = self._feed
        if self._task is None:
            self._task = asyncio.create_task(self._run(feed))
            self._task.add_done_callback(lambda _: feed.news.set())
        try:
            while not feed.events and not self._task.done():
                feed.news.clear()
                feed.wanted.set()
                await feed.news.wait()
        except asyncio.CancelledError as error:
            await self.__aexit__(None, error, None)
            raise
        if not feed.events:
            self._closed = True
            feed.events.append(Finished(self._outcome(self._task)))
        return True

    def _outcome(self, task: asyncio.Task[Result[Output]]) -> Result[Output]:
        try:
            self.result = task.result()
        except BaseException as error:
            self.result = getattr(error, "result", self.result)
            raise
        return self.result

    def _leave(self) -> None:
        # Once only: a second cancellation would cut a write's grace short.
        if self._task and not self._closed:
            self._task.cancel()
        self._closed = True

    async def aclose(self) -> None:
        """Cancel the run if it is still going, and wait until it is free."""
        self._leave()
        if self._task:
            if not self._task.done():
                await asyncio.wait([self._task])
            # The reader has left, or has seen the error.
            with contextlib.suppress(Exception, asyncio.CancelledError):
                self._outcome(self._task)
        self._feed.events.clear()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose()
        _attach(self.result, error)

    def __del__(self) -> None:
        if self._task and not self._closed:
            with contextlib.suppress(RuntimeError):  # Its loop has ended.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)


def _attach(result: Result[Any] | None, error: BaseException | None) -> None:
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
        error.result = result  # type: ignore[union-attr]


class SyncStream[Output]:
    """`Stream`, for a plain `for` loop or `with` block."""

    def __init__(self, run: Callable[[Feed, Caller], Coroutine[Any, Any, Result[Output]]]) -> None:
        caller = Caller()
        self._caller: Caller | None = caller
        self._stream = Stream(lambda feed: run(feed, caller))
        self._ready: deque[StreamEvent[Output]] = deque()

    @property
    def result(self) -> Result[Output] | None:
        return self._stream.result

    def __iter__(self) -> Iterator[StreamEvent[Output]]:
        with self:
            while self._ready or self._fill():
                yield self._ready.popleft()

    def __next__(self) -> StreamEvent[Output]:
        if self._ready or self._fill():
            return self._ready.popleft()
        raise StopIteration

    def _fill(self) -> bool:
        if self._caller and not self._stream._closed:
            try:
                self._caller.wait_for(_take(self._stream, self._ready))
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return bool(self._ready)

    def close(self) -> None:
        """Cancel the run if it is still going, and wait until it is free."""
        caller, self._caller = self._caller, None
        self._ready.clear()
        if caller:
            try:
                if self._stream.result is None:
                    caller.wait_for(self._stream.aclose())
            finally:
                caller.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        _attach(self.result, error)

    def __del__(self) -> None:
        if self._caller:
            self._caller.release()


async def _take(stream: Stream[Any], ready: deque[StreamEvent[Any]]) -> None:
    """Move all waiting events in one crossing between threads, which costs about as much as a step."""
    events = stream._feed.events
    if events or await stream._fill():
        if isinstance(events[-1], ToolStarted):
            await asyncio.sleep(0)  # for a quick tool's result
        ready.extend(events)
        events.clear()
        task = stream._task
        # An error waits for the next crossing, so that the events before it are read.
        if task and task.done() and not (task.cancelled() or task.exception()) and await stream._fill():
            ready.append(events.pop())
