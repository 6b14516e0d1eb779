"""What is known of a run at one point in its log. The rules that change it are in `_loop.py`."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from treadle.core._conversation import Conversation
from treadle.core._decisions import Decision
from treadle.core._events import WRITES, Attempted, CallFinished, Created, InnerCalled, Plan, Status, Stopped
from treadle.core._limits import Meter
from treadle.core._messages import Call, Message, ToolResult

# `cut` is a write that started and never finished. `halted` is a sub-agent that waits with its parent.
Phase = Literal["waiting", "running", "cut", "halted", "finished"]


class Slot(Struct, eq=False):
    """One call, from its arrival to its result. `late` is what was learnt after an unknown outcome."""

    index: int
    step: int
    call: Call
    plan: Plan
    phase: Phase = "waiting"
    starts: int = 0
    approved: bool = False
    key: str = ""
    pause: Pause | None = None
    result: CallFinished | None = None
    late: CallFinished | None = None
    child: State | None = None
    inner: list[InnerCalled] | None = None

    @property
    def signature(self) -> bytes:
        return msgspec.json.encode((self.plan.tool, self.call.arguments), order="sorted")

    @property
    def late_result(self) -> str | None:
        return self.late.text if self.late else None

    def as_line(self) -> str:
        """The call and its outcome, for a list that a model reads."""
        known = self.late or self.result
        arguments = msgspec.json.encode(self.call.arguments).decode()
        return f"- {self.plan.tool}({arguments[:200]}): {known.outcome if known else 'unknown'}"

    def writes(self) -> Iterator[Slot]:
        """The writes that this call began: itself, or those of its sub-agent."""
        if self.child:
            for slot in self.child.slots:
                yield from slot.writes()
        elif self.starts and self.plan.effect in WRITES:
            yield self


class Pause(Struct, eq=False):
    """A question about `slot`. It `shows` that call, or the earlier one whose unknown outcome holds it."""

    id: str
    reason: Literal["approval", "unknown"]
    slot: Slot
    shows: Slot
    decision: Decision | None = None

    @property
    def is_open(self) -> bool:
        return self.slot.pause is self

    def __reduce__(self) -> tuple[Any, ...]:
        # Its slot refers back to it, so pickle must make it before the slot and fill it in after.
        slots = {"slot": self.slot, "shows": self.shows}
        return Pause, (self.id, self.reason, None, None, self.decision), (None, slots)


class State(Struct, eq=False):
    created: Created
    instructions: str | None = None
    has_deps: bool = False
    queued: bool = False
    stopped: Stopped | None = None
    verdict: Stopped | None = None  # the stop that the last reply calls for

    conversation: Conversation = field(default_factory=Conversation)
    call_ids: set[str] = set()
    partial: str = ""
    answer: str | None = None  # the typed output in the last reply, as JSON
    dropped: str = ""  # the text of a last reply that was cut off or refused
    misses: int = 0  # replies in a row that were of no use

    slots: list[Slot] = []
    changers: list[Slot] = []  # those that aren't reads
    batch: list[Slot] = []  # the calls of the latest reply that had any
    unfinished: dict[int, Slot] = {}
    batch_begun: bool = False
    running: int = 0
    answers: dict[int, CallFinished] = {}  # results that are due without running anything
    final: Slot | None = None

    pauses: dict[str, Pause] = {}
    # A run and its sub-agents share these two, since they may share a tool.
    doubts: dict[str, list[Slot]] = {}  # by tool, the writes of unknown outcome that no one has looked into
    retry_keys: dict[bytes, str] = {}  # by signature, the idempotency keys of calls that failed

    last_round: Any = None
    streak: int = 0
    warned: bool = False

    stored: dict[int, ToolResult] = {}  # by handle
    first_handle: int = 1
    has_handles: bool = False
    offered: dict[str, None] = {}
    window: int | None = None
    anchor: Attempted | None = None  # the last request whose size is known in both bytes and tokens

    meter: Meter = field(default_factory=Meter)
    steps: int = 0
    seconds: float = 0.0
    last_at: float = 0.0

    @property
    def context(self) -> list[Message]:
        return self.conversation.context

    def status(self, *, owned: bool) -> Status:
        if self.stopped:
            return self.stopped.status
        return "running" if owned or self.queued else "interrupted"

    def key_for(self, slot: Slot) -> str:
        retried = self.retry_keys and self.retry_keys.get(slot.signature)
        return slot.key or retried or f"{self.created.nonce}-{slot.index}"

    def open_pauses(self) -> Iterator[Pause]:
        for slot in self.unfinished.values():
            if slot.pause:
                yield slot.pause
            if slot.child:
                yield from slot.child.open_pauses()

    def doubted(self, slot: Slot) -> list[Slot]:
        """The writes that a call began and that may or may not have happened."""
        return [w for w in slot.writes() if w.result is None or w in self.doubts.get(w.plan.tool, ())]
