"""What a caller sees of a run. All of it is read from the log, and only when asked for."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from treadle.core._errors import Unfinished
from treadle.core._events import FINAL, CallFinished, InnerCalled, Status
from treadle.core._history import export, stand_in
from treadle.core._limits import Meter
from treadle.core._messages import Outcome
from treadle.core._state import Pause, Slot, State
from treadle.models._prices import listed_cost
lazy from treadle.journal._base import Journal
lazy from treadle.journal._memory import MemoryLog

# Rebuilds an output from its JSON, given the final tool that returned it, or None for a typed answer.
Restore = Callable[[str | None, str], Any]


class CallRecord(Struct, frozen=True):
    """A tool call. `result` is the text that the model was sent; it and `outcome` are None while it runs.

    Where a write's outcome was unknown and has since been learnt, `late_result` says what came of it.
    """

    id: str
    tool: str
    arguments: dict[str, Any]
    result: str | None = None
    outcome: Outcome | None = None
    late_result: str | None = None


class Pending(Struct, frozen=True):
    """A call that waits for a decision. `id` names this one pause."""

    id: str
    tool: str
    arguments: dict[str, Any]
    reason: Literal["approval", "unknown"]
    late_result: str | None = None


class Usage:
    """What vendors reported for a run and its sub-agents."""

    def __init__(self, meter: Meter) -> None:
        self.input_tokens = meter.input_tokens
        self.cached_tokens = meter.cached_tokens
        self.output_tokens = meter.output_tokens
        self._usd, self._unpriced = meter.usd, list(meter.unpriced)

    @cached_property
    def usd(self) -> float | None:
        """Dollars, or None where a model's price is unknown."""
        costs = [listed_cost(attempt.model, attempt.tokens, attempt.at) for attempt in self._unpriced]
        return None if None in costs else self._usd + sum(filter(None, costs))

    def as_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("input_tokens", "cached_tokens", "output_tokens", "usd")
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and self.as_dict() == other.as_dict()

    def __repr__(self) -> str:
        return f"Usage({', '.join(f'{name}={value}' for name, value in self.as_dict().items())})"


def record_of(slot: Slot, result: CallFinished | None) -> CallRecord:
    # Arguments are copied, here and below, because the originals are in the log.
    arguments = msgspec.to_builtins(slot.call.arguments)
    if result is None:
        return CallRecord(slot.call.id, slot.plan.tool, arguments)
    outcome = (slot.late or result).outcome
    return CallRecord(slot.call.id, slot.plan.tool, arguments, result.text, outcome, slot.late_result)


def inner_record_of(slot: Slot, number: int, call: InnerCalled) -> CallRecord:
    return CallRecord(
        f"{slot.call.id}.{number}", call.tool, msgspec.to_builtins(call.arguments), call.text, call.outcome
    )


def pending_of(pause: Pause) -> Pending:
    shown = pause.shows
    arguments = msgspec.to_builtins(shown.call.arguments)
    return Pending(pause.id, shown.plan.tool, arguments, pause.reason, shown.late_result)


def answer_of(state: State) -> str:
    """The whole text of the answer of a run that is done."""
    if state.final and state.final.result and not state.final.plan.is_answer:
        return state.final.result.full or state.final.result.text
    return state.answer or state.partial


class Result[Output]:
    """A run as it stood when it stopped, or when it was read."""

    def __init__(
        self,
        state: State,
        run_id: str,
        store: Journal | MemoryLog | None,
        restore: Restore | None = None,
        *,
        owned: bool = False,
    ) -> None:
        self.run_id = run_id
        self.status: Status = state.status(owned=owned)
        self.reason = state.stopped.reason if state.stopped else None
        self.partial = state.partial
        self.steps = state.steps
        self._state, self._store, self._restore = state, store, restore

    @property
    def text(self) -> str:
        """The answer. Raises `Unfinished` unless the run is done."""
        if self.status != "done":
            why = f" ({self.reason})" if self.reason else ""
            raise Unfinished(
                f"Run {self.run_id} has no answer: its status is {self.status}{why}. Check result.status "
                "first; result.partial has the last reply's text.",
                self,
            )
        return answer_of(self._state)

    @cached_property
    def output(self) -> Output:
        """The typed answer, a final tool's value, or else the text. Raises `Unfinished` unless done."""
        text, final = self.text, self._state.final
        by_tool = final if final and not final.plan.is_answer else None
        is_json = by_tool.result and by_tool.result.is_json if by_tool else self._state.answer is not None
        if not is_json:
            return cast(Output, text)
        value = (
            self._restore(by_tool.plan.tool if by_tool else None, text)
            if self._restore
            else msgspec.json.decode(text)
        )
        return cast(Output, value)

    @cached_property
    def pending(self) -> list[Pending]:
        return [] if self.status in FINAL else [pending_of(pause) for pause in self._state.open_pauses()]

    @cached_property
    def calls(self) -> list[CallRecord]:
        """Every call in the model's order, but those that a paused or running run has yet to answer."""
        return list(self._calls())

    def _calls(self) -> Iterator[CallRecord]:
        for slot in self._state.slots:
            is_to_come = self.status == "running" or (self.status == "paused" and slot.phase != "cut")
            if slot.plan.is_answer or (is_to_come and not slot.result):
                continue
            yield record_of(slot, stand_in(self._state, slot))
            for number, call in enumerate(slot.inner or (), 1):
                yield inner_record_of(slot, number, call)

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation as plain JSON, to store or to pass as `history`."""
        return export(self._state, self.status, self.run_id)

    @cached_property
    def usage(self) -> Usage:
        return Usage(self._state.meter)

    def __getstate__(self) -> dict[str, Any]:
        output = {"output": self.output} if self.status == "done" else {}
        return {**vars(self), **output, "_store": None, "_restore": None}

    def __repr__(self) -> str:
        detail = f"text={self.text[:80]!r}" if self.status == "done" else f"reason={self.reason!r}"
        return f"Result(status={self.status!r}, {detail}, steps={self.steps}, run_id={self.run_id!r})"
