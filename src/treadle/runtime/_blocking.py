"""The sync edge: the run goes on a borrowed event loop, and the caller's thread waits and runs tools for it.

So a tool on the caller's thread may use `asyncio.run` or `run_sync`, and a notebook's loop is left alone.
"""

import asyncio
import contextlib
import contextvars
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from queue import Empty, SimpleQueue
from typing import Any

from treadle.runtime._threads import Job

GRACE_S = 3.0  # how long a write in flight may go on after a cancellation
_MOST_IDLE_LOOPS = 32

_idle_loops: list[asyncio.AbstractEventLoop] = []  # kept for their open connections
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_loops.clear)


class Interrupted(BaseException):
    """The caller was interrupted inside a tool, which so has no result. The run's cancellation follows."""


def _serve(runner: asyncio.Runner) -> None:
    with runner:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # from a task that some tool began
                return runner.get_loop().run_forever()


def _borrow_loop() -> asyncio.AbstractEventLoop:
    try:
        return _idle_loops.pop()
    except IndexError:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        threading.Thread(target=_serve, args=(runner,), name="treadle-loop", daemon=True).start()
        return loop


async def _caught(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    try:
        return await coroutine, None
    except BaseException as error:  # It is the caller's, and must not stop the loop.
        return None, error


class Caller:
    """A thread that is waiting for a run."""

    def __init__(self) -> None:
        self.loop = _borrow_loop()
        self._inbox: SimpleQueue[Job | asyncio.Task[Any]] = SimpleQueue()
        self._task: asyncio.Task[Any] | None = None
        self._has_left = False

    def submit(self, function: Callable[[], Any], *, is_write: bool = False) -> asyncio.Future[Any]:
        """From the loop, have the waiting thread call `function`."""
        job = Job(function, is_write=is_write)
        if self._has_left:
            job.deliver(None, Interrupted())
        else:
            self._inbox.put(job)
        return job.future

    def wait_for[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` to its end. An interrupt cancels it, and is then raised with its `.result`."""
        self.loop.call_soon_threadsafe(self._begin, coroutine, context=contextvars.copy_context())
        interrupt: BaseException | None = None
        while True:
            job = outcome = None
            try:
                item = self._inbox.get(timeout=0.25)  # Windows sees Ctrl-C only between waits.
                if not isinstance(item, Job):
                    break
                job = item
                if not job.future.cancelled():
                    with _grace_for_ctrl_c() if job.is_write else contextlib.nullcontext():
                        outcome = job.run()
            except Empty:
                continue
            except BaseException as error:
                interrupt = error
                self.loop.call_soon_threadsafe(self._cancel)
            if job:
                job.deliver(*(outcome or (None, Interrupted())))
        value, failure = (None, None) if item.cancelled() else item.result()
        if interrupt:
            interrupt.result = value or getattr(failure, "result", None)  # type: ignore[attr-defined]
            raise interrupt
        if failure:
            raise failure
        return value  # type: ignore[return-value]

    def _begin(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._task = self.loop.create_task(_caught(coroutine), eager_start=True)
        self._task.add_done_callback(self._inbox.put)

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def release(self) -> None:
        self._has_left = True
        if len(_idle_loops) < _MOST_IDLE_LOOPS:
            _idle_loops.append(self.loop)
        else:
            self.loop.call_soon_threadsafe(self.loop.stop)


def wait_for[T](make: Callable[[Caller], Coroutine[Any, Any, T]]) -> T:
    caller = Caller()
    try:
        return caller.wait_for(make(caller))
    finally:
        caller.release()


@contextlib.contextmanager
def _grace_for_ctrl_c() -> Iterator[None]:
    """Hold a first Ctrl-C back until the block ends, or for `GRACE_S`."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    timers: list[threading.Timer] = []

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timers.append(threading.Timer(GRACE_S, _interrupt_main_thread))
        timers[0].start()

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for timer in timers:
            timer.cancel()
    if timers:
        raise KeyboardInterrupt


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # Only a signal sent to the thread itself breaks its blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        signal.raise_signal(signal.SIGINT)
