"""What an edge hands to the driver."""

from dataclasses import dataclass, field
from typing import Any

from treadle.core._events import Event
from treadle.journal._base import Log
from treadle.runtime._blocking import GRACE_S, Caller
from treadle.runtime._stream import Feed
from treadle.runtime._traffic import Traffic


@dataclass(slots=True)
class Session:
    """One ownership of a run, shared with its sub-agents.

    With `hands_on`, the owner is a worker. A cancellation or an outage of the journal then leaves the run
    queued for another instead of ending it, and dollars are stored, for readers that have no model.
    """

    deps: Any = None
    feed: Feed | None = None
    caller: Caller | None = None
    traffic: Traffic = field(default_factory=Traffic)
    hands_on: bool = False
    grace_s: float = GRACE_S
    run_id: str = field(init=False)
    log: Log = field(init=False)
    unsaved: list[Event] = field(default_factory=list)

    def hand_to_log(self) -> None:
        for event in self.unsaved:
            self.log.append(event)
        self.unsaved.clear()
