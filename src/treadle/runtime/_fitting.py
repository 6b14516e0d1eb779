"""Keeping a run inside its context window, in rare and large steps so that the prompt cache keeps paying."""

from treadle.core import _compaction as compaction
from treadle.core._events import Compacted
from treadle.core._exchange import Request
from treadle.core._messages import User
from treadle.runtime._sending import Overflow, size_of
lazy from treadle.runtime._asking import Asker
lazy from treadle.runtime._driver import Driver

_FULL = 0.8  # the share of the window at which a conversation is shortened
_TARGET = 0.45  # and what it is brought down to
# Loading the list of models takes half a second, and nearly all have more room than this. The vendor's
# overflow error reveals the others.
_LOOK_UP_FROM_TOKENS = 90_000
_MOST_LATEST_CHARS = 40_000


class Fitter:
    def __init__(self, driver: Driver, asker: Asker) -> None:
        self._driver, self._asker = driver, asker
        self._bytes_per_token = 3.5
        self._floor = 0.0  # Where shortening fell short of its target, don't try again at every step.

    def _size(self, request: Request | None = None) -> int:
        return size_of(self._asker.sender.prepare(request or self._asker.request()))

    def _room(self, size: int) -> float | None:
        """The bytes of request that the window holds, where that is known."""
        state, model = self._driver.state, self._asker.sender.model
        if anchor := state.anchor:
            self._bytes_per_token = min(5.0, max(1.0, anchor.size / anchor.tokens.input))
        is_large = size > _LOOK_UP_FROM_TOKENS * self._bytes_per_token
        window = model.context_tokens if is_large else model.given_context_tokens
        if window:
            window -= min(model.max_output_tokens or 0, window // 2)
        if state.window:
            window = min(window or state.window, state.window)
        return window * self._bytes_per_token if window else None

    def is_nearly_full(self, request: Request) -> bool:
        size = self._size(request)
        room = self._room(size)
        return room is not None and size > max(_FULL * room, self._floor)

    async def make_room(self, *, overflowed: bool = False) -> bool:
        """Shorten the conversation, and say whether it is now shorter."""
        state, before = self._driver.state, self._size()
        room = min(self._room(before) or before, before if overflowed else float("inf"))
        window = int(room / self._bytes_per_token) if overflowed else None
        target = int(_TARGET * room)

        self._shrink(compaction.shrink_old(state.context), window)
        if self._size() > target and compaction.latest_weight(state.context) > target * 1.25:
            self._shrink(
                compaction.shrink_latest(state.context, min(target // 2, _MOST_LATEST_CHARS)), window
            )
        while (size := self._size()) > target:
            must = overflowed and size >= before
            if not await self._summarise(target, 0 if must else target // 3, window) or self._size() >= size:
                break
        if overflowed and self._size() >= before:
            self._shrink(
                compaction.shrink_latest(state.context, compaction.latest_weight(state.context) // 4), window
            )
        after = self._size()
        self._floor = after + 0.1 * room
        return after < before

    def _shrink(self, shrunk: dict[str, str], window: int | None) -> None:
        if shrunk:
            self._driver.record(Compacted(shrunk, window=window))

    async def _summarise(self, room: int, least_chars: int, window: int | None) -> bool:
        state = self._driver.state
        covers, transcript = compaction.to_summarise(state.conversation, room)
        if not covers or compaction.old_weight(state.conversation) < least_chars:
            return False
        request = Request((User((transcript,)),), compaction.SUMMARY_INSTRUCTIONS)
        try:
            reply = await self._asker.ask(request, streams=False, can_shrink=True, is_plain=False)
            written = reply.message.text.strip() if reply.stop in ("end", "length") else ""
        except Overflow:
            written = ""
        # Without a summary, the transcript's start and end are better than nothing.
        summary = compaction.summary_text(written or transcript, state.changers, max(400, room // 6))
        self._driver.record(Compacted(summary=summary, covers=covers, window=window))
        return True
