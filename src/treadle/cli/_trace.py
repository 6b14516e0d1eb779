"""Following a run as it goes."""

import json
from collections.abc import Callable
from typing import Any

from treadle.cli._terminal import say
from treadle.core._errors import ModelError
from treadle.runtime._result import CallRecord, Pending, Result
from treadle.runtime._stream import Retrying, StreamEvent, SyncStream, ToolFinished

Follower = Callable[[SyncStream[Any]], Result[Any]]

MOST_CHARS = 300


def call_text(call: CallRecord | Pending, most_chars: int | None = None) -> str:
    return f"{cut(call.tool, most_chars)}({cut(json.dumps(call.arguments, ensure_ascii=False), most_chars)})"


def cut(text: str, most_chars: int | None) -> str:
    if most_chars is None or len(text) <= most_chars:
        return text
    return f"{text[:most_chars]}... ({len(text) - most_chars:,} more characters)"


def trace_line(event: StreamEvent[Any]) -> str | None:
    match event:
        case ToolFinished(step, call):
            outcome = "" if call.outcome == "ok" else f"{call.outcome}: "
            result = cut(call.result or "", MOST_CHARS)
            return f"[step {step}] {call_text(call, MOST_CHARS)} -> {outcome}{result}"
        case Retrying(error, delay):
            return f"[retry in {delay:.1f} s] {cut(error, MOST_CHARS)}"
    return None


def trace(event: StreamEvent[Any]) -> None:
    if line := trace_line(event):
        say(line)


def follow(stream: SyncStream[Any], watch: Callable[[StreamEvent[Any]], None] = trace) -> Result[Any]:
    """Take a stream to its end. A run that failed, or that Ctrl-C stopped, is a result like any other."""
    try:
        with stream:
            for event in stream:
                watch(event)
    except ModelError as error:
        return error.result
    except KeyboardInterrupt:
        if stream.result is None or stream.result.status == "interrupted":  # It had not begun.
            raise
    assert stream.result
    return stream.result
