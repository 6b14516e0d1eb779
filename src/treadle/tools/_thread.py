"""A thread for each wait on a child process: a shared pool would cap how many of them overlap."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_thread[T](work: Callable[[], T]) -> asyncio.Future[T]:
    """Start `work` now. It isn't told of a cancellation, and doesn't keep the process alive."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="treadle-wait", daemon=True).start()
    return asyncio.wrap_future(outcome)
