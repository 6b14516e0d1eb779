"""The rules of a run: `apply` folds an event into the state, and `decide` says what comes next.

Neither does I/O, reads a clock or rescans the conversation. Resuming is `replay`, then the usual loop.

1. A write is started at most once for each decision that allows it. Found started and unfinished by a new
   owner, it is `cut`, and only `Approve(again=True)` makes it wait for its turn again.
2. After a write with an unknown outcome, no call of that tool starts, in the run or its sub-agents, until
   someone has decided.
3. Every call gets exactly one result, and results enter the conversation together, in the model's order.
4. `done` follows only a whole reply with text and no calls, or a final tool's success.
5. Only a reply that ended normally has calls to run.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from treadle.core import _notices as notices
from treadle.core._conversation import Conversation
from treadle.core._decisions import Approve, Decision, Deny, Settle
from treadle.core._errors import JournalError
from treadle.core._events import (
    FINAL,
    WRITES,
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
    Plan,
    Queued,
    Replanned,
    Replied,
    Reserved,
    Stopped,
    Warned,
)
from treadle.core._limits import Scope, count_reached
from treadle.core._messages import Assistant, Message, Results, ToolResult, User
from treadle.core._state import Pause, Slot, State

MOST_MISSES = 4


class AskModel(Struct):
    """Get the model's next reply."""


class StartCalls(Struct):
    slots: list[Slot]


class Consult(Struct):
    """Put an approval to the `approve=` function."""

    pause: Pause


class AwaitCalls(Struct):
    """Wait until a running call has news."""


Action = AskModel | StartCalls | Consult | AwaitCalls | Asked | CallFinished | Warned | Stopped


def decide(state: State, scopes: Sequence[Scope], consulted: Container[str] | None = None) -> Action:
    """The next thing to do, or the next event to record.

    `consulted` holds the pauses that `approve=` has left open, and is None where there is no such function.
    """
    if state.verdict:
        return structs.replace(state.verdict)
    limits = scopes[0].limits
    if limits.seconds is not None and state.seconds >= limits.seconds:
        return Stopped("limit", "seconds")
    if state.unfinished:
        return _decide_calls(state, scopes, consulted)
    if limits.repeats is not None and state.warned and state.streak >= limits.repeats:
        return Stopped("limit", "repeats")
    if stop := count_reached(scopes, steps=1):
        return stop
    if limits.repeats is not None and not state.warned and state.streak >= max(2, limits.repeats - 1):
        return Warned(notices.repeating(state.streak))
    return AskModel()


def _decide_calls(state: State, scopes: Sequence[Scope], consulted: Container[str] | None) -> Action:
    if not state.batch_begun and (stop := count_reached(scopes)):
        return stop
    if state.answers:
        return next(iter(state.answers.values()))
    if action := _next_in_turn(state, consulted):
        return action
    if state.running:
        return AwaitCalls()
    for slot in state.unfinished.values():  # Nothing can move, so raise every question at once.
        if question := _question(state, slot, consulted):
            return question
    if pause := next(state.open_pauses(), None):
        return Stopped("paused", pause.reason)
    halted = next(
        slot.child.stopped for slot in state.unfinished.values() if slot.child and slot.child.stopped
    )
    return Stopped("limit", halted.reason, outer=halted.outer - 1)


def _next_in_turn(state: State, consulted: Container[str] | None) -> Action | None:
    ready: list[Slot] = []
    for position, slot in enumerate(state.unfinished.values()):
        if position and not slot.plan.parallel:
            break
        if slot.phase == "waiting" and slot.pause is None and _obstacle(state, slot) is None:
            ready.append(slot)
        elif question := _question(state, slot, consulted):
            return StartCalls(ready) if ready else question
        if not slot.plan.parallel:
            break
    return StartCalls(ready) if ready else None


def _obstacle(state: State, slot: Slot) -> Literal["approval", "unknown"] | None:
    if slot.phase == "cut":
        return "unknown"
    if slot.phase != "waiting" or slot.child:
        return None
    if slot.plan.tool in state.doubts:
        return "unknown"
    return "approval" if slot.plan.effect == "destructive" and not slot.approved else None


def _question(state: State, slot: Slot, consulted: Container[str] | None) -> Asked | Consult | None:
    if pause := slot.pause:
        may_consult = pause.reason == "approval" and consulted is not None and pause.id not in consulted
        return Consult(pause) if may_consult else None
    reason = _obstacle(state, slot)
    if reason is None:
        return None
    if reason == "unknown" and slot.phase != "cut":
        doubt = state.doubts[slot.plan.tool][0]
        if any(other.pause and other.pause.shows is doubt for other in state.unfinished.values()):
            return None  # One answer about the earlier call serves all the calls that it holds.
    return Asked(slot.index, f"p{len(state.pauses) + 1}-{state.created.nonce[:8]}", reason)


def replay(events: Iterable[Event]) -> State:
    created, *rest = events
    if not isinstance(created, Created):
        raise JournalError(f"A run's log must begin with Created, not {type(created).__name__}.")
    state = begin(created)
    for event in rest:
        apply(state, event)
    return state


def begin(created: Created) -> State:
    state = State(created, conversation=Conversation.of([*created.history.messages, created.prompt]))
    for message in created.history.messages:
        if isinstance(message, Results):
            state.stored.update((result.handle, result) for result in message.results)
        elif isinstance(message, Assistant):
            _inherit_calls(state, message)
    state.first_handle = max(state.stored, default=0) + 1
    state.has_handles = bool(state.conversation.archive) or any(r.full for r in state.stored.values())
    return state


def _inherit_calls(state: State, message: Assistant) -> None:
    for call in message.calls:
        state.call_ids.add(call.id)
        if failure := state.created.history.failures.get(call.id):
            slot = Slot(-1, 0, call, Plan(failure.tool, "write"), "finished", key=failure.key)
            state.retry_keys[slot.signature] = failure.key
            for tool in failure.holds:
                state.doubts.setdefault(tool, []).append(slot)


def apply(state: State, event: Event) -> None:
    """Fold `event` into `state`, in place."""
    rule = _RULES.get(type(event))
    if rule is None or (state.stopped and state.stopped.status in FINAL):
        raise _misfit(event, f"the run is {state.status(owned=True)}")
    rule(state, event)
    state.meter.count(event)
    if _ends_work(state, event):
        state.seconds += max(0.0, event.at - state.last_at)
    state.last_at = event.at


def _ends_work(state: State, event: Event) -> bool:
    """Whether the time before this event was spent working, and not dead, queued or waiting for a person."""
    if type(event) is Delegated:
        return _ends_work(state, event.event)
    if type(event) is Stopped:
        return event.reason == "seconds" or not (event.status == "abandoned" or any(state.open_pauses()))
    return type(event) not in (Opened, Queued, Asked, Decided)


def _misfit(event: Event, why: str) -> JournalError:
    return JournalError(f"The run's log is damaged: {type(event).__name__} can't come where {why}.")


def _say(state: State, message: Message) -> None:
    state.context.append(message)


def _queued(state: State, event: Queued) -> None:
    _release_calls(state)
    state.queued, state.stopped = True, None


def _opened(state: State, event: Opened) -> None:
    _release_calls(state)
    if state.instructions is None:
        state.instructions = event.instructions or ""
    state.has_deps |= event.has_deps
    state.stopped, state.misses, state.dropped = None, 0, ""
    if state.verdict and state.verdict.status not in FINAL:
        state.verdict = None


def _stopped(state: State, event: Stopped) -> None:
    _release_calls(state)
    state.stopped, state.queued = event, False


def _release_calls(state: State) -> None:
    """No one is running the unfinished calls any more."""
    state.running = 0
    for slot in state.unfinished.values():
        if slot.phase in ("running", "halted"):
            # A sub-agent's own log says which of its writes were cut.
            slot.phase = "cut" if slot.plan.effect in WRITES and not slot.child else "waiting"


def _attempted(state: State, event: Attempted) -> None:
    if event.error is None:
        state.steps += 1
        if event.size and event.tokens.input:
            state.anchor = event


def _replied(state: State, event: Replied) -> None:
    if state.unfinished:
        raise _misfit(event, "calls are unanswered")
    message = event.message
    state.steps += not event.sent
    state.partial, state.answer = message.text, event.answer
    if event.stop == "length":
        state.dropped = message.text
        state.verdict = event.capped_by or Stopped("truncated", "the reply hit the output cap")
    elif event.stop == "refusal":
        state.dropped = message.text
        state.verdict = Stopped("refused", event.detail or "the model refused")
    elif event.stop != "unusable" and message.calls:
        _open_batch(state, event)
    elif event.stop == "pause":
        _say(state, message)
    elif event.stop == "end" and message.text.strip():
        _say(state, message)
        state.verdict = Stopped("done")
    else:
        _miss(state, event)


def _miss(state: State, event: Replied) -> None:
    if event.feedback:
        if event.message.text.strip():
            _say(state, Assistant(event.message.text))
        _say(state, User((event.feedback,), "note"))
    elif state.misses and isinstance(state.context[-1], Results):
        _say(state, User((notices.EMPTY_REPLY,), "note"))  # The same request has now failed twice.
    _count_miss(state, event.detail or "The reply was empty.")


def _count_miss(state: State, cause: str) -> None:
    state.misses += 1
    if state.misses >= MOST_MISSES:
        state.verdict = Stopped("failed", f"The model gave no usable reply in {state.misses} tries. {cause}")


def _open_batch(state: State, event: Replied) -> None:
    _say(state, event.message)
    state.batch, state.batch_begun = [], False
    for call, plan in zip(event.message.calls, event.plans, strict=True):
        slot = Slot(len(state.slots), state.steps, call, plan)
        state.call_ids.add(call.id)
        state.slots.append(slot)
        state.batch.append(slot)
        if plan.effect != "read":
            state.changers.append(slot)
        state.unfinished[slot.index] = slot
        if plan.fault:
            state.answers[slot.index] = CallFinished(slot.index, plan.fault, "error")
        elif plan.is_answer:
            state.answers[slot.index] = CallFinished(slot.index, notices.ANSWER_RECEIVED)


def _replanned(state: State, event: Replanned) -> None:
    slot = state.slots[event.call]
    became_write = slot.plan.effect not in WRITES and event.plan.effect in WRITES
    if slot.plan.effect == "read" != event.plan.effect:
        state.changers.append(slot)
    slot.plan = event.plan
    if became_write and slot.starts and not slot.child:
        slot.phase = "cut"
    elif event.plan.fault:
        _answer(state, slot, CallFinished(slot.index, event.plan.fault, "error"))


def _call_started(state: State, event: CallStarted) -> None:
    slot = state.slots[event.call]
    if slot.phase != "waiting":
        raise _misfit(event, f"call {event.call} is {slot.phase}")
    slot.key = state.key_for(slot)
    if state.retry_keys:
        state.retry_keys.pop(slot.signature, None)
    slot.phase, slot.inner = "running", None
    slot.starts += 1
    state.running += 1
    state.batch_begun = True


def _call_withdrawn(state: State, event: CallWithdrawn) -> None:
    slot = state.slots[event.call]
    slot.phase = "waiting"
    slot.starts -= 1
    state.running -= 1


def _call_finished(state: State, event: CallFinished) -> None:
    slot = state.slots[event.call]
    if slot.phase == "finished":
        slot.late = event
        return
    was_decided = state.answers.pop(event.call, None) is not None
    if slot.starts and event.outcome != "ok":
        state.retry_keys[slot.signature] = slot.key
    if event.outcome == "unknown" and not was_decided:
        cut_short = [write for write in slot.writes() if slot.child and write.result is None]
        for doubt in (slot, *cut_short):
            state.doubts.setdefault(doubt.plan.tool, []).append(doubt)
    state.running -= slot.phase == "running"
    slot.phase, slot.result, slot.pause = "finished", event, None
    del state.unfinished[event.call]
    if not state.unfinished:
        _close_batch(state)


def result_of(state: State, slot: Slot, event: CallFinished) -> ToolResult:
    handle = state.first_handle + slot.index
    return ToolResult(
        slot.call.id, slot.call.name, event.text, event.outcome, event.images, event.full, handle
    )


def _close_batch(state: State) -> None:
    results, this_round = [], []
    for slot in state.batch:
        assert slot.result
        result = result_of(state, slot, slot.result)
        results.append(result)
        state.stored[result.handle] = result
        state.has_handles |= result.full is not None
        seen = (result.full or result.text, result.images) if slot.plan.effect == "read" else None
        this_round.append((slot.plan.tool, slot.call.arguments, seen))
        if slot.plan.final and result.outcome == "ok" and not state.final:
            state.final = slot
    _say(state, Results(tuple(results)))
    _count_repeats(state, this_round)
    if state.final and state.final.plan.is_answer and any(result.outcome != "ok" for result in results):
        state.final = None
        _say(state, User((notices.ANSWER_TOO_SOON,), "note"))
    if state.final:
        state.verdict = Stopped("done")
    elif all(slot.plan.is_answer for slot in state.batch):
        _count_miss(state, results[0].text)
    else:
        state.misses = 0


def _count_repeats(state: State, this_round: list[Any]) -> None:
    last = state.last_round
    same = this_round == last or (
        last is not None and 1 < len(last) == len(this_round) and all(call in last for call in this_round)
        and all(call in this_round for call in last)
    )  # fmt: skip
    state.streak = state.streak + 1 if same else 1
    state.warned &= same
    state.last_round = this_round


def _warned(state: State, event: Warned) -> None:
    state.warned = True
    _say(state, User((event.text,), "note"))


def _inner_called(state: State, event: InnerCalled) -> None:
    slot = state.slots[event.call]
    slot.inner = slot.inner or []
    slot.inner.append(event)


def _asked(state: State, event: Asked) -> None:
    slot = state.slots[event.call]
    is_held = event.reason == "unknown" and slot.phase != "cut"
    shows = state.doubts[slot.plan.tool][0] if is_held else slot
    slot.pause = state.pauses[event.pause] = Pause(event.pause, event.reason, slot, shows)


def _decided(state: State, event: Decided) -> None:
    pause, decision = state.pauses[event.pause], event.decision
    pause.decision = decision
    if not pause.is_open:
        return  # An earlier decision has skipped its call.
    slot = pause.slot
    slot.pause = None
    if pause.shows is not slot:
        _resolve_doubt(state, pause.shows, slot, decision)
    elif isinstance(decision, Approve):
        slot.phase, slot.approved = "waiting", True
    elif isinstance(decision, Settle):
        _answer(state, slot, _settled(slot, decision))
    elif slot.phase == "cut":
        _answer(state, slot, CallFinished(slot.index, notices.not_run_again(decision.reason), "unknown"))
    else:
        _answer(state, slot, CallFinished(slot.index, notices.denied(decision.reason), "skipped"))


def _resolve_doubt(state: State, earlier: Slot, held: Slot, decision: Decision) -> None:
    tool, resolved = held.plan.tool, {earlier, *earlier.writes()}
    for name, doubts in list(state.doubts.items()):
        doubts[:] = [doubt for doubt in doubts if doubt not in resolved]
        if not doubts:
            del state.doubts[name]
    if isinstance(decision, Approve):
        # The pause showed the earlier arguments, so other ones still need an approval of their own.
        held.approved |= held.signature == earlier.signature
        return
    if isinstance(decision, Deny):
        text = notices.held_and_denied(tool, decision.reason)
    else:
        earlier.late = _settled(earlier, decision)
        text = notices.held_and_settled(tool, earlier.call.id, earlier.late.text)
        state.retry_keys.pop(earlier.signature, None)
    # The model made all of these without knowing what happened, and any of them may be the repeat.
    for slot in state.unfinished.values():
        if slot.plan.tool == tool and not slot.starts and slot.index not in state.answers:
            _answer(state, slot, CallFinished(slot.index, text, "skipped"))


def _settled(slot: Slot, decision: Settle) -> CallFinished:
    if isinstance(decision.result, str):
        return CallFinished(slot.index, decision.result)
    return CallFinished(slot.index, msgspec.json.encode(decision.result).decode(), is_json=True)


def _answer(state: State, slot: Slot, result: CallFinished) -> None:
    slot.pause = None
    state.answers[slot.index] = result


def _compacted(state: State, event: Compacted) -> None:
    state.conversation.shrink(event.shrunk)
    if event.summary:
        state.conversation.summarise(User((event.summary,), "summary"), event.covers)
    state.window = event.window or state.window
    state.has_handles, state.anchor = True, None


def _delegated(state: State, event: Delegated) -> None:
    slot, inner = state.slots[event.call], event.event
    if isinstance(inner, Created):
        slot.child = begin(inner)
        slot.child.doubts, slot.child.retry_keys = state.doubts, state.retry_keys
        return
    assert slot.child
    apply(slot.child, inner)
    if isinstance(inner, Stopped) and halts_parent(inner) and slot.phase == "running":
        slot.phase = "halted"
        state.running -= 1


def halts_parent(stop: Stopped) -> bool:
    """Whether a sub-agent that stopped like this keeps its call open, to go on when its parent does."""
    return stop.status == "paused" or stop.outer > 0


_RULES: dict[type, Callable[[State, Any], None]] = {
    Queued: _queued,
    Opened: _opened,
    Reserved: lambda state, event: None,
    Attempted: _attempted,
    Replied: _replied,
    Replanned: _replanned,
    Warned: _warned,
    CallStarted: _call_started,
    CallWithdrawn: _call_withdrawn,
    CallFinished: _call_finished,
    InnerCalled: _inner_called,
    Offered: lambda state, event: state.offered.update(dict.fromkeys(event.tools)),
    Asked: _asked,
    Decided: _decided,
    Compacted: _compacted,
    Delegated: _delegated,
    Stopped: _stopped,
}
