"""The `seconds` limit while a run has an owner."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator

from treadle.core._events import Stopped


class Clock:
    """Interrupts a run when its time is up. A sub-agent's clock has its parent's as `outer`."""

    def __init__(self, outer: Clock | None) -> None:
        self._outer = outer
        self._timeout: asyncio.Timeout | None = None
        self._is_counting = False
        self._people = 0
        self._seconds_left = 0.0

    @property
    def has_run_out(self) -> bool:
        return bool(self._timeout and self._timeout.expired()) or bool(
            self._outer and self._outer.has_run_out
        )

    async def limit(self, work: Awaitable[Stopped], seconds: float) -> Stopped:
        self._timeout, self._is_counting = asyncio.timeout(seconds), True
        try:
            async with self._timeout:
                return await work
        except TimeoutError:
            if self._timeout.expired():
                return Stopped("limit", "seconds")
            raise
        finally:
            self._is_counting = False

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Time spent waiting for a person is time spent paused, for this run and its parents."""
        self._count_people(+1)
        try:
            yield
        finally:
            self._count_people(-1)

    def _count_people(self, change: int) -> None:
        self._people += change
        if self._timeout and self._is_counting and not self._timeout.expired():
            now, deadline = asyncio.get_running_loop().time(), self._timeout.when()
            if deadline is not None:
                self._seconds_left = deadline - now
            self._timeout.reschedule(None if self._people else now + self._seconds_left)
        if self._outer:
            self._outer._count_people(change)
