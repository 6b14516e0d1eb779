"""The calls that a run has in flight: waiting for them, and stopping them."""

import asyncio
from collections.abc import Iterable, Iterator

from treadle.runtime._calling import Invocation

_CLEAN_UP_S = 1.0


class RunningCalls:
    def __init__(self) -> None:
        self.failure: BaseException | None = None  # what a call met that must end the run
        self._calls: dict[asyncio.Task[None], Invocation] = {}
        self._news: asyncio.Future[None] | None = None

    def __iter__(self) -> Iterator[Invocation]:
        return iter(self._calls.values())

    def start(self, call: Invocation) -> None:
        self._calls[asyncio.create_task(self._run(call))] = call

    async def _run(self, call: Invocation) -> None:
        task = asyncio.current_task()
        assert task
        try:
            await call.run()
        except BaseException as error:  # The driver raises it, once it has stopped the other calls.
            self.failure = self.failure or error
        finally:
            del self._calls[task]
            if self._news and not self._news.done():
                self._news.set_result(None)

    def news(self) -> asyncio.Future[None]:
        """Done when the next call ends."""
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    async def stop(self, grace_s: float) -> None:
        """Cancel reads at once, and give the rest `grace_s` to finish. Sub-agents do the same."""
        if not self._calls:
            return
        calls = dict(self._calls)
        on_caller = {task for task, call in calls.items() if call.on_callers_thread}
        children = {task for task, call in calls.items() if call.tool.delegates}
        changing = {
            task for task, call in calls.items() if call.slot.plan.effect != "read" and not call.awaits_reader
        }
        changing -= children
        try:
            self._cancel(calls.keys() - changing - on_caller)
            if changing and grace_s:
                await asyncio.wait(changing, timeout=grace_s)
            self._cancel(changing - on_caller)
            if on_caller | children:  # The caller is inside the one, and the others bound their own waits.
                await asyncio.wait(on_caller | children)
            await asyncio.wait(calls, timeout=_CLEAN_UP_S)
        finally:
            self._cancel(calls)

    def _cancel(self, tasks: Iterable[asyncio.Task[None]]) -> None:
        for task in tasks:
            if call := self._calls.get(task):
                call.is_stopped = True
                task.cancel()
