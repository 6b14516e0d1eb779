"""The order and trimmings of a turn that a vendor wants back whole, without a second copy of its content.

Its slots are `["text", length, extras]`, `["call", None, extras]` or `["opaque", None, block]`.
Text and calls stay on the message, where the runtime and middleware may change them.
"""

from collections.abc import Iterator
from typing import Any

from treadle.core._messages import Assistant, Call, clean_text
from treadle.wire._json import Json

Slot = list[Any]


class Layout:
    """Takes a turn apart, block by block."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.calls: list[Call] = []
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def add_text(self, text: str, extras: Json) -> None:
        if text or extras:
            self._texts.append(clean_text(text))
            self.slots.append(["text", len(self._texts[-1]), extras])

    def add_call(self, call: Call, extras: Json) -> None:
        self.calls.append(call)
        self.slots.append(["call", None, extras])

    def add_opaque(self, block: Json) -> None:
        self.slots.append(["opaque", None, block])

    def echo(self) -> list[Slot] | None:
        """The slots, or None where the message alone says it all: perhaps a text, and then calls."""
        for position, (kind, _, extras) in enumerate(self.slots):
            if extras or (position and kind == "text"):
                return self.slots
        return None


def weave(message: Assistant, slots: list[Slot] | None) -> Iterator[tuple[str | Call | None, Json]]:
    """The turn's blocks in order: each a text, a call or None (opaque), with what goes beside it."""
    slots = slots or []
    calls = iter(message.calls)
    fits = sum(length or 0 for _, length, _ in slots) == len(message.text)
    unplaced = "" if fits else message.text  # a text that was changed goes whole, in the first place for one
    start = 0
    for kind, length, extras in slots:
        if kind == "opaque":
            yield None, extras
        elif kind == "text" and fits:
            yield message.text[start : start + length], extras
            start += length
        elif unplaced:
            yield unplaced, {}
            unplaced = ""
        if kind == "call" and (call := next(calls, None)):
            yield call, extras
    if unplaced:
        yield unplaced, {}
    for call in calls:
        yield call, {}


def rest_of(block: Json, *taken: str) -> Json:
    """The block's other fields, as far as they say anything."""
    return {key: value for key, value in block.items() if value and key not in taken}
