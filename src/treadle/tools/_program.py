"""One program of a model's, run by pydantic-monty in a worker process of its own."""

import asyncio
import functools
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import pydantic_monty as monty

from treadle.tools._outcome import ToolError, as_json, render
from treadle.tools._thread import in_thread

Answerer = Callable[[str, list[Any], dict[str, Any]], Awaitable[Any]]
"""From a function's name and arguments to its value. A `ToolError` is raised inside the program."""

_Request = tuple[str, list[Any], dict[str, Any], Future[Any]]

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


@functools.cache
def _first_pid() -> int:
    """Monty's threads don't survive a fork, and a child that tries to use them hangs its parent's too."""
    return os.getpid()


class Program:
    """A thread drives the worker, and hands each call to the task that awaits `run`.

    Monty's own async driver can abort the process at exit.
    """

    def __init__(self, code: str, functions: Iterable[str], timeout_s: float, memory_mb: float) -> None:
        self._code = code
        self._functions = {name: functools.partial(self._ask, name) for name in functions}
        self._timeout_s = timeout_s
        self._memory_mb = memory_mb
        self._printed = monty.CollectString()
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[_Request | None] = asyncio.Queue()
        self._awaited: Future[Any] = Future()
        self._worker_pid: int | None = None
        self._stopped = threading.Event()

    async def run(self, answer: Answerer) -> str:
        """What it printed, then its last expression. However this ends, the program has stopped."""
        if _first_pid() != os.getpid():
            raise ToolError(
                "Code can't run in a process that was forked after its parent had run some. Start worker "
                "processes before the first program runs, or with multiprocessing's 'spawn' method."
            )
        ended = in_thread(self._drive)
        ended.add_done_callback(lambda _: self._requests.put_nowait(None))
        try:
            async with asyncio.timeout(self._timeout_s):
                while request := await self._requests.get():
                    name, args, kwargs, reply = request
                    try:
                        reply.set_result(await answer(name, args, kwargs))
                    except ToolError as error:
                        reply.set_exception(RuntimeError(str(error)))
            last = ended.result()
        except TimeoutError:
            raise self._failure(
                f"TimeoutError: the program passed its time limit of {self._timeout_s:g} s."
            ) from None
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise self._failure(error.display()) from None
        except monty.MontyError as error:
            limits = f"{self._timeout_s:g} s and {self._memory_mb:g} MB of memory"
            raise self._failure(f"The program was stopped ({error}). Its limits are {limits}.") from None
        finally:
            self._stop()
            ended.cancel()
        printed = self._printed.output.removesuffix("\n")
        return (
            "\n".join(filter(None, (printed, last))) or "The program printed nothing and has no last value."
        )

    def _failure(self, reason: str) -> ToolError:
        printed = self._printed.output
        return ToolError(f"{reason}\n\nPrinted before that:\n{printed}" if printed else reason)

    def _stop(self) -> None:
        self._stopped.set()
        self._awaited.cancel()
        if (pid := self._worker_pid) is not None:
            with suppress(OSError):
                os.kill(pid, _KILL)

    def _drive(self) -> str:
        limits: monty.ResourceLimits = {
            "max_memory": int(self._memory_mb * 2**20),
            "max_feed_duration_secs": self._timeout_s,  # ends the worker even if we are killed
            "max_suspensions": 2**31,  # the run's own limit on calls applies instead
        }
        with (
            monty.Monty(min_processes=0, max_processes=1) as pool,
            pool.checkout(limits=limits, os_policy={"sleep": "call_host"}) as session,
        ):
            self._worker_pid = session.worker_pid
            try:
                if self._stopped.is_set():
                    return ""
                last = session.feed_run(
                    self._code, external_lookup=self._functions, print_callback=self._printed, os=self._sleep
                )
            finally:
                self._worker_pid = None
        return "" if last is None else render(last).text

    def _sleep(self, *, name: str, args: tuple[Any, ...], **_: Any) -> Any:
        """The only system call that is answered. Monty's own sleep would outlast a stop."""
        if not name.endswith(".sleep"):
            return monty.NOT_HANDLED
        self._stopped.wait(args[0])
        return None

    def _ask(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        reply = self._awaited = Future()
        if self._stopped.is_set():  # read after `_awaited` is set, so that no stop is missed
            raise RuntimeError("The program was stopped.")
        self._loop.call_soon_threadsafe(
            self._requests.put_nowait, (name, as_json(args), as_json(kwargs), reply)
        )
        return as_json(reply.result())
