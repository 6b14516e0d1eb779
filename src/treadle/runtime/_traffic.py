"""What runs that spend from one purse share: a batch, or an agent and its sub-agents."""

import asyncio
import time

from treadle.core._limits import Scope


class Traffic:
    def __init__(self, scope: Scope | None = None) -> None:
        self.scope = scope
        self.in_flight = 0
        self.not_before = 0.0
        self._landing: asyncio.Event | None = None

    def slow_down(self, delay_s: float) -> None:
        self.not_before = max(self.not_before, time.monotonic() + delay_s)

    async def wait_for_turn(self) -> None:
        while (delay_s := self.not_before - time.monotonic()) > 0:
            await asyncio.sleep(delay_s)

    def count(self, change: int) -> None:
        self.in_flight += change
        if change < 0 and self._landing:
            self._landing.set()
            self._landing = None

    async def wait_for_landing(self) -> None:
        self._landing = self._landing or asyncio.Event()
        await self._landing.wait()
