"""Running one call: middleware, the right thread, the timeout, and what its failure means."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from treadle.core import _notices as notices
from treadle.core._errors import ConfigError
from treadle.core._events import WRITES, CallFinished, CallWithdrawn, Effect, InnerCalled, Offered
from treadle.core._excerpts import MOST_RESULT_CHARS, cut, excerpt
from treadle.core._limits import count_reached
from treadle.core._messages import Outcome
from treadle.core._state import Slot
from treadle.runtime._asking import chain, ungrouped
from treadle.runtime._blocking import Interrupted
from treadle.runtime._result import CallRecord, inner_record_of
from treadle.runtime._stream import ToolFinished, ToolStarted
from treadle.runtime._threads import in_worker, interrupt_behind
from treadle.tools._context import Context
from treadle.tools._outcome import (
    OutcomeUnknown,
    Rendered,
    ToolError,
    describe_failure,
    drain,
    may_have_happened,
    render,
)
from treadle.tools._tool import Tool
lazy from treadle.runtime._driver import Driver

_CLEAN_UP_S = 0.5  # how long a cancelled tool is waited for


class ToolRequest(Struct, frozen=True):
    """A call on its way to its tool. Only its `arguments` may be replaced."""

    id: str
    tool: str
    arguments: dict[str, Any]
    effect: Effect
    context: Context[Any]

    def replace(self, *, arguments: dict[str, Any]) -> Self:
        return structs.replace(self, arguments=arguments)


class LeftOpen(BaseException):
    """The call has no result yet, and goes on when the run does."""


def host_of(context: Context[Any]) -> Invocation:
    if not isinstance(context._host, Invocation):
        raise ConfigError("This tool works only when an agent calls it.")
    return context._host


class Invocation:
    """One start of one call."""

    def __init__(
        self,
        driver: Driver,
        slot: Slot,
        tool: Tool[..., Any],
        validated: Any,
        inner: CallRecord | None = None,
    ) -> None:
        self.driver, self.slot, self.tool = driver, slot, tool
        self._validated = validated
        self._call = inner or slot.call
        self._is_inner = inner is not None
        self._is_write = inner is None and slot.plan.effect in WRITES
        self._entered = self._succeeded = self._in_doubt = False
        self._rendered: Rendered | None = None
        self._overdue: asyncio.Future[Any] | None = None
        self._inner_calls = 0
        self.on_callers_thread = self.awaits_reader = self.is_stopped = False
        self.child: Driver | None = None

    async def run(self) -> None:
        """Record the call's result, unless the run is stopped first."""
        driver, slot = self.driver, self.slot
        try:
            with driver.tracing.call(slot) as span:
                value, rendered, outcome = await self._outcome()
                span.finished(rendered.text, outcome)
        except LeftOpen, Interrupted:
            if self.awaits_reader:
                driver.record(CallWithdrawn(slot.index))
            return
        if self.tool.final and outcome == "ok":
            driver.final_values[slot.index] = value
        driver.finish(self._event(rendered, outcome))
        if self._overdue and self._is_write:
            self._overdue.add_done_callback(self._record_late)

    async def _outcome(self) -> tuple[Any, Rendered, Outcome]:
        """What the tool really did decides the outcome, whatever middleware makes of it."""
        try:
            value = await (self._through_middleware() if self.driver.setup.around_tool else self._invoke())
        except BaseException as error:
            self._raise_unless_the_tools(ungrouped(error, (LeftOpen, Interrupted)))
            text = describe_failure(error)
            if self._succeeded and self._has_written():
                return None, *self._withheld(f"Middleware withheld its result: {text}")
            value, rendered, failed = None, render(text), True
        else:
            rendered = self._rendered or render(value)
            failed = self._entered and not self._succeeded and (self.tool.final or self._is_write)
        if self._in_doubt and self._has_written():
            return None, render(notices.outcome_unknown(rendered.text)), "unknown"
        return value, rendered, "error" if failed else "ok"

    def _raise_unless_the_tools(self, error: BaseException) -> None:
        if self.is_stopped:  # Whatever its clean-up raised, the call was cut short.
            raise LeftOpen from error
        is_cancelled = isinstance(error, asyncio.CancelledError) and (self._is_inner or self.tool.delegates)
        task = asyncio.current_task()
        if (is_cancelled and task and task.cancelling()) or isinstance(error, LeftOpen | Interrupted):
            raise error
        if interrupt := interrupt_behind(error):
            raise interrupt

    def _has_written(self) -> bool:
        return not self._is_inner and any(self.slot.writes())

    def _withheld(self, why: str) -> tuple[Rendered, Outcome]:
        """A write whose value is lost is no error, which the model would retry, and no final output."""
        return render(
            f"The call took effect, so don't repeat it. {why}"
        ), "unknown" if self.tool.final else "ok"

    def _context(self) -> Context[Any]:
        key = self.slot.key if not self._is_inner else f"{self.slot.key}-{self._call.id.rpartition('.')[2]}"
        return self.driver.context(self._call.id, key, self)

    def _through_middleware(self) -> Awaitable[Any]:
        asked = self._call.arguments
        effect = self.tool.effect if self._is_inner else self.slot.plan.effect
        request = ToolRequest(
            self._call.id, self.tool.name, msgspec.to_builtins(asked), effect, self._context()
        )

        async def last(passed: ToolRequest) -> Any:
            if self._entered and self._is_write:
                raise ConfigError(
                    f"around_tool may call next only once for {self.tool.name}, which is a write."
                )
            if self.slot.approved and not self._is_inner:
                if passed.arguments != asked:
                    raise ConfigError(f"around_tool can't change the approved arguments of {self.tool.name}.")
            elif passed.arguments != asked or self._entered or passed is not request:
                self._validated = self.tool.validate(passed.arguments)
            return await self._invoke()

        return chain(self.driver.setup.around_tool, last)(request)

    async def _invoke(self) -> Any:
        self._entered = self._in_doubt = True  # until it is seen to end, since middleware may not wait
        tool = self.tool
        timeout_s = tool.timeout
        if timeout_s is None and not tool.delegates:
            timeout_s = self.driver.limits.tool_seconds
        try:
            value = await (
                self._work(may_use_caller=True) if timeout_s is None else self._work_within(timeout_s)
            )
        except BaseException as error:
            task = asyncio.current_task()
            is_cut = isinstance(error, asyncio.CancelledError) or bool(task and task.cancelling())
            self._in_doubt = is_cut or may_have_happened(error)
            raise
        self._succeeded, self._in_doubt = True, False
        return value

    async def _work(self, *, may_use_caller: bool) -> Any:
        tool, caller = self.tool, self.driver.session.caller
        context = self._context() if tool.wants_context else None
        if tool.is_async:
            return await tool.invoke(self._validated, context)
        if caller and may_use_caller and not tool.parallel:
            self.awaits_reader = True  # or it would see `ToolStarted` only after it had run the tool
            await self.driver.wait_for_reader()
            self.awaits_reader, self.on_callers_thread = False, True
            value = await caller.submit(lambda: self._block(context), is_write=self._is_write)
        else:
            value = await in_worker(lambda: self._block(context))
        return await value if inspect.isawaitable(value) else value

    def _block(self, context: Context[Any] | None) -> Any:
        value = self.tool.invoke(self._validated, context)
        # It is read here, since a value such as a cursor belongs to its thread.
        if self.driver.setup.around_tool or self._is_inner or inspect.isawaitable(value):
            return drain(value) if isinstance(value, Iterator) else value
        self._rendered = render(value)
        return value

    async def _work_within(self, timeout_s: float) -> Any:
        work = asyncio.create_task(self._contained_work())
        work.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await asyncio.wait([work], timeout=timeout_s)
            if work.done():
                return work.result()
        except asyncio.CancelledError:
            work.cancel()
            await asyncio.wait([work], timeout=_CLEAN_UP_S)
            raise
        self._overdue = work
        if self.tool.is_async:
            work.cancel()
            await asyncio.wait([work], timeout=_CLEAN_UP_S)
        raise OutcomeUnknown(f"{self.tool.name} timed out after {timeout_s:g} s.")

    async def _contained_work(self) -> Any:
        try:
            return await self._work(may_use_caller=False)
        except (SystemExit, KeyboardInterrupt) as error:  # Leaving a task, it would stop the event loop.
            if interrupt_behind(error):
                raise
            raise ToolError(describe_failure(error)) from error

    def _record_late(self, work: asyncio.Future[Any]) -> None:
        if work.cancelled():
            return
        error = work.exception()
        if error is None:
            self.driver.record(self._event(self._rendered or render(work.result()), "ok"))
        elif not may_have_happened(error):
            self.driver.record(self._event(render(describe_failure(error)), "error"))

    def _event(self, rendered: Rendered, outcome: Outcome) -> CallFinished:
        if (size := len(rendered.text)) > MOST_RESULT_CHARS:
            why = f"Its result has {size} characters; at most {MOST_RESULT_CHARS} are kept. Ask for less."
            if outcome == "ok":
                rendered, outcome = self._withheld(why) if self._has_written() else (render(why), "error")
            else:
                rendered = render(why)
        is_json = rendered.is_json and self.tool.final
        event = CallFinished(self.slot.index, rendered.text, outcome, rendered.images, is_json=is_json)
        return cut(event, self.driver.limits.result_chars, self.driver.state.first_handle)

    def offer(self, tools: Sequence[Tool[..., Any]]) -> list[str]:
        self.driver.record(Offered(tuple(tool.name for tool in tools)))
        return [self.driver.planner.wire_name(tool.name) for tool in tools]

    async def call_inner(self, tool: Tool[..., Any], arguments: dict[str, Any]) -> Any:
        driver, slot, started = self.driver, self.slot, time.monotonic()
        refusal = "The run's limit on tool calls is reached."
        if count_reached(driver.scopes):
            raise ToolError(refusal)
        self._inner_calls += 1
        number = self._inner_calls
        call = CallRecord(f"{slot.call.id}.{number}", tool.name, msgspec.to_builtins(arguments))
        outcome: Outcome
        if count_reached(driver.scopes, calls=1):  # Recorded, so that it stops the run.
            value, text, outcome = None, refusal, "skipped"
        else:
            try:
                inner = Invocation(driver, slot, tool, tool.validate(arguments), call)
            except ToolError as error:
                value, text, outcome = None, str(error), "error"
            else:
                driver.emit(ToolStarted(slot.step, call))
                with driver.tracing.call(slot, call) as span:
                    value, rendered, outcome = await inner._outcome()
                    span.finished(text := rendered.text, outcome)
        text = excerpt(text, driver.limits.result_chars or MOST_RESULT_CHARS, None)
        event = InnerCalled(slot.index, tool.name, call.arguments, text, outcome, time.monotonic() - started)
        driver.record(event)
        driver.emit(ToolFinished(slot.step, inner_record_of(slot, number, event)))
        if outcome != "ok":
            raise ToolError(text)
        return value
