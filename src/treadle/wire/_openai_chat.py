"""OpenAI's Chat Completions, which most other servers speak too."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from treadle.core._exchange import Declaration, ReasoningDelta, Reply, Stop, TextDelta, Tokens
from treadle.core._messages import Assistant, Image, Message, Results
from treadle.wire._calls import PORTABLE_ID, UNSIGNED, legal_id, legal_name
from treadle.wire._codec import Codec, data_url, fit_thinking, images_as_prompt
from treadle.wire._failures import failure
from treadle.wire._fragments import Assembler
from treadle.wire._json import Json, encode
from treadle.wire._reader import Reader, count
from treadle.wire._schemas import portable_schema
from treadle.wire._think_tags import ThinkTags

_ECHOED_PREFIXES = ("reasoning", "thinking", "thought", "encrypted", "extra_content")
_REASONING_TEXT = ("reasoning_content", "reasoning", "reasoning_text")
_FAILED = ("error", "network_error", "insufficient_system_resource", "abort")


class ChatReader(Reader):
    STOPS: ClassVar[Mapping[str, Stop]] = {
        **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "end"),
        **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
        **dict.fromkeys(("length", "model_length", "max_tokens", "model_context_window_exceeded"), "length"),
        **dict.fromkeys(("content_filter", "refusal", "sensitive"), "refusal"),
    }
    OBJECT_ARGUMENTS = re.compile(rb'"arguments"\s*:\s*\{')

    def __init__(self, origin: str, tools: Sequence[Declaration]) -> None:
        super().__init__(origin, tools)
        self._text: list[str] = []
        self._think_tags = ThinkTags()
        self._refusal: list[str] = []
        self._calls = Assembler()
        self._echoed: dict[str, list[Any]] = {}
        self._reasoning_field = ""
        self._reason: str | None = None
        self._usage: Json = {}

    def _read_body(self, body: Json) -> None:
        for choice in (body.get("choices") or ())[:1]:
            if message := choice.get("message"):
                for call in message.pop("tool_calls", None) or _old_style_call(message):
                    self._calls.add_whole(call)
                message.pop("function_call", None)
                self._read_message(message)
            if message is not None or choice.get("error") or choice.get("finish_reason") != "stop":
                self._read_ending(choice)
        self._usage = body.get("usage") or {}

    def _read_event(self, event: Json) -> None:
        choices = event.get("choices")
        if choices:
            for choice in choices:
                if choice.get("index"):
                    continue
                if delta := choice.get("delta"):
                    text = delta.get("content")
                    if len(delta) == 1 and text and self._think_tags.answer_began and type(text) is str:
                        self._text.append(text)  # Nearly every event is this, so it skips two calls.
                        self._deltas.append(TextDelta(text))
                    else:
                        self._read_message(delta)
                elif choice.get("message") and not (
                    self._text or self._think_tags.taken or self._calls.drafts()
                ):
                    self._read_message(choice["message"])  # after deltas, it would only repeat them
                if choice.get("finish_reason") or "error" in choice:
                    self._read_ending(choice)
        elif "error" in (event.get("object"), event.get("type")):
            raise failure(event)
        else:
            self.progress -= 1
        if usage := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
            self._usage = usage

    def _read_message(self, message: Json) -> None:
        for key, value in message.items():
            if value is None:
                continue
            if key == "content":
                if type(value) is not str:
                    self._read_parts(value)
                elif self._think_tags.answer_began:
                    self._add_text(value)
                else:
                    thought, answer = self._think_tags.divide(value)
                    if thought:
                        self._deltas.append(ReasoningDelta(thought))
                    self._add_text(answer)
            elif key == "tool_calls" or key == "function_call":
                self._calls.add(value if key == "tool_calls" else _old_style_call(message))
            elif key == "refusal":
                self._refusal.append(value)
            elif key.startswith(_ECHOED_PREFIXES):
                self._read_reasoning(key, value)

    def _add_text(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._deltas.append(TextDelta(text))

    def _read_reasoning(self, key: str, value: Any) -> None:
        self._echoed.setdefault(key, []).append(value)
        if value and key in _REASONING_TEXT and isinstance(value, str):
            self._reasoning_field = self._reasoning_field or key  # some servers send it under two names
            if key == self._reasoning_field:
                self._deltas.append(ReasoningDelta(value))

    def _read_parts(self, parts: list[Json]) -> None:
        """Mistral's content: a list of text and thinking."""
        for part in parts:
            if part.get("type") == "text":
                self._read_message({"content": part["text"]})
            elif part.get("type") == "refusal":
                self._refusal.append(part["refusal"])
            elif part.get("type") == "thinking":
                thought = part["thinking"]
                if not isinstance(thought, str):
                    thought = "".join(piece.get("text", "") for piece in thought)
                self._echoed.setdefault("content", []).append(thought)
                self._deltas.append(ReasoningDelta(thought))

    def _read_ending(self, choice: Json) -> None:
        reason = choice.get("finish_reason")
        if choice.get("error"):
            raise failure(choice["error"])
        if reason in _FAILED:
            raise failure(f"The reply ended with the reason {reason!r}.")
        if reason:
            self._add_text(self._think_tags.close())
        # A second reason never turns a cut or refused reply into a whole one.
        if reason and self.STOPS.get(self._reason or "stop") == "end":
            self._reason = reason

    def _reply(self) -> Reply:
        drafts = self._calls.drafts()
        calls = [draft.call() for draft in drafts]
        echo = {}
        for key, pieces in self._echoed.items():
            if (value := _joined(pieces)) or (value == "" and calls):
                echo[key] = value
        if self._think_tags.taken:
            echo["think_tags"] = "".join(self._think_tags.taken)
        # Ids that another vendor would refuse are marked as this one's own by there being an echo.
        if any(
            d.echo or (c.id and not PORTABLE_ID.fullmatch(c.id)) for d, c in zip(drafts, calls, strict=True)
        ):
            echo["tool_calls"] = [draft.echo for draft in drafts]
        refusal = "".join(self._refusal)
        reason = "refusal" if refusal and self._reason else self._reason
        return self._conclude(reason, "".join(self._text), calls, echo, _tokens(self._usage), refusal)


def _old_style_call(message: Json) -> list[Json]:
    call = message.get("function_call")
    return [{"function": call, "index": 0}] if call and any(call.values()) else []


def _joined(pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(pieces)
    if all(isinstance(piece, list) for piece in pieces):
        return _joined_blocks([block for piece in pieces for block in piece])
    return pieces[-1]


def _joined_blocks(pieces: list[Json]) -> list[Json]:
    """Reasoning blocks, from pieces that share an index. A signature closes its block."""
    groups: list[list[Json]] = []
    latest: dict[Any, list[Json]] = {}
    for piece in pieces:
        group = latest.get(piece.get("index"))
        last = group[-1] if group else {}
        if group and last.get("type") == piece.get("type") and not (last.get("signature") or "data" in last):
            group.append(piece)
        else:
            groups.append([piece])
            latest[piece.get("index")] = groups[-1]
    blocks = []
    for group in groups:
        block = group[0] | {key: value for piece in group for key, value in piece.items() if value}
        for key in block.keys() & {"text", "summary", "thinking"}:
            if isinstance(block[key], str):
                block[key] = "".join(piece.get(key) or "" for piece in group)
        blocks.append(block)
    return blocks


def _tokens(usage: Json) -> Tokens:
    prompt = count(usage, "prompt_tokens")
    details = usage.get("prompt_tokens_details") if prompt else None
    # xAI and Google leave reasoning out of completion_tokens, but not out of the total.
    output = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - prompt if prompt else 0)
    cached = count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens")
    return Tokens(prompt, output, cached, count(details, "cache_write_tokens"))


class ChatCodec(Codec):
    READER = ChatReader

    def path(self, stream: bool) -> str:
        return "/chat/completions"

    def _adopt(self, settings: Json) -> Json:
        self.legal_ids = re.compile(self.dialect.call_ids)
        return settings

    def _head(self, instructions: str, tools: list[bytes]) -> bytes:
        system = encode({"role": "system", "content": instructions}) + b"," if instructions else b""
        return b'{"model":%b%b,"messages":[%b' % (encode(self.model), self._tools_member(tools), system)

    def _tail(self, fields: Json, tool_choice: str | None, cap: int | None, stream: bool) -> None:
        if tool_choice in ("none", "required"):
            fields["tool_choice"] = tool_choice
        elif tool_choice not in (None, "auto"):
            fields["tool_choice"] = {"type": "function", "function": {"name": tool_choice}}
        if cap is not None:
            is_standard = self.cap_field in ("max_tokens", "max_completion_tokens")
            fields[self.cap_field if is_standard else self.dialect.cap_field] = cap
            fit_thinking(fields, "thinking", "budget_tokens", cap)
            fit_thinking(fields, "reasoning", "max_tokens", cap)
        if not stream:
            fields.pop("stream_options", None)
            return
        fields["stream"] = True
        if self.dialect.stream_options:
            fields.setdefault("stream_options", {"include_usage": True})

    def _declaration(self, tool: Declaration) -> Json:
        parameters = portable_schema(tool.parameters)
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _user(self, parts: Sequence[str | Image], before: Message | None) -> list[Json]:
        texts = [part for part in parts if isinstance(part, str)]
        content = "\n".join(texts) if len(texts) == len(parts) else [_part(part) for part in parts]
        turn = {"role": "user", "content": content}
        if isinstance(before, Results) and not self.dialect.user_after_tool:
            return [{"role": "assistant", "content": "OK"}, turn]
        return [turn]

    def _assistant(self, message: Assistant, echo: Any) -> list[Json]:
        text = message.text if message.text.strip() else ""
        if not text and not message.calls:
            return []
        turn: Json = {"role": "assistant", **(echo or {})}
        call_echoes = turn.pop("tool_calls", ())
        text = turn.pop("think_tags", "") + text
        if thought := turn.get("content"):
            thinking = {"type": "thinking", "thinking": [_part(thought)]}
            turn["content"] = [thinking, _part(text)] if text else [thinking]
        else:
            turn["content"] = text or None
        if message.calls:
            calls = turn["tool_calls"] = [
                {
                    "id": self._call_id(call.id, message),
                    "type": "function",
                    "function": {"name": legal_name(call.name), "arguments": encode(call.arguments).decode()},
                }
                for call in message.calls
            ]
            for call, call_echo in zip(calls, call_echoes, strict=False):
                call.update(call_echo)
            if self.dialect.reasoning_on_calls:
                turn.setdefault("reasoning_content", "")
            if self.dialect.signed_calls:
                calls[0].setdefault("extra_content", {"google": {"thought_signature": UNSIGNED}})
        return [turn]

    def _results(self, message: Results, before: Message | None) -> list[Json]:
        turns = [
            {"role": "tool", "tool_call_id": self._call_id(result.call_id, before), "content": result.text}
            for result in message.results
        ]
        images = images_as_prompt(message)
        return turns + self._user(images, message) if images else turns

    def _call_id(self, call_id: str, turn: Message | None) -> str:
        """An id that this vendor issued goes back as it is, since some carry signatures."""
        echo = self._echo(turn)
        return call_id if call_id and echo and "tool_calls" in echo else legal_id(call_id, self.legal_ids)


def _part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}
