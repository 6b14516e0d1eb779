"""What the driver needs from a place that keeps runs."""

from collections.abc import Callable
from typing import Protocol

from treadle.core._events import Event


class Log(Protocol):
    """One run's events, in the hands of its only owner."""

    @property
    def events(self) -> list[Event]:
        """What was stored when the run was taken. Empty for an id that is new."""

    def append(self, event: Event) -> None:
        """Queue an event. It is stored, in order, by the next `flush` or `close`."""

    async def flush(self, *, sync: bool = False) -> None:
        """Store all that is queued, so that it outlives the process and, with `sync`, a power cut.

        Tasks may call it at once, and cancelling one loses nothing. Raises `JournalError` where it can't
        store, and `RunBusy` where the run has passed to another owner.
        """

    def on_lost(self, callback: Callable[[], None]) -> None:
        """Have `callback` called, from any thread, if the run is taken away from this owner."""

    async def close(self) -> None:
        """Flush, then free the run, even where flushing fails or the caller is cancelled."""


class Journal(Protocol):
    """Runs by id. One journal serves any number of threads and event loops."""

    async def own(self, run_id: str, *, force: bool = False) -> Log:
        """Take a run, known or new, or raise `RunBusy`. A new one leaves no trace until it has an event.

        With `force`, a journal that can fence an owner off takes the run from it.
        """

    async def read(self, run_id: str) -> tuple[list[Event], bool]:
        """A run's events, none if it is unknown, and whether it has an owner. Never disturbs an owner."""

    async def run_ids(self) -> list[str]:
        """Every run's id, newest first."""

    async def delete(self, run_id: str) -> bool:
        """Remove a run for good, and say whether there was one. Raises `RunBusy` while it has an owner."""
