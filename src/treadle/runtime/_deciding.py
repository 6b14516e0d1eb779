"""Checking a person's decisions against the pauses of a run."""

from collections.abc import Iterator, Mapping

from treadle.core._decisions import Approve, Decision, Deny, Settle
from treadle.core._errors import ConfigError
from treadle.core._events import FINAL, Decided, Delegated, Event
from treadle.core._messages import clean_text
from treadle.core._state import Pause, State
from treadle.tools._outcome import as_json


def storable(decision: object, must_be: str) -> Decision:
    match decision:
        case Approve():
            return Approve(decision.again is True)
        case Deny():
            return Deny(clean_text(str(decision.reason or "")))
        case Settle():
            return Settle(as_json(decision.result))
    raise ConfigError(f"{must_be} Approve(), Deny(reason) or Settle(result), not {decision!r}.")


def events_for(state: State, decisions: Mapping[str, Decision] | None) -> list[Event]:
    """The events for the decisions that are new. One bad decision refuses them all."""
    if not decisions:
        return []
    if not isinstance(decisions, Mapping):
        raise ConfigError("decisions must map pause ids to decisions: {result.pending[0].id: Approve()}.")
    pauses = {pause.id: (path, pause) for path, pause in _pauses(state, ())}
    events: list[Event] = []
    for pause_id, given in decisions.items():
        decision = storable(given, f"The decision for {pause_id!r} must be")
        if pause_id not in pauses:
            pending = ", ".join(pause.id for pause in state.open_pauses()) or "none"
            raise ConfigError(
                f"{pause_id!r} is no pause of this run. Use an id from result.pending: {pending}."
            )
        path, pause = pauses[pause_id]
        if _is_news(pause, decision) and state.status(owned=True) not in FINAL:
            event: Event = Decided(pause_id, decision)
            for call in reversed(path):
                event = Delegated(call, event)
            events.append(event)
    return events


def _pauses(state: State, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Pause]]:
    yield from ((path, pause) for pause in state.pauses.values())
    for slot in state.slots:
        if slot.child:
            yield from _pauses(slot.child, (*path, slot.index))


def _is_news(pause: Pause, decision: Decision) -> bool:
    stored = pause.decision
    if stored is None:
        return pause.is_open and not (pause.reason == "unknown" and decision == Approve())
    if type(stored) is not type(decision) or (isinstance(stored, Settle) and stored != decision):
        raise ConfigError(
            f"Pause {pause.id} was already answered with {stored!r}, which {decision!r} contradicts."
        )
    return False
