"""The log of one run that has no journal. Its `Result`s hold it, and it is freed with them."""

import threading
from collections.abc import Callable

from treadle.core._errors import RunBusy
from treadle.core._events import Event


class MemoryLog:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self._owner = threading.Lock()

    async def own(self, run_id: str, *, force: bool = False) -> MemoryLog:
        if not self._owner.acquire(blocking=False):
            raise RunBusy(f"Run {run_id} is being driven elsewhere in this process. Wait for that to end.")
        return self

    async def read(self, run_id: str) -> tuple[list[Event], bool]:
        return list(self.events), self._owner.locked()

    def append(self, event: Event) -> None:
        self.events.append(event)

    async def flush(self, *, sync: bool = False) -> None:
        pass

    def on_lost(self, callback: Callable[[], None]) -> None:
        pass

    async def close(self) -> None:
        self._owner.release()
