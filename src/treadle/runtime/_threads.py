"""Worker threads for blocking tools.

There is no cap and they are daemons, unlike an executor's: a tool that hangs must neither starve other runs
nor keep the process from exiting.
"""

import asyncio
import contextlib
import contextvars
import os
import signal
import threading
import traceback
from collections.abc import Callable
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any

from treadle.tools._outcome import ToolError, describe_failure

_IDLE_S = 30


def interrupt_behind(error: BaseException) -> BaseException | None:
    """The Ctrl-C, or the exit in a signal handler, that led to `error`. Only the main thread gets those."""
    if threading.current_thread() is not threading.main_thread():
        return None
    link: BaseException | None = error
    own_frames = set(_frames(error))
    # One that was caught outside the failing code is older: the run was started while handling it.
    while link and not own_frames.isdisjoint(_frames(link)):
        if isinstance(link, KeyboardInterrupt):
            return link
        if isinstance(link, SystemExit):
            handlers = {getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()}
            if any(frame.f_code in handlers for frame in _frames(link)):
                return link
        own_frames.update(_frames(link))
        link = link.__context__
    return None


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


class Job:
    """A function to call off the event loop, in the context variables of the task that wants it."""

    __slots__ = ("_context", "_function", "future", "is_write")

    def __init__(self, function: Callable[[], Any], *, is_write: bool = False) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.is_write = is_write
        self._function = function
        self._context = contextvars.copy_context()

    def run(self) -> tuple[Any, BaseException | None]:
        """Return the value or the failure. Only an interrupt is raised."""
        try:
            return self._context.run(self._function), None
        except BaseException as error:
            if interrupt := interrupt_behind(error):
                raise interrupt from None
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                return None, error
            failure = ToolError(describe_failure(error))  # A future can't carry the rest.
            failure.__cause__ = error
            return None, failure

    def deliver(self, value: Any, error: BaseException | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop may have ended while the function ran.
            self.future.get_loop().call_soon_threadsafe(self._settle, value, error)

    def _settle(self, value: Any, error: BaseException | None) -> None:
        if self.future.done():
            return
        if error is None:
            self.future.set_result(value)
        else:
            self.future.set_exception(error)


_idle: list[SimpleQueue[Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_worker(function: Callable[[], Any]) -> asyncio.Future[Any]:
    job = Job(function)
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="treadle-tool", daemon=True).start()
    inbox.put(job)
    return job.future


def _work(inbox: SimpleQueue[Job]) -> None:
    while True:
        try:
            job = inbox.get(timeout=_IDLE_S)
        except Empty:
            with contextlib.suppress(ValueError):  # Someone has just claimed this thread.
                _idle.remove(inbox)
                return
            continue
        outcome = job.run()
        _idle.append(inbox)
        job.deliver(*outcome)
        del job, outcome
