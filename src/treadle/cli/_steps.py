"""A run as a person reads it: steps, each with its attempts, calls and notes. Both viewers draw this.

Times are on the run's working clock, in seconds from its start. That clock stands still while the run is
paused or dead, so that a night's wait for an approval doesn't squash the rest of a timeline.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from treadle.cli._figures import duration
from treadle.core._decisions import Approve, Deny
from treadle.core._events import (
    FINAL,
    Asked,
    Attempted,
    CallFinished,
    CallStarted,
    CallWithdrawn,
    Compacted,
    Created,
    Decided,
    Delegated,
    Event,
    InnerCalled,
    Offered,
    Opened,
    Queued,
    Replanned,
    Replied,
    Stopped,
    Warned,
)
from treadle.core._exchange import Tokens
from treadle.core._loop import apply, begin
from treadle.core._messages import Image
from treadle.core._state import Slot, State
from treadle.models._prices import listed_cost
from treadle.runtime._result import answer_of


class Span(Struct):
    start: float
    end: float


class Attempt(Struct):
    """One request to a model. It has an `error`, or else was billed `tokens` and `usd` (None if unknown)."""

    model: str
    span: Span
    tokens: Tokens
    usd: float | None
    error: str | None
    retry_in_s: float | None

    @property
    def fate(self) -> str:
        return (
            "failed"
            if self.retry_in_s is None
            else f"failed, and was retried after {duration(self.retry_in_s)}"
        )


class Decision(Struct):
    """A pause of a call. `answer` is None until someone gives one, `waited_s` later."""

    id: str
    reason: Literal["approval", "unknown"]
    asked_at: float
    answer: Literal["approved", "approved again", "denied", "settled"] | None = None
    detail: str = ""
    waited_s: float = 0.0

    @property
    def story(self) -> str:
        question = "Needed approval" if self.reason == "approval" else "Held for an unknown outcome"
        answer = f"{self.answer} after {duration(self.waited_s)}" if self.answer else "no decision"
        return f"{question} ({self.id}): {answer}."


class Note(Struct):
    """Something that the loop did or met between replies."""

    kind: Literal["resumed", "compacted", "warned", "offered", "feedback"]
    text: str
    detail: str = ""


class Call(Struct):
    """`state` is the outcome or, until there is one, `waiting`, `pending`, `running` or `interrupted`.

    It has a span for each start. `result` is what the model was sent, and `full` all of it where that was
    cut. `inner` holds the calls that its program made, and `agent` the run of its sub-agent.
    """

    id: str
    tool: str
    arguments: dict[str, Any]
    effect: str = "read"
    state: str = "waiting"
    spans: list[Span] = []
    decisions: list[Decision] = []
    result: str | None = None
    full: str | None = None
    late_result: str | None = None
    images: tuple[Image, ...] = ()
    inner: list[Call] = []
    agent: Run | None = None

    @property
    def seconds(self) -> float:
        return sum(span.end - span.start for span in self.spans)


class Step(Struct):
    """The requests for one reply, that reply, and what came of it. `stop` is None if none came."""

    number: int
    attempts: list[Attempt] = []
    text: str = ""
    stop: str | None = None
    detail: str = ""
    calls: list[Call] = []
    notes: list[Note] = []

    @property
    def model(self) -> str:
        return self.attempts[-1].model if self.attempts else "middleware"

    @property
    def tokens(self) -> Tokens:
        each = [attempt.tokens for attempt in self.attempts]
        return Tokens(*(sum(getattr(tokens, name) for tokens in each) for name in Tokens.__struct_fields__))

    @property
    def usd(self) -> float | None:
        costs = [attempt.usd for attempt in self.attempts]
        return None if None in costs else sum(filter(None, costs))

    @property
    def seconds(self) -> float:
        return sum(attempt.span.end - attempt.span.start for attempt in self.attempts)

    @property
    def retries(self) -> int:
        return sum(attempt.error is not None for attempt in self.attempts[:-1])

    @property
    def state(self) -> str:
        """What is amiss with the reply, or else `ok`."""
        words = {None: "no reply", "length": "cut off", "refusal": "refused", "unusable": "unusable"}
        if self.stop is None and self.attempts[-1].error is not None:
            return "failed" if self.attempts[-1].retry_in_s is None else "no reply"
        return words.get(self.stop, "ok" if self.text.strip() or self.calls else "empty")


class Run(Struct):
    """`notes` are those from before the first step."""

    prompt: str
    started_at: float
    images: tuple[Image, ...] = ()
    earlier_messages: int = 0
    instructions: str = ""
    status: str = "running"
    reason: str | None = None
    answer: str | None = None
    seconds: float = 0.0
    notes: list[Note] = []
    steps: list[Step] = []

    def all_steps(self) -> Iterator[Step]:
        """Its own, and its sub-agents'."""
        for step in self.steps:
            yield step
            for call in step.calls:
                yield from call.agent.all_steps() if call.agent else ()


def view_of(events: Sequence[Event], *, owned: bool, now: float) -> Run:
    """The run in `events`, a log that has been checked. Calls that are still running last until `now`."""
    created = events[0]
    assert isinstance(created, Created)
    state = begin(created)
    reader = _Reader(created, state)
    for event in events[1:]:
        apply(state, event)
        reader.read(event, state.seconds)
    is_live = owned and not state.stopped
    reader.close(state.seconds + is_live * max(0.0, now - state.last_at), state.status(owned=owned), is_live)
    return reader.run


class _Reader:
    """Builds the view of one run, from each event after it has been applied to `state`."""

    def __init__(self, created: Created, state: State) -> None:
        images = tuple(part for part in created.prompt.parts if isinstance(part, Image))
        self.run = Run(created.prompt.text, created.at, images, len(created.history.messages))
        self._state = state
        self._calls: list[Call] = []
        self._running: dict[int, Span] = {}
        self._children: dict[int, _Reader] = {}
        self._decisions: dict[str, Decision] = {}
        self._clock, self._last_at = 0.0, created.at
        self._open_step: Step | None = None
        self._stop: Stopped | None = None
        self._has_begun = False

    def read(self, event: Event, clock: float) -> None:
        match event:
            case Opened() | Queued() | Stopped():
                self._change_hands(event, clock)
            case Attempted():
                self._attempted(event, clock)
            case Replied():
                self._replied(event)
            case Compacted():
                self._compacted(event)
            case Warned():
                self._note(Note("warned", "The model was told that it is repeating itself.", event.text))
            case Offered():
                self._note(
                    Note("offered", f"Offered from the catalog: {', '.join(event.tools) or 'nothing'}")
                )
            case Asked() | Decided():
                self._paused(event)
            case _:
                self._read_call(event, clock)
        self._clock, self._last_at = clock, event.at

    def _step(self) -> Step:
        if self._open_step is None:
            self._open_step = Step(0)
            self.run.steps.append(self._open_step)
        return self._open_step

    def _note(self, note: Note) -> None:
        (self.run.steps[-1] if self.run.steps else self.run).notes.append(note)

    def _attempted(self, event: Attempted, clock: float) -> None:
        has_failed = event.error is not None
        usd = 0.0 if has_failed else event.usd
        if usd is None:
            usd = listed_cost(event.model, event.tokens, event.at)
        step, span = self._step(), Span(max(0.0, clock - event.seconds), clock)
        step.number = self._state.steps + has_failed
        step.attempts.append(Attempt(event.model, span, event.tokens, usd, event.error, event.retry_in_s))

    def _replied(self, event: Replied) -> None:
        step = self._step()
        step.number, self._open_step = self._state.steps, None
        step.text, step.stop, step.detail = event.message.text, event.stop, event.detail
        for index, call in enumerate(event.message.calls):
            if event.plans:
                plan = event.plans[index]
                self._calls.append(Call(call.id, plan.tool, call.arguments, plan.effect))
            step.calls.append(
                self._calls[-1] if event.plans else Call(call.id, call.name, call.arguments, state="skipped")
            )
        if event.feedback:
            self._note(Note("feedback", "The model was told how to do better.", event.feedback))

    def _compacted(self, event: Compacted) -> None:
        if not event.summary:
            self._note(Note("compacted", f"To fit the context, results were shortened: {len(event.shrunk)}."))
            return
        if step := self._open_step:  # Its requests were for this summary.
            step.text, step.stop, self._open_step = event.summary, "summary", None
        text = f"To fit the context, a summary replaced the first {event.covers} messages."
        self._note(Note("compacted", text, event.summary))

    def _paused(self, event: Asked | Decided) -> None:
        if isinstance(event, Asked):
            self._decisions[event.pause] = Decision(event.pause, event.reason, event.at)
            self._calls[event.call].decisions.append(self._decisions[event.pause])
            return
        decision, given = self._decisions[event.pause], event.decision
        decision.waited_s = max(0.0, event.at - decision.asked_at)
        if isinstance(given, Approve):
            decision.answer = "approved again" if given.again else "approved"
        elif isinstance(given, Deny):
            decision.answer, decision.detail = "denied", given.reason
        else:
            decision.answer, decision.detail = "settled", given.result

    def _read_call(self, event: Event, clock: float) -> None:
        match event:
            case Replanned():
                self._calls[event.call].effect = event.plan.effect
            case CallStarted():
                self._running[event.call] = Span(clock, clock)
                self._calls[event.call].spans.append(self._running[event.call])
            case CallWithdrawn():
                del self._running[event.call], self._calls[event.call].spans[-1]
            case CallFinished() if self._calls[event.call].result is None:
                call = self._calls[event.call]
                call.state, call.result, call.full = event.outcome, event.text, event.full
                call.images = event.images
                if span := self._running.pop(event.call, None):
                    span.end = clock
            case InnerCalled():
                call = self._calls[event.call]
                inner = Call(
                    f"{call.id}.{len(call.inner) + 1}", event.tool, event.arguments, result=event.text
                )
                inner.state, inner.spans = event.outcome, [Span(max(0.0, clock - event.seconds), clock)]
                call.inner.append(inner)
            case Delegated():
                self._delegated(event, clock)

    def _delegated(self, event: Delegated, clock: float) -> None:
        if isinstance(event.event, Created):
            state = self._state.slots[event.call].child
            assert state
            self._children[event.call] = _Reader(event.event, state)
            self._calls[event.call].agent = self._children[event.call].run
        else:
            self._children[event.call].read(event.event, clock)

    def _change_hands(self, event: Opened | Queued | Stopped, clock: float) -> None:
        for span in self._running.values():
            span.end = clock if isinstance(event, Stopped) else self._clock
        self._running.clear()
        if isinstance(event, Stopped):
            self._stop, self._open_step = event, None
        elif isinstance(event, Opened):
            if self._has_begun:
                stop, self._open_step = self._stop, None
                why = ": ".join(filter(None, (stop.status, stop.reason))) if stop else "interrupted"
                idle_s = event.at - (stop.at if stop else self._last_at)
                self._note(Note("resumed", f"Resumed {duration(idle_s)} after it stopped ({why})."))
            self._has_begun, self._stop = True, None

    def close(self, clock: float, status: str, is_live: bool) -> None:
        """Fill in what only the end of the log tells."""
        run, state = self.run, self._state
        run.status, run.reason = status, state.stopped.reason if state.stopped else None
        run.instructions = "\n\n".join(filter(None, (state.instructions, *state.created.history.system)))
        run.answer = answer_of(state) if status == "done" else None
        run.seconds = clock if is_live and self._running else state.seconds
        for span in self._running.values():
            span.end = clock
        for call, slot in zip(self._calls, state.slots, strict=True):
            call.late_result = slot.late_result
            if slot.late:
                call.state = slot.late.outcome
            elif slot.result is None:
                call.state = _state_of(slot, status, is_live)
        for child in self._children.values():
            child.close(clock, child._state.status(owned=is_live), is_live and not child._state.stopped)


def _state_of(slot: Slot, status: str, is_live: bool) -> str:
    if status in FINAL:
        return "unknown" if any(slot.writes()) else "interrupted" if slot.starts else "skipped"
    if slot.pause or (slot.child and any(slot.child.open_pauses())):
        return "pending"
    if slot.phase == "running" and is_live:
        return "running"
    if slot.phase in ("running", "cut") and any(slot.writes()):
        return "unknown"
    return "interrupted" if slot.starts else "waiting"
