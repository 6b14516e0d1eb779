"""A thread for the waiting that an event loop must not do."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any


class Worker:
    """Does jobs in order. A job is never called off, even if whoever waits for it is cancelled.

    The thread starts with the first job. After each `idle_s` without one it calls `rest`, and ends if that
    returns true, so that a journal which is no longer used holds no thread, file or connection.
    """

    def __init__(self, rest: Callable[[], bool], idle_s: float) -> None:
        self.pending = 0
        self._rest = rest
        self._idle_s = idle_s
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._mutex = threading.RLock()
        self._serving = False

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        with self._mutex:
            if not self._serving:
                threading.Thread(target=self._serve, name="treadle-journal", daemon=True).start()
                self._serving = True
            self.pending += 1
            self._jobs.put((job, future))
        return future

    async def do[T](self, job: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(job))

    def _serve(self) -> None:
        while True:
            try:
                self._carry_out(*self._jobs.get(timeout=self._idle_s))
            except Empty:
                if self._rest():
                    with self._mutex:
                        if not self.pending:
                            self._serving = False
                            return

    def _carry_out[T](self, job: Callable[[], T], future: Future[T]) -> None:
        try:
            try:
                result = job()
            finally:
                with self._mutex:
                    self.pending -= 1  # before the caller wakes, so that it finds the worker free
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)
