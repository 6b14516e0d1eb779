"""Reading a response, streamed or plain, and judging whether it holds a whole reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from treadle.core._exchange import Declaration, Delta, Fault, Reply, Stop, Tokens
from treadle.core._messages import Assistant, Call, Native, clean_text
from treadle.wire._calls import quote
from treadle.wire._failures import TOOL_CALLING_FIX, failure
from treadle.wire._json import Json, parse_exactly, storable
from treadle.wire._sse import EventParser
from treadle.wire._text_calls import is_call_as_text

MAX_RESPONSE_BYTES = 128 * 2**20

# What reading JSON of the wrong shape raises. Catching these once spares a check at every field.
_MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError)
_CALL_AGAIN = "No tool ran. Make the call again through the tool-calling interface, or give your answer."
_BOM = b"\xef\xbb\xbf"
_parse_quickly = msgspec.json.Decoder().decode


class Reader(ABC):
    """Reads one response with status 200: `feed` it the bytes, then `finish`. Both raise only `Fault`.

    The first byte tells plain JSON from a stream, since servers don't always send what was asked for.
    """

    STOPS: ClassVar[Mapping[str, Stop]]
    OBJECT_ARGUMENTS: ClassVar[re.Pattern[bytes]]  # where these occur, the quick parser could hide a fault

    def __init__(self, origin: str, tools: Sequence[Declaration]) -> None:
        self.ended = False  # the stream's end marker has come
        self.progress = 0  # grows with each event that is more than a sign of life
        self.is_plain = False  # the response is one JSON body, so it gives no deltas
        self._origin = origin
        self._tools = tools
        self._deltas: list[Delta] = []
        self._events: EventParser | None = None
        self._body = bytearray()
        self._size = 0
        self._irregular = False  # some of the JSON needed the lenient parser

    @abstractmethod
    def _read_body(self, body: Json) -> None:
        """Take in a plain response."""

    @abstractmethod
    def _read_event(self, event: Json) -> None:
        """Take in one event of a stream, adding to `_deltas`."""

    @abstractmethod
    def _reply(self) -> Reply:
        """Put together what was taken in, through `_conclude`."""

    def feed(self, chunk: bytes) -> list[Delta]:
        self._size += len(chunk)
        if self._size > MAX_RESPONSE_BYTES:
            raise Fault(f"The response is over {MAX_RESPONSE_BYTES >> 20} MiB.", "fatal", billed=True)
        if self._events is None:
            self._body += chunk
            if self.is_plain or _BOM.startswith(self._body):
                return []
            self._body = self._body.removeprefix(_BOM).lstrip()
            self.is_plain = self._body.startswith((b"{", b"["))
            if self.is_plain or not self._body:
                return []
            self._events, chunk = EventParser(), bytes(self._body)
        deltas = self._deltas = []
        try:
            self._read_events(self._events.feed(chunk))
            if self._irregular:
                return [type(delta)(clean_text(delta.text)) for delta in deltas]
            "".join([delta.text for delta in deltas])  # the quickest check that each is text
        except _MISSHAPEN as error:
            raise _unreadable(error) from None
        return deltas

    def finish(self) -> Reply:
        try:
            if self._events is not None:
                self._read_events(self._events.close())
                if b'"error"' in self._events.stray:
                    raise failure(self._events.stray.decode(errors="replace"))
            elif self._body:
                self._read_plain(self._parse(self._body))
            return self._reply()
        except _MISSHAPEN as error:
            raise _unreadable(error) from None

    def _read_plain(self, body: Any) -> None:
        for item in body if isinstance(body, list) else (body,):  # Gemini may send a stream as one array
            if item.get("error") or item.get("object") == "error":
                raise failure(item)
            self._read_body(item)

    def _read_events(self, events: list[bytes]) -> None:
        needs_care = self.OBJECT_ARGUMENTS.search(b"".join(events))
        for data in events:
            if self.ended:
                return
            try:
                event = None if needs_care else _parse_quickly(data)
            except ValueError:
                event = None
            if type(event) is not dict and (event := self._event_with_care(data.strip())) is None:
                continue
            if event.get("error"):
                raise failure(event)
            self.progress += 1
            self._read_event(event)

    def _event_with_care(self, data: bytes) -> Any:
        """The object that `data` holds, or None where it is something else."""
        if data[:1] == b"{":
            return self._parse(data)
        if data.startswith(b"[") and b'"error"' in data:
            raise failure(data.decode(errors="replace"))
        self.ended = data == b"[DONE]"
        return None

    def _parse(self, data: bytes | bytearray) -> Any:
        if not self.OBJECT_ARGUMENTS.search(data):
            try:
                return _parse_quickly(data)
            except ValueError:
                pass
        self._irregular = True
        return parse_exactly(data.decode(errors="surrogateescape"))

    def _conclude(
        self, reason: str | None, text: str, calls: Sequence[Call], echo: Any, tokens: Tokens, why: str = ""
    ) -> Reply:
        """The reply, given the vendor's `reason` for ending, its data to `echo`, and its word on `why`."""
        if not reason:
            stray = self._events.stray if self._events else self._body
            began = f" It held: {quote(stray[:1000].decode(errors='replace'), 300)!r}" if stray else ""
            message = f"The response ended before the model said that it had finished.{began}"
            raise Fault(message, "passing", billed=True)
        text = clean_text(text)
        stop = self.STOPS.get(reason, "unusable")
        detail = feedback = ""
        if stop in ("unusable", "refusal"):
            detail = quote(f"The reply ended with the reason {reason!r}. {why}".strip())
            feedback = f"{detail} {_CALL_AGAIN}" if stop == "unusable" and reason in self.STOPS else ""
        elif calls and stop != "length":
            stop = "tool_calls"
        elif stop == "tool_calls":
            stop, detail = "unusable", "The reply announced tool calls, but held none."
            feedback = f"Your tool calls did not arrive. {_CALL_AGAIN}"
        elif stop == "end" and self._tools and is_call_as_text(text, self._tools):
            stop, detail = "unusable", f"The model wrote a tool call as text. {TOOL_CALLING_FIX}"
            feedback = f"You wrote a tool call as text. {_CALL_AGAIN}"
        if stop == "unusable":
            return Reply(Assistant(text), stop, tokens, detail, feedback)
        native = Native(self._origin, storable(echo) if self._irregular else echo) if echo else None
        return Reply(Assistant(text, tuple(calls), native), stop, tokens, detail)


def count(usage: Json | None, key: str) -> int:
    """A token count. One that is absent or senseless is 0: it is no reason to lose a reply."""
    value = usage.get(key) if isinstance(usage, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def _unreadable(error: Exception) -> Fault:
    message = f"The response is cut short, or not in this protocol's form ({quote(str(error))})."
    return Fault(message, "passing", billed=True)
