"""`RemoteAgent`: it puts prompts and decisions in the journal, tells Temporal, and reads back the result."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeForm, overload

import msgspec
lazy from temporalio.client import Client, WorkflowHandle

from treadle.core._errors import ConfigError, JournalError, RunBusy
from treadle.core._events import Created, Event, Queued, Stopped
from treadle.core._state import State
from treadle.durable._options import check_queue, shared_journal
from treadle.durable._temporal import Temporal
from treadle.durable._tickets import Ticket, current_ticket, give_up, raise_config_error
from treadle.journal import open_journal
from treadle.runtime import _runs as runs
from treadle.runtime._agent import Decisions, Messages
from treadle.runtime._batch import prompts_of, run_all
from treadle.runtime._blocking import wait_for
from treadle.runtime._result import Result
from treadle.runtime._runs import Prompt
from treadle.runtime._setup import output_type
from treadle.tools._outcome import ToolError

_CONCURRENCY = 100
_TURN_S = 10.0  # longer than a dead holder's lease lasts
_FIRST_LOOK_S = 2.0
_LONGEST_LOOK_S = 15.0
_OUTAGE_S = 300.0


@dataclass(slots=True)
class _Order:
    """A run as the client left it, with its log's `length`. Without a `ticket`, it gives workers no work."""

    run_id: str
    state: State
    length: int
    ticket: Ticket | None = None
    handle: WorkflowHandle[Any, None] | None = None


class RemoteAgent[Output]:
    """The agent that the workers on `queue` serve, with the `Result`s and errors of an `Agent`.

    A run belongs to the workers. Cancelling a call only stops the wait, and `abandon` stops the run.

    Args:
        queue: The name that the workers were given.
        temporal: Temporal's `HOST:PORT`, or a connected `temporalio.client.Client`.
        journal: The `postgresql://` URL of the workers' journal.
        output: The type of `result.output`, as the workers' agent has it.
    """

    @overload
    def __init__(
        self: RemoteAgent[str], queue: str, *, temporal: str | Client, journal: str, output: None = None
    ) -> None: ...
    @overload
    def __init__(
        self, queue: str, *, temporal: str | Client, journal: str, output: TypeForm[Output]
    ) -> None: ...
    def __init__(self, queue: str, *, temporal: str | Client, journal: str, output: Any = None) -> None:
        check_queue(queue)
        self._queue = queue
        self._temporal = Temporal(temporal)
        self._journal = shared_journal(journal and open_journal(journal), "RemoteAgent")
        self._output = output_type(output)

    async def start(self, prompt: Prompt, *, run_id: str | None = None, history: Messages = ()) -> str:
        """Queue a run and return its id, without waiting for a worker."""
        return (await self._order(run_id, runs.creation(prompt, history), None)).run_id

    def start_sync(self, prompt: Prompt, *, run_id: str | None = None, history: Messages = ()) -> str:
        return wait_for(lambda _: self.start(prompt, run_id=run_id, history=history))

    async def run(
        self, prompt: Prompt, *, run_id: str | None = None, history: Messages = ()
    ) -> Result[Output]:
        """Queue a run and wait until it stops. A known `run_id` goes on with that run, or waits for it."""
        return await self._run(runs.creation(prompt, history), run_id)

    def run_sync(
        self, prompt: Prompt, *, run_id: str | None = None, history: Messages = ()
    ) -> Result[Output]:
        return wait_for(lambda _: self.run(prompt, run_id=run_id, history=history))

    async def resume(self, run: Result[Any] | str, decisions: Decisions = None) -> Result[Output]:
        """Store `decisions`, queue the run again and wait until it stops. For a queued run, just wait."""
        return await self._result_of(await self._order(_id_of(run), None, decisions))

    def resume_sync(self, run: Result[Any] | str, decisions: Decisions = None) -> Result[Output]:
        return wait_for(lambda _: self.resume(run, decisions))

    async def run_many(
        self, prompts: Iterable[Prompt], *, concurrency: int = _CONCURRENCY
    ) -> list[Result[Output]]:
        """A run for each prompt, `concurrency` in the queue at a time, with results in their order."""
        creations = [runs.creation(prompt, ()) for prompt in prompts_of(prompts)]
        return await run_all(creations, self._run, concurrency)

    def run_many_sync(
        self, prompts: Iterable[Prompt], *, concurrency: int = _CONCURRENCY
    ) -> list[Result[Output]]:
        return wait_for(lambda _: self.run_many(prompts, concurrency=concurrency))

    async def get(self, run_id: Result[Any] | str) -> Result[Output]:
        """Read a run. One that waits for a worker is `running`."""
        return await runs.get(self._journal, _id_of(run_id), self._restore)

    def get_sync(self, run_id: Result[Any] | str) -> Result[Output]:
        return wait_for(lambda _: self.get(run_id))

    async def abandon(self, run: Result[Any] | str) -> Result[Output]:
        """End a run for good, taking it from its worker if it has one."""
        return await runs.abandon(self._journal, _id_of(run), self._restore)

    def abandon_sync(self, run: Result[Any] | str) -> Result[Output]:
        return wait_for(lambda _: self.abandon(run))

    def __repr__(self) -> str:
        return f"RemoteAgent({self._queue!r})"

    async def _run(self, created: Created, run_id: str | None = None) -> Result[Output]:
        return await self._result_of(await self._order(run_id, created, None))

    async def _order(self, run_id: str | None, created: Created | None, decisions: Decisions) -> _Order:
        run_id = runs.new_run_id() if run_id is None else _id_of(run_id)
        deadline = time.monotonic() + _TURN_S
        while True:
            try:
                return await self._order_as_owner(run_id, created, decisions)
            except RunBusy:
                events, _ = await self._journal.read(run_id)
                order, news = _plan(events, run_id, created, decisions)
                if not news:
                    return await self._dispatch(order)
                # Whoever holds a run that is new or has stopped is only queuing or leaving it.
                if (events and not isinstance(events[-1], Stopped | Queued)) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.05)

    async def _order_as_owner(self, run_id: str, created: Created | None, decisions: Decisions) -> _Order:
        log = await self._journal.own(run_id)
        try:
            order, news = _plan(log.events, run_id, created, decisions)
            # Temporal first, while the lease holds workers back. Should we die in between, a workflow finds
            # nothing to do; the other way round, a run would be queued for ever.
            await self._dispatch(order)
            for event in news:
                log.append(event)
        finally:
            await log.close()
        return order

    async def _dispatch(self, order: _Order) -> _Order:
        if order.ticket:
            order.handle = await self._temporal.dispatch(order.ticket, self._queue)
        return order

    async def _result_of(self, order: _Order) -> Result[Output]:
        try:
            await self._wait(order)
        except asyncio.CancelledError as error:
            error.result = self._result(order)  # type: ignore[attr-defined]
            raise
        raise_config_error(order.state.stopped)
        return runs.conclude(self._result(order))

    def _result(self, order: _Order) -> Result[Output]:
        return Result(order.state, order.run_id, self._journal, self._restore)

    async def _wait(self, order: _Order) -> None:
        """Temporal says when to read the journal. It can't know of an `abandon`, so we also look unasked."""
        if not (order.ticket and order.handle):
            return
        closed = asyncio.create_task(self._temporal.follow(order.ticket, self._queue, order.handle))
        look_s = _FIRST_LOOK_S
        try:
            while True:
                await asyncio.wait([closed], timeout=look_s)
                look_s = min(1.5 * look_s, _LONGEST_LOOK_S)
                was_closed = closed.done()
                order.state = runs.state_of(await self._read_stretch(order), order.run_id)
                if order.state.stopped:
                    return
                if was_closed:
                    await self._fail(order.ticket, closed.exception())
        finally:
            closed.cancel()
            closed.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _fail(self, ticket: Ticket, error: BaseException | None) -> None:
        """The workflow is over and the run is still queued, so no worker has seen what we see."""
        error = error or ConfigError(
            f"A worker on the queue {self._queue!r} holds another version of run {ticket.run_id!r}. Check "
            "that its journal is this one, and not a copy. Then resume the run."
        )
        with contextlib.suppress(RunBusy):
            await give_up(self._journal, ticket, error)
        raise error

    async def _read_stretch(self, order: _Order) -> list[Event]:
        """The log up to the stop that answers this order, since another client may have resumed the run."""
        deadline = time.monotonic() + _OUTAGE_S
        while True:
            try:
                events, _ = await self._journal.read(order.run_id)
                break
            except JournalError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(1)
        stops = (n for n in range(order.length, len(events)) if isinstance(events[n], Stopped))
        return events[: next(stops, len(events)) + 1]

    def _restore(self, tool_name: str | None, text: str) -> Any:
        try:
            return self._output.restore(text) if self._output else msgspec.json.decode(text)
        except ToolError as error:
            if tool_name:  # A final tool's value needn't be of the agent's output type.
                return msgspec.json.decode(text)
            raise ConfigError(f"output= isn't the type that the workers' agent has. {error}") from None


def _id_of(run: Result[Any] | str) -> str:
    run_id = run.run_id if isinstance(run, Result) else run
    runs.check_run_id(run_id)
    return run_id


def _plan(
    events: list[Event], run_id: str, created: Created | None, decisions: Decisions
) -> tuple[_Order, list[Event]]:
    """What to ask of the workers, and the events to store for it."""
    state, news = runs.take_up(events, run_id, created, decisions)
    is_resume = created is None
    may_unpause = bool(news) or (is_resume and not decisions)  # The workers' agent may have approve=.
    if runs.has_work(state, run_id, None, is_resume=is_resume, may_unpause=may_unpause) and not state.queued:
        news.append(runs.stamp(state, Queued()))
    log = events + news
    return _Order(run_id, state, len(log), current_ticket(log, run_id)), news
