"""Tickets, which tie a workflow to the journal.

A ticket names one stretch of one run, from the `Queued` that asks for work to the next `Stopped`. Each has
a workflow of its own, and a worker drives a run only while the ticket that it was sent is the current one.
So a delivery that is late, repeated or retried does nothing, and a resume never meets the last workflow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.core._errors import ConfigError
from treadle.core._events import Created, Event, Queued, Stopped
from treadle.journal._base import Journal
from treadle.runtime._runs import stamp, state_of
from treadle.tools._outcome import describe_failure

_CONFIG_ERROR = f"{ConfigError.__name__}: "


@dataclass(frozen=True)
class Ticket:
    """All that Temporal carries. `nonce` tells apart runs of the same id in different journals."""

    run_id: str
    nonce: str
    queued_at_us: int

    def workflow_id(self, queue: str) -> str:
        return f"treadle/{queue}/{self.run_id[:100]}/{self.nonce}-{self.queued_at_us}"


def nonce_of(events: Sequence[Event]) -> str | None:
    # Only a part, since the whole is the stem of the run's idempotency keys.
    return events[0].nonce[:12] if events and isinstance(events[0], Created) else None


def current_ticket(events: Sequence[Event], run_id: str) -> Ticket | None:
    """The ticket of a run that is queued. A worker's own `Queued`, as it hands the run on, keeps it."""
    first, nonce = None, nonce_of(events)
    for event in reversed(events):
        if isinstance(event, Stopped):
            break
        if isinstance(event, Queued):
            first = event
    return Ticket(run_id, nonce, round(first.at * 1e6)) if first and nonce else None


async def give_up(journal: Journal, ticket: Ticket, error: BaseException) -> None:
    """End the ticket's stretch as `failed`, unless it has ended. Raises `RunBusy` while it has an owner."""
    log = await journal.own(ticket.run_id)
    try:
        if current_ticket(log.events, ticket.run_id) == ticket:
            log.append(stamp(state_of(log.events, ticket.run_id), Stopped("failed", describe_failure(error))))
    finally:
        await log.close()


def raise_config_error(stop: Stopped | None) -> None:
    """Raise again the `ConfigError` that a worker met, if that is why the run stopped."""
    if stop and stop.status == "failed" and stop.reason and stop.reason.startswith(_CONFIG_ERROR):
        raise ConfigError(stop.reason.removeprefix(_CONFIG_ERROR))
