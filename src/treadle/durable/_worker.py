"""The worker's side: an activity that takes a run from the journal and gives it to the driver.

The journal's lease, and not Temporal, says who owns a run. So an attempt that Temporal has given up for
dead, because Temporal was down or the event loop was blocked, carries on while it has the lease, and the
next attempt waits behind it.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from treadle.core._errors import ConfigError, JournalError, ModelError, RunBusy, TreadleError
from treadle.core._events import CallFinished, Delegated, Event, Opened, Queued, Replied
from treadle.durable._options import check_queue, shared_journal
from treadle.durable._tickets import Ticket, current_ticket, give_up, nonce_of
from treadle.durable._workflow import ACTIVITY, SILENCE, UNKNOWN_RUN, RunWorkflow
from treadle.journal._base import Journal, Log
from treadle.runtime._agent import Agent
from treadle.runtime._batch import check_concurrency
from treadle.runtime._runs import carry_on
from treadle.runtime._session import Session
from treadle.runtime._setup import Setup

CONCURRENCY = 100
DRAIN_S = 20.0  # for a write in flight; it fits in the 30 s that Kubernetes allows
_MOST_DEATHS = 10
_HEARTBEAT = SILENCE / 2
_OUTAGE_PAUSE = timedelta(seconds=2)

logger = logging.getLogger("treadle")


def journal_of(agent: Agent[Any]) -> Journal:
    if not isinstance(agent, Agent):
        raise ConfigError(f"A worker serves an Agent, not {type(agent).__name__}.")
    return shared_journal(agent._setup.journal, "A worker's Agent")


def activities(agent: Agent[Any]) -> list[Callable[[Ticket], Coroutine[Any, Any, None]]]:
    """The activities that serve `agent`, to register beside `RunWorkflow`. A queue serves one agent."""
    journal, setup = journal_of(agent), agent._setup
    for model in setup.models:
        _ = model.price  # The list of prices takes half a second to load, which no run should wait for.

    @activity.defn(name=ACTIVITY)
    async def drive(ticket: Ticket) -> None:
        await _Attempt(setup, journal, ticket).supervise()

    return [drive]


def worker(agent: Agent[Any], client: Client, queue: str, *, concurrency: int = CONCURRENCY) -> Worker:
    """A Temporal worker for `agent`, set up for quick takeovers, that drives `concurrency` runs at most."""
    check_queue(queue)
    check_concurrency(concurrency)
    return Worker(
        client,
        task_queue=queue,
        workflows=[RunWorkflow],
        activities=activities(agent),
        max_concurrent_activities=concurrency,
        max_heartbeat_throttle_interval=_HEARTBEAT,
        # Should this worker freeze, it has few polls open, and no workflow is tied to it.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        max_cached_workflows=0,
        max_concurrent_workflow_tasks=4,  # More would time out here, waiting their turn, on a busy machine.
    )


class _Attempt:
    def __init__(self, setup: Setup, journal: Journal, ticket: Ticket) -> None:
        self._setup, self._journal, self._ticket = setup, journal, ticket
        self._session = Session(hands_on=True)
        self._is_owner = False
        self._work = asyncio.create_task(self._take_up())

    async def supervise(self) -> None:
        """Return once the ticket's stretch has stopped. Any failure but `UNKNOWN_RUN` is tried again."""
        drain, is_written_off = asyncio.create_task(self._hand_on_at_shutdown()), False
        while not self._work.done():
            try:
                await asyncio.wait([self._work], timeout=_HEARTBEAT.total_seconds() / 2)
            except asyncio.CancelledError:
                why = activity.cancellation_details()
                is_written_off = bool(why and (why.timed_out or why.not_found))
                if not (is_written_off and self._is_owner):
                    self._hand_on()
            if not (self._work.done() or is_written_off):  # A server that is behind needs no more of them.
                activity.heartbeat()
        drain.cancel()
        try:
            self._work.result()
        except asyncio.CancelledError, RunBusy:
            raise ApplicationError(
                "The run was handed on.", category=ApplicationErrorCategory.BENIGN
            ) from None
        except JournalError as error:
            logger.warning("Run %r is put back in the queue. %s", self._ticket.run_id, error)
            raise ApplicationError(
                str(error), category=ApplicationErrorCategory.BENIGN, next_retry_delay=_OUTAGE_PAUSE
            ) from None

    async def _hand_on_at_shutdown(self) -> None:
        await activity.wait_for_worker_shutdown()
        self._hand_on()

    def _hand_on(self) -> None:
        if not self._work.cancelling():  # A second cancellation would cut the grace short.
            self._session.grace_s = DRAIN_S
            self._work.cancel()

    async def _take_up(self) -> None:
        ticket, session = self._ticket, self._session
        log = await self._wait_for_lease()
        if current_ticket(log.events, ticket.run_id) != ticket:
            await log.close()
            if nonce_of(log.events) != ticket.nonce:
                raise ApplicationError(
                    f"This worker's journal has no run {ticket.run_id!r}.",
                    type=UNKNOWN_RUN,
                    non_retryable=True,
                )
            return
        session.run_id, session.log, self._is_owner = ticket.run_id, log, True
        try:
            await self._drive(log)
        except RunBusy, JournalError:
            raise
        except ModelError:
            pass  # It is in the journal, where the client finds it.
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self._work.cancelling():
                raise
            logger.error("Run %r failed.", ticket.run_id, exc_info=error)
            await give_up(self._journal, ticket, error)  # Another worker would fare no better.

    async def _wait_for_lease(self) -> Log:
        """Its holder is a client that is still queuing the run, or an earlier attempt, dead or alive."""
        delay_s = 0.005
        while True:
            try:
                return await self._journal.own(self._ticket.run_id)
            except RunBusy:
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, 0.25)

    async def _drive(self, log: Log) -> None:
        if _deaths_without_progress(log.events) >= _MOST_DEATHS:
            await log.close()
            raise TreadleError(
                f"{_MOST_DEATHS} workers in a row died at the same point of this run. Look for a tool that "
                "crashes its process and give it isolate=True, then resume the run."
            )
        await carry_on(self._setup, self._session, self._journal)


def _deaths_without_progress(events: Sequence[Event]) -> int:
    deaths = 0
    for event in reversed(events):
        deaths += isinstance(event, Opened)
        inner = event
        while isinstance(inner, Delegated):
            inner = inner.event
        if isinstance(inner, Queued | Replied | CallFinished):
            break
    return deaths
