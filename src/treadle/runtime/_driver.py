"""The one driver: ask `decide`, do what it says, record what happened, and stop cleanly whatever comes."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from treadle.core._errors import ConfigError, JournalError, ModelError
from treadle.core._events import (
    WRITES,
    CallFinished,
    CallStarted,
    CallWithdrawn,
    Decided,
    Delegated,
    Event,
    Offered,
    Opened,
    Queued,
    Stopped,
)
from treadle.core._excerpts import cut
from treadle.core._limits import Limits, Scope
from treadle.core._loop import AskModel, AwaitCalls, Consult, StartCalls, apply, decide
from treadle.core._messages import clean_text
from treadle.core._state import Pause, Slot, State
from treadle.journal._memory import MemoryLog
from treadle.runtime._asking import Asker
from treadle.runtime._blocking import Interrupted
from treadle.runtime._calling import Invocation
from treadle.runtime._clock import Clock
from treadle.runtime._deciding import storable
from treadle.runtime._planning import Planner
from treadle.runtime._result import Result, pending_of, record_of
from treadle.runtime._running import RunningCalls
from treadle.runtime._sending import Halt
from treadle.runtime._session import Session
from treadle.runtime._setup import CHOICES, Setup
from treadle.runtime._stream import StreamEvent, ToolFinished, ToolStarted
from treadle.runtime._threads import in_worker
from treadle.runtime._tracing import tracing_for
from treadle.tools._context import Context, Host
from treadle.tools._outcome import describe_failure
from treadle.tools._toolbox import Toolbox

logger = logging.getLogger("treadle")
logger.addHandler(logging.NullHandler())  # silent until the program sets up logging


class Driver:
    def __init__(
        self,
        setup: Setup,
        box: Toolbox,
        state: State,
        session: Session,
        parent: tuple[Driver, int] | None = None,
    ) -> None:
        self.setup, self.state, self.session, self.parent = setup, state, session, parent
        self._box = box
        self.limits: Limits = setup.limits
        self._approve = setup.approve
        outer: Sequence[Scope] = [session.traffic.scope] if session.traffic.scope else []
        if parent:
            outer, self._approve = parent[0].scopes, setup.approve or parent[0]._approve
            timeouts = [s for s in (self.limits.tool_seconds, parent[0].limits.tool_seconds) if s is not None]
            self.limits = structs.replace(self.limits, tool_seconds=min(timeouts, default=None))
        self.scopes: list[Scope] = [Scope(state.meter, self.limits), *outer]
        self.planner = Planner(setup, box, state)
        self.tracing = tracing_for(setup, session.run_id)
        self.final_values: dict[int, Any] = {}
        self.is_open = True
        self._consulted: set[str] | None = set() if self._approve else None
        self._running = RunningCalls()
        self._clock: Clock = Clock(parent[0]._clock if parent else None)

    def record(self, event: Event) -> None:
        if not self.is_open:
            return
        event.at = time.time()
        if self.parent:
            self.parent[0].record(Delegated(self.parent[1], event))
            return
        apply(self.state, event)
        self.session.unsaved.append(event)
        if batch := self.session.traffic.scope:
            batch.meter.count(event)

    async def save(self, *, sync: bool = False) -> None:
        if self.session.unsaved or sync:
            self.session.hand_to_log()
            await self.session.log.flush(sync=sync)

    def emit(self, *events: StreamEvent[Any]) -> None:
        if self.session.feed:
            self.session.feed.emit(events)

    async def wait_for_reader(self) -> None:
        feed = self.session.feed
        if feed and not feed.wanted.is_set():
            await self.save()
            await feed.wanted.wait()

    def context(self, call_id: str = "", key: str = "", host: Host | None = None) -> Context[Any]:
        return Context(self.session.deps, self.session.run_id, call_id, key, host)

    def result(self) -> Result[Any]:
        return Result(self.state, self.session.run_id, None, owned=True)

    async def open(self) -> None:
        """Take the run up. Nothing is saved yet, so an error from here leaves the log as it was."""
        is_first = self.state.instructions is None
        instructions = await self._instructions() if is_first else None
        digests = self._box.digests if is_first and not isinstance(self.session.log, MemoryLog) else None
        self.record(Opened(instructions, self.session.deps is not None, digests))
        if is_first and self._box.catalogs:
            names = [tool.name for tool in self._box.best_matches(self.state.created.prompt.text)]
            forced = [] if self.setup.tool_choice in CHOICES else [self.setup.tool_choice]
            self.record(Offered((*names, *forced)))
        for event in self.planner.replan():
            self.record(event)
        self._asker = Asker(self)

    async def _instructions(self) -> str:
        given: Any = self.setup.instructions or ""
        if callable(given):
            function, context = given, self.context()
            given = await self._call_user(lambda: function(context), may_block=False)
        if not isinstance(given, str | None):
            raise ConfigError(f"The instructions function must return text, not {type(given).__name__}.")
        return clean_text(given or "")

    async def _call_user(self, function: Callable[[], Any], *, may_block: bool) -> Any:
        caller = self.session.caller
        if caller is None:
            value = await in_worker(function) if may_block else function()
        else:
            try:
                value = await caller.submit(function)
            except Interrupted:
                await asyncio.Future()  # for the cancellation that is on its way
        return await value if inspect.isawaitable(value) else value

    async def drive(self) -> None:
        """Go on until the run stops, and record how. Cancellation and the user's errors pass through."""
        with self.tracing.run(self.state):
            try:
                seconds, loop = self.limits.seconds, self._loop()
                stop = await (
                    loop if seconds is None else self._clock.limit(loop, seconds - self.state.seconds)
                )
            except Halt as halt:
                stop = halt.stop
            except ModelError as error:
                stop = Stopped("failed", str(error))
            except BaseException as error:
                await self._stop_for(error)
                raise
            await self._stop(stop, grace_s=0)

    async def _loop(self) -> Stopped:
        while True:
            if self._running.failure:
                raise self._running.failure
            action = decide(self.state, self.scopes, self._consulted)
            match action:
                case AskModel():
                    await self._asker.step()
                case StartCalls():
                    await self._start(action.slots)
                case AwaitCalls():
                    news = self._running.news()
                    await self.save()
                    await news
                case Consult():
                    await self._consult(action.pause)
                case CallFinished():
                    self.finish(cut(action, self.limits.result_chars, self.state.first_handle))
                case Stopped():
                    return action
                case _:
                    self.record(action)

    async def _start(self, slots: list[Slot]) -> None:
        if self.session.feed:
            await self.wait_for_reader()
            slots = [slot for slot in slots if slot.child or slot.plan.tool not in self.state.doubts]
        for slot in slots:
            self.record(CallStarted(slot.index))
        try:
            # Synced first, so that after any crash we know that a write may have happened.
            await self.save(sync=any(slot.plan.effect in WRITES for slot in slots))
        except BaseException:
            for slot in slots:
                self.record(CallWithdrawn(slot.index))
            raise
        for slot in slots:
            if self.session.feed:
                self.emit(ToolStarted(slot.step, record_of(slot, None)))
            self._running.start(Invocation(self, slot, *self.planner.ready.pop(slot.index)))
        await asyncio.sleep(0)  # A call that never waits is over after this, which spares a turn of the loop.

    def finish(self, event: CallFinished) -> None:
        if self.is_open:
            self.record(event)
            slot = self.state.slots[event.call]
            name = "a faulty call" if slot.plan.fault else slot.plan.tool  # whose name may be any text
            logger.debug("Run %s: %s ended as %s", self.session.run_id, name, event.outcome)
            if self.session.feed and not slot.plan.is_answer:
                self.emit(ToolFinished(slot.step, record_of(slot, event)))

    def fail(self, error: BaseException) -> None:
        """From a call that is about to end, have the run end with `error`."""
        self._running.failure = self._running.failure or error

    async def _consult(self, pause: Pause) -> None:
        approve, slot = self._approve, pause.slot
        assert approve and self._consulted is not None
        self._consulted.add(pause.id)
        await self.wait_for_reader()
        await self.save()
        question = pending_of(pause), self.context(slot.call.id, self.state.key_for(slot))
        with self._clock.stopped():
            decision = await self._call_user(
                lambda: approve(*question), may_block=not inspect.iscoroutinefunction(approve)
            )
        if decision is not None:
            self.record(Decided(pause.id, storable(decision, "approve= must return None or")))

    async def _stop_for(self, error: BaseException) -> None:
        ending: Stopped | Queued
        if self.session.hands_on and isinstance(error, JournalError):
            ending = Queued()
        elif isinstance(error, Exception):
            ending = Stopped("failed", describe_failure(error))
        else:
            ending = Queued() if self.session.hands_on else Stopped("cancelled")
        await self._stop(ending, grace_s=0 if self._clock.has_run_out else self.session.grace_s)

    async def _stop(self, ending: Stopped | Queued, grace_s: float) -> None:
        try:
            await self._running.stop(grace_s)
        finally:
            self.record(structs.replace(ending))
            self._close()
            del self._asker  # It refers back to us, and would keep the run in memory.
            logger.info("Run %s: %s", self.session.run_id, self.state.status(owned=False))

    def _close(self) -> None:
        """From here on, nothing that is still running may record."""
        self.is_open = False
        for invocation in self._running:
            if invocation.child:
                invocation.child._close()
