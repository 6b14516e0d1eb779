"""OpenAI's Responses, used statelessly: the vendor stores nothing, and gets its reasoning back encrypted."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from treadle.core._exchange import Declaration, ReasoningDelta, Reply, Stop, TextDelta, Tokens
from treadle.core._messages import Assistant, Call, Image, Message, Results
from treadle.wire._calls import legal_id, legal_name, read_call
from treadle.wire._codec import Codec, data_url
from treadle.wire._failures import failure
from treadle.wire._json import Json, encode, members
from treadle.wire._layout import Layout, rest_of, weave
from treadle.wire._reader import Reader, count
from treadle.wire._schemas import portable_schema

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_REASONING = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_LOWEST_CAP = 16  # the API refuses less


class ResponsesReader(Reader):
    STOPS: ClassVar[Mapping[str, Stop]] = {
        "completed": "end",
        **dict.fromkeys(("max_output_tokens", "max_tokens", "length", "max_messages"), "length"),
        **dict.fromkeys(("content_filter", "refusal"), "refusal"),
    }
    OBJECT_ARGUMENTS = re.compile(rb'"arguments"\s*:\s*\{')

    def __init__(self, origin: str, tools: Sequence[Declaration]) -> None:
        super().__init__(origin, tools)
        self._response: Json = {}
        self._done: list[Json] = []
        self._text: list[str] = []
        self._calls_begun = 0
        self._given_arguments: set[str | int | None] = set()  # the calls that had some in the stream

    def _read_body(self, body: Json) -> None:
        if body.get("status") == "failed":
            raise failure(body.get("error") or "The response failed, and gave no reason.")
        self._response = body

    def _read_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            if text := event.get("delta"):
                self._text.append(text)
                self._deltas.append(TextDelta(text))
        elif kind in _REASONING:
            if text := event.get("delta"):
                self._deltas.append(ReasoningDelta(text))
        elif kind == "response.function_call_arguments.delta":
            if event.get("delta") not in (None, "", "{}"):
                self._given_arguments.add(event.get("output_index", event.get("item_id")))
        elif kind == "response.output_item.added":
            self._calls_begun += event["item"].get("type") == "function_call"
        elif kind == "response.output_item.done":
            self._done.append(event["item"])
        elif kind in _ENDINGS:
            self.ended = True
            self._read_plain({"status": kind.removeprefix("response."), **event["response"]})
        elif kind in ("error", "response.error"):
            raise failure(event)
        elif not str(kind).startswith("response."):
            self.progress -= 1

    def _reply(self) -> Reply:
        response, layout = self._response, Layout()
        items = self._items()
        # With nothing stored, reasoning that holds nothing can't be sent back, nor can the ids tied to it.
        kept = [
            i for i in items if i["type"] != "reasoning" or i.get("encrypted_content") or i.get("content")
        ]
        has_state = len(kept) == len(items) and any(
            i["type"] not in ("message", "function_call") for i in kept
        )
        dropped = ("type", "status") if has_state else ("type", "status", "id")
        refusal = ""
        for item in kept:
            if item["type"] == "message":
                text = "".join(part["text"] for part in item["content"] if part.get("type") == "output_text")
                refusal += "".join(
                    part["refusal"] for part in item["content"] if part.get("type") == "refusal"
                )
                layout.add_text(text, rest_of(item, *dropped, "role", "content"))
            elif item["type"] == "function_call":
                call = read_call(item.get("call_id"), item.get("name"), item.get("arguments"))
                layout.add_call(call, rest_of(item, *dropped, "call_id", "name", "arguments"))
            elif item["type"]:
                layout.add_opaque({key: value for key, value in item.items() if value is not None})
        if not layout.text:  # some servers don't say again at the end what they have streamed
            layout.add_text("".join(self._text), {})
        usage = response.get("usage") or {}
        details = usage.get("input_tokens_details")
        cached = count(details, "cached_tokens"), count(details, "cache_write_tokens")
        tokens = Tokens(count(usage, "input_tokens"), count(usage, "output_tokens"), *cached)
        reason = self._reason(items, refusal)
        return self._conclude(reason, layout.text, layout.calls, layout.echo(), tokens, refusal)

    def _items(self) -> list[Json]:
        """The output. Where the stream gave an item's encrypted content, that copy is the one to trust."""
        items: list[Json] = self._response.get("output") or []
        if len(items) < len(self._done):
            return self._done
        encrypted = {item.get("id"): item for item in self._done if item.get("encrypted_content")}
        return [encrypted.get(item.get("id") or "", item) for item in items]

    def _reason(self, items: list[Json], refusal: str) -> str | None:
        status: str | None = self._response.get("status")
        if status == "incomplete":
            return (self._response.get("incomplete_details") or {}).get("reason") or "length"
        if status != "completed":
            return None if status in ("queued", "in_progress", "cancelled") else status
        if any(
            item.get("status") == "incomplete" and item["type"] in ("message", "function_call")
            for item in items
        ):
            return "length"
        arguments = [item.get("arguments") for item in items if item["type"] == "function_call"]
        if len(arguments) < self._calls_begun or sum(map(bool, arguments)) < len(self._given_arguments):
            return None  # a call, or its arguments, got lost on the way
        return "refusal" if refusal else status


class ResponsesCodec(Codec):
    READER = ResponsesReader
    DEFAULTS: ClassVar[Json] = {"store": False, "include": []}
    legal_ids = re.compile(r"[A-Za-z0-9_.:-]{1,64}")

    def path(self, stream: bool) -> str:
        return "/responses"

    def _head(self, instructions: str, tools: list[bytes]) -> bytes:
        system = members({"instructions": instructions} if instructions else {})
        return b'{"model":%b%b%b,"input":[' % (encode(self.model), self._tools_member(tools), system)

    def _tail(self, fields: Json, tool_choice: str | None, cap: int | None, stream: bool) -> None:
        # These older models refuse a request for reasoning that they don't have.
        if fields["include"] is not None and not self.model.startswith(("gpt-3", "gpt-4", "chatgpt-4")):
            fields["include"] = list(dict.fromkeys([*fields["include"], "reasoning.encrypted_content"]))
        fields["include"] = fields["include"] or None
        if tool_choice in ("none", "required"):
            fields["tool_choice"] = tool_choice
        elif tool_choice not in (None, "auto"):
            fields["tool_choice"] = {"type": "function", "name": tool_choice}
        if cap is not None:
            fields["max_output_tokens"] = max(cap, _LOWEST_CAP)
        if stream:
            fields["stream"] = True

    def _declaration(self, tool: Declaration) -> Json:
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": portable_schema(tool.parameters),
            "strict": False,  # left out, the server makes every optional parameter required
        }

    def _user(self, parts: Sequence[str | Image], before: Message | None) -> list[Json]:
        return [{"role": "user", "content": _content(parts)}]

    def _assistant(self, message: Assistant, echo: Any) -> list[Json]:
        items: list[Json] = []
        calls: list[Json] = []
        for content, extras in weave(message, echo):
            if isinstance(content, Call):
                call_id, name = legal_id(content.id, self.legal_ids), legal_name(content.name)
                call = {"call_id": call_id, "name": name, "arguments": encode(content.arguments).decode()}
                calls.append({"type": "function_call", **call, **extras})
            elif content is None:
                items += (*calls, extras)
                calls.clear()
            elif content.strip():  # it goes ahead of the calls beside it: DeepSeek refuses it between two
                items.append(_message(content, extras))
        items += calls
        while items and items[-1]["type"] == "reasoning":  # it is refused without the item that followed it
            items.pop()
        return items

    def _results(self, message: Results, before: Message | None) -> list[Json]:
        return [
            {
                "type": "function_call_output",
                "call_id": legal_id(result.call_id, self.legal_ids),
                "output": _content((result.text, *result.images)) if result.images else result.text,
            }
            for result in message.results
        ]


def _message(text: str, extras: Json) -> Json:
    message = {"type": "message", "role": "assistant", **extras}
    if "id" not in extras:
        return {**message, "content": text}
    return {
        **message,
        "status": "completed",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }


def _content(parts: Sequence[str | Image]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in parts
        if not isinstance(part, str) or part.strip()
    ]
