"""Exit statuses."""

from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    PAUSED = 3
    UNFINISHED = 4
    BUSY = 5
    CANCELLED = 130
    CLOSED_PIPE = 141


def exit_for(status: str) -> Exit:
    """The exit status for a run's status."""
    named = {"done": Exit.DONE, "failed": Exit.FAILED, "paused": Exit.PAUSED, "cancelled": Exit.CANCELLED}
    return named.get(status, Exit.UNFINISHED)


def exit_for_all(statuses: Iterable[str]) -> Exit:
    """The exit status for several runs: 0 only if all are done, and else the lowest of the others'."""
    return min((exit_for(status) for status in statuses if status != "done"), default=Exit.DONE)
