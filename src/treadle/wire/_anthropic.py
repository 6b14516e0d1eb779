"""Anthropic's Messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from treadle.core._exchange import Declaration, ReasoningDelta, Reply, Stop, TextDelta, Tokens
from treadle.core._messages import Assistant, Call, Image, Message, Results, ToolResult
from treadle.wire._calls import legal_id, legal_name, read_call
from treadle.wire._codec import EMPTY, Codec, base64, fit_thinking
from treadle.wire._failures import failure
from treadle.wire._json import Json, encode
from treadle.wire._layout import Layout, rest_of, weave
from treadle.wire._reader import Reader, count
from treadle.wire._schemas import portable_schema

# The API demands a cap. These are the highest that every model of a generation takes.
_DEFAULT_CAPS = (
    ("claude-3-7", 32_000),
    ("claude-3-5", 8192),
    ("claude-3", 4096),
    ("claude", 32_000),
    ("", 8192),
)
_CHOICES = {"none": {"type": "none"}, "required": {"type": "any"}}


class AnthropicReader(Reader):
    STOPS: ClassVar[Mapping[str, Stop]] = {
        **dict.fromkeys(("end_turn", "stop_sequence"), "end"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
        **dict.fromkeys(("pause_turn", "compaction"), "pause"),
        "tool_use": "tool_calls",
        "refusal": "refusal",
        "schema_enforcement_failed": "unusable",
    }
    OBJECT_ARGUMENTS = re.compile(rb'"input"\s*:\s*\{')

    def __init__(self, origin: str, tools: Sequence[Declaration]) -> None:
        super().__init__(origin, tools)
        self._blocks: list[tuple[Json, dict[str, list[Any]]]] = []  # each with its fields' streamed pieces
        self._pieces_at: dict[int | None, dict[str, list[Any]]] = {}
        self._ending: Json = {}
        self._usage: Json = {}

    def _read_body(self, body: Json) -> None:
        self._blocks = [(block, {}) for block in body["content"] or ()]
        self._ending, self._usage, self.ended = body, body.get("usage") or {}, True

    def _read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            index, delta = event.get("index"), event["delta"]
            self._read_delta(delta, self._pieces_at.get(index) or self._pieces_for_stray(index, delta))
        elif kind == "content_block_start":
            block = event["content_block"]
            pieces = self._start(event.get("index"), block)
            if block.get("type") == "text" and block.get("text"):
                self._read_delta({"text": block.pop("text")}, pieces)
        elif kind == "message_start":
            self._blocks, self._pieces_at = [], {}
            for index, block in enumerate(event["message"].get("content") or ()):
                self._start(index, block)
            self._ending, self._usage = event["message"], event["message"].get("usage") or {}
        elif kind == "message_delta":
            self._ending |= rest_of(event.get("delta") or {})
            self._usage |= rest_of(event.get("usage") or {})
        elif kind == "message_stop":
            self.ended = True
        elif kind == "error":
            raise failure(event)
        else:
            self.progress -= 1

    def _start(self, index: int | None, block: Json) -> dict[str, list[Any]]:
        pieces = self._pieces_at[index] = {"text": []}
        self._blocks.append((block, pieces))
        return pieces

    def _pieces_for_stray(self, index: int | None, delta: Json) -> dict[str, list[Any]]:
        """Where a delta goes whose index names no block."""
        if self._blocks and (index is None or None in self._pieces_at):
            return self._blocks[-1][1]
        if "text" in delta:
            return self._start(index, {"type": "text"})
        raise ValueError(f"block {index} never started")  # its arguments must not reach another call

    def _read_delta(self, delta: Json, pieces: dict[str, list[Any]]) -> None:
        if text := delta.get("text"):
            pieces["text"].append(text)
            self._deltas.append(TextDelta(text))
            return
        for key, value in delta.items():
            if value and key != "type":
                pieces.setdefault(key, []).append(value)
                if key == "thinking":
                    self._deltas.append(ReasoningDelta(value))

    def _reply(self) -> Reply:
        layout = Layout()
        for block, pieces in self._blocks:
            _complete(block, pieces)
            if block["type"] == "text":
                layout.add_text(block.get("text") or "", rest_of(block, "type", "text"))
            elif block["type"] == "tool_use":
                call = read_call(block.get("id"), block.get("name"), block.get("input"))
                caller = rest_of(block.get("caller") or {}, "type")  # a direct one has nothing more to it
                layout.add_call(call, {"caller": block["caller"]} if caller else {})
            else:
                if isinstance(block.get("input"), str):
                    block["input"] = read_call("", "", block["input"]).arguments
                layout.add_opaque(block)
        usage = self._usage
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        tokens = Tokens(
            count(usage, "input_tokens") + read + written, count(usage, "output_tokens"), read, written
        )
        reason = self._ending.get("stop_reason") if self.ended else None
        why = (self._ending.get("stop_details") or {}).get("explanation") or ""
        return self._conclude(reason, layout.text, layout.calls, layout.echo(), tokens, why)


def _complete(block: Json, pieces: dict[str, list[Any]]) -> None:
    for key, values in pieces.items():
        if key == "partial_json":
            if block["type"] == "text":
                raise ValueError("arguments came for a call that never started")
            block["input"] = "".join(values)
        elif key == "citation":
            block["citations"] = [*(block.get("citations") or ()), *values]
        elif values and isinstance(values[0], str):
            block[key] = (block.get(key) or "") + "".join(values)


class AnthropicCodec(Codec):
    READER = AnthropicReader
    DEFAULTS: ClassVar[Json] = {"cache_control": {"type": "ephemeral"}}  # it follows the last message
    USER_OPENS = PAUSES = True
    legal_ids = re.compile(r"[A-Za-z0-9_-]+")

    def path(self, stream: bool) -> str:
        return "/v1/messages"

    def _head(self, instructions: str, tools: list[bytes]) -> bytes:
        # A second marker, after the tools and instructions, lets different runs share those in the cache.
        marker = self._settings.get("cache_control")
        marked = b',"cache_control":%b}' % encode(marker) if marker else b"}"
        system = b""
        if instructions:
            system = b',"system":[{"type":"text","text":%b%b]' % (encode(instructions), marked)
        elif tools:
            tools = [*tools[:-1], tools[-1][:-1] + marked]
        return b'{"model":%b%b%b,"messages":[' % (encode(self.model), self._tools_member(tools), system)

    def _tail(self, fields: Json, tool_choice: str | None, cap: int | None, stream: bool) -> None:
        if self.cap is None:
            usual = next(usual for name, usual in _DEFAULT_CAPS if name in self.model)
            usual = max(usual, count(fields.get("thinking"), "budget_tokens") + 4096)
            cap = min(cap or usual, usual)
        assert cap is not None
        fields["max_tokens"] = cap
        fit_thinking(fields, "thinking", "budget_tokens", cap)
        # Forcing is refused beside budgeted thinking, and the user asked for the thinking.
        can_force = not count(fields.get("thinking"), "budget_tokens")
        if tool_choice == "none" or (can_force and tool_choice not in (None, "auto")):
            fields["tool_choice"] = _CHOICES.get(tool_choice or "") or {"type": "tool", "name": tool_choice}
        if stream:
            fields["stream"] = True

    def _declaration(self, tool: Declaration) -> Json:
        return {
            "name": tool.name,
            "description": tool.description,
            "input_schema": portable_schema(tool.parameters),
        }

    def _user(self, parts: Sequence[str | Image], before: Message | None) -> list[Json]:
        return [{"role": "user", "content": [_block(part) for part in parts]}]

    def _assistant(self, message: Assistant, echo: Any) -> list[Json]:
        blocks = []
        for content, extras in weave(message, echo):
            if isinstance(content, Call):
                call_id, name = legal_id(content.id, self.legal_ids), legal_name(content.name)
                blocks.append(
                    {"type": "tool_use", "id": call_id, "name": name, "input": content.arguments, **extras}
                )
            elif content is None:
                blocks.append(extras)
            elif content.strip():
                blocks.append({"type": "text", "text": content, **extras})
        if all(block["type"] in ("thinking", "redacted_thinking") for block in blocks):
            return []
        return [{"role": "assistant", "content": blocks}]

    def _results(self, message: Results, before: Message | None) -> list[Json]:
        return [{"role": "user", "content": [self._result(result) for result in message.results]}]

    def _result(self, result: ToolResult) -> Json:
        text = result.text if result.text.strip() else ""
        parts: tuple[str | Image, ...] = (text, *result.images) if text else result.images
        content = [_block(part) for part in parts] if result.images else text or EMPTY
        block: Json = {
            "type": "tool_result",
            "tool_use_id": legal_id(result.call_id, self.legal_ids),
            "content": content,
        }
        if result.outcome != "ok":
            block["is_error"] = True
        return block


def _block(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": part.media_type, "data": base64(part)},
    }
