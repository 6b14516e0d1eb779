"""A conversation as plain JSON, both ways: OpenAI's chat messages, with keys of ours beside theirs."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from treadle.core import _notices as notices
from treadle.core._errors import ConfigError
from treadle.core._events import FINAL, WRITES, CallFinished, Failure, History, Status
from treadle.core._loop import result_of
from treadle.core._messages import (
    Assistant,
    Call,
    Image,
    Message,
    Native,
    Outcome,
    Results,
    ToolResult,
    User,
    clean_text,
    with_unique_ids,
)
from treadle.core._state import Slot, State


class _Url(Struct):
    url: str


class _Part(Struct):
    type: str
    text: str | None = None
    image_url: _Url | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Entry(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    # The rest are ours.
    kind: Literal["prompt", "note", "summary"] = "prompt"
    native: Native | None = None
    outcome: Outcome = "ok"
    full: str | None = None
    handle: int = 0
    failure: Failure | None = None
    unfinished_run: str | None = None


def stand_in(state: State, slot: Slot) -> CallFinished:
    """The result of a call or, where it has none, what can be said in its place."""
    if known := slot.result or state.answers.get(slot.index):
        return known
    if not slot.starts:
        return CallFinished(slot.index, notices.NOT_RUN, "skipped")
    if any(slot.writes()):
        return CallFinished(slot.index, notices.INTERRUPTED_WRITE, "unknown")
    return CallFinished(slot.index, notices.INTERRUPTED, "error")


def export(state: State, status: Status, run_id: str) -> list[dict[str, Any]]:
    """The conversation with a result for every call, marked if it is unsafe to go on beside the run."""
    messages = state.conversation.whole()
    if state.unfinished:
        messages.append(Results(tuple(result_of(state, slot, stand_in(state, slot)) for slot in state.batch)))
    elif state.dropped.strip():
        messages.append(Assistant(state.dropped))
    failures = _failures(state)
    entries = [{"role": "system", "content": text} for text in state.created.history.system]
    exported: list[dict[str, Any]] = [*entries, *(e for m in messages for e in _export(m, failures))]
    if status not in FINAL and _may_yet_write(state, status):
        exported[-1]["unfinished_run"] = run_id
    return exported


def _may_yet_write(state: State, status: Status) -> bool:
    return any(
        slot.pause
        or (slot.child and _may_yet_write(slot.child, status))
        or (
            slot.plan.effect in WRITES and not slot.child and (slot.phase == "waiting" or status == "running")
        )
        for slot in state.unfinished.values()
        if slot.index not in state.answers
    )


def _failures(state: State) -> dict[str, Failure]:
    """The calls whose idempotency key a repeat must reuse, or whose unknown outcome holds tools."""
    inherited = state.created.history.failures
    live_keys = {*state.retry_keys.values(), *(slot.key for slot in state.unfinished.values())}
    failures = {call_id: Failure(f.tool, f.key) for call_id, f in inherited.items() if f.key in live_keys}
    holds: dict[Slot, set[str]] = {}
    for tool, doubts in state.doubts.items():
        for doubt in doubts:
            holds.setdefault(doubt, set()).add(tool)
    heirs = [slot for slot in holds if slot.index < 0]
    for slot in (*heirs, *(slot for slot in state.changers if slot.starts)):
        held = holds.get(slot, set()) | {w.plan.tool for w in slot.writes() if w in holds}
        if slot.index in state.unfinished and slot.index not in state.answers and any(slot.writes()):
            held |= {slot.plan.tool, *(write.plan.tool for write in state.doubted(slot))}
        if held or slot.key in live_keys:
            failures[slot.call.id] = Failure(slot.plan.tool, slot.key, tuple(sorted(held)))
    return failures


def _export(message: Message, failures: Mapping[str, Failure]) -> Iterator[dict[str, Any]]:
    if isinstance(message, User):
        kind = message.kind if message.kind != "prompt" else None
        yield {"role": "user", "content": _content(message.parts), **_present(kind=kind)}
    elif isinstance(message, Assistant):
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()},
            }
            for call in message.calls
        ]
        yield {
            "role": "assistant",
            "content": message.text,
            **_present(tool_calls=calls, native=message.native),
        }
    else:
        for result in message.results:
            extras = _present(
                outcome=result.outcome != "ok" and result.outcome,
                full=result.full,
                handle=result.full is not None and result.handle,
                failure=failures.get(result.call_id),
            )
            content = _content((result.text, *result.images))
            yield {"role": "tool", "tool_call_id": result.call_id, "content": content, **extras}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: msgspec.to_builtins(value) for name, value in fields.items() if value}


def _content(parts: tuple[str | Image, ...]) -> str | list[dict[str, Any]]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image_url",
            "image_url": {"url": f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"},
        }
        for part in parts
    ]


def parse(history: Iterable[Any]) -> History:
    """Read messages of ours or of OpenAI's into a conversation that any vendor accepts."""
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise ConfigError("history must be a list of messages, such as result.messages.")
    reader = _Reader()
    for position, item in enumerate(history):
        try:
            reader.add(msgspec.convert(item, _Entry, from_attributes=True))
        except ValueError as error:
            raise ConfigError(
                f"history[{position}] can't be used: {error}. Pass result.messages or OpenAI-style dicts."
            ) from None
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.system: list[str] = []
        self.failures: dict[str, Failure] = {}
        self.call_ids: set[str] = set()
        # By the id in the input, which may be missing or repeated: the calls that still lack a result.
        self.awaited: dict[str, list[Call]] = {}
        self.results: dict[str, ToolResult] = {}

    def add(self, entry: _Entry) -> None:
        if entry.unfinished_run:
            raise ConfigError(
                f"This history is of run {entry.unfinished_run}, which is paused or still has a write to "
                "start, so going on beside it could do that write twice. Resume or abandon that run first, "
                "and use the messages of the Result that you get."
            )
        parts = _parts(entry.content)
        text = "\n".join(part for part in parts if isinstance(part, str))
        if entry.role == "tool":
            self._add_result(entry, text, tuple(part for part in parts if isinstance(part, Image)))
        elif entry.role in ("system", "developer"):
            self.system.append(text)
        else:
            self._close_calls()
            if entry.role == "assistant":
                self._add_assistant(entry, text)
            elif any(isinstance(part, Image) or part.strip() for part in parts):
                self.messages.append(User(parts, entry.kind))

    def _add_assistant(self, entry: _Entry, text: str) -> None:
        given = [Call(c.id or "", c.function.name, _arguments(c.function)) for c in entry.tool_calls or ()]
        calls = with_unique_ids(given, self.call_ids)
        for before, call in zip(given, calls, strict=True):
            self.call_ids.add(call.id)
            self.awaited.setdefault(before.id, []).append(call)
            self.results[call.id] = ToolResult(call.id, call.name, notices.NOT_RUN, "skipped")
        if text.strip() or calls or entry.native:
            self.messages.append(Assistant(text, calls, entry.native))

    def _add_result(self, entry: _Entry, text: str, images: tuple[Image, ...]) -> None:
        calls = self.awaited.get(entry.tool_call_id or "")
        if not calls:
            raise ValueError(
                f"it answers {entry.tool_call_id!r}, which is no open call of the message before"
            )
        call = calls.pop(0)
        self.results[call.id] = ToolResult(
            call.id, call.name, text, entry.outcome, images, entry.full, entry.handle
        )
        if entry.failure:
            self.failures[call.id] = entry.failure

    def _close_calls(self) -> None:
        if self.results:
            self.messages.append(Results(tuple(self.results.values())))
        self.awaited, self.results = {}, {}

    def finish(self) -> History:
        self._close_calls()
        return History(tuple(_with_handles(self.messages)), tuple(self.system), self.failures)


def _with_handles(messages: list[Message]) -> Iterator[Message]:
    """Number the results in order, keeping the handles that the model has been shown."""
    shown = {r.handle for m in messages if isinstance(m, Results) for r in m.results}
    free = (handle for handle in range(1, 1 << 62) if handle not in shown)
    for message in messages:
        if isinstance(message, Results):
            yield Results(
                tuple(r if r.handle else structs.replace(r, handle=next(free)) for r in message.results)
            )
        else:
            yield message


def _arguments(function: _Function) -> dict[str, Any]:
    if not isinstance(function.arguments, str):
        return function.arguments or {}
    try:
        return msgspec.json.decode(function.arguments, type=dict[str, Any])
    except ValueError:
        return {}  # The call is in the past, and only has to be legal.


def _parts(content: str | list[_Part] | None) -> tuple[str | Image, ...]:
    if content is None or isinstance(content, str):
        return (clean_text(content or ""),)
    return tuple(map(_part, content))


def _part(part: _Part) -> str | Image:
    if part.text is not None:
        return clean_text(part.text)
    if part.image_url is None:
        raise ValueError(f"it has a part of type {part.type!r}, and only text and image_url are understood")
    header, _, data = part.image_url.url.partition(";base64,")
    if not header.startswith("data:") or not data:
        raise ValueError("its image is a link, and only base64 data URLs are understood")
    return Image(base64.b64decode(data), header.removeprefix("data:"))
