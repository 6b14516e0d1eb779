"""Google's Gemini."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from treadle.core._exchange import Declaration, ReasoningDelta, Reply, Stop, TextDelta, Tokens
from treadle.core._messages import Assistant, Call, Image, Message, Results
from treadle.wire._calls import UNSIGNED, legal_id, legal_name, read_call
from treadle.wire._codec import Codec, base64, images_as_prompt
from treadle.wire._json import Json, members
from treadle.wire._layout import Layout, rest_of, weave
from treadle.wire._reader import Reader, count
from treadle.wire._schemas import portable_schema

_REFUSALS = (
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "ESCALATION", "PROMPT_BLOCKED"),
)
_BAD_CALLS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS", "MALFORMED_RESPONSE")
_MODES: dict[str, Json] = {"none": {"mode": "NONE"}, "required": {"mode": "ANY"}}


class GeminiReader(Reader):
    STOPS: ClassVar[Mapping[str, Stop]] = {
        "STOP": "end",
        "MAX_TOKENS": "length",
        **dict.fromkeys(_REFUSALS, "refusal"),
        **dict.fromkeys(_BAD_CALLS, "unusable"),
    }
    OBJECT_ARGUMENTS = re.compile(rb'"args"\s*:\s*\{')

    def __init__(self, origin: str, tools: Sequence[Declaration]) -> None:
        super().__init__(origin, tools)
        self._parts: list[tuple[Json, list[str]]] = []  # each with the pieces of its text
        self._open: dict[bool, list[str]] = {}  # the pieces that more text may join, by whether it is thought
        self._reason: str | None = None
        self._why = ""
        self._usage: Json = {}

    def _read_body(self, body: Json) -> None:
        self._read_event(body)

    def _read_event(self, event: Json) -> None:
        candidates = event.get("candidates")
        for candidate in candidates or ():
            if candidate.get("index"):
                continue
            if content := candidate.get("content"):
                for part in content.get("parts") or ():
                    self._read_part(part)
            reason = candidate.get("finishReason")
            # A gateway that writes out defaults puts the unspecified reason on every chunk but the last.
            if reason and reason != "FINISH_REASON_UNSPECIFIED" and self._reason in (None, "STOP"):
                self._reason, self._why = reason, candidate.get("finishMessage") or ""
        if not candidates:
            self.progress -= 1
            feedback = event.get("promptFeedback") or {}
            if reason := feedback.get("blockReason"):
                self._reason, self._why = (
                    "PROMPT_BLOCKED",
                    f"{reason} {feedback.get('blockReasonMessage') or ''}",
                )
        self._usage = event.get("usageMetadata") or self._usage

    def _read_part(self, part: Json) -> None:
        text = part.get("text")
        is_thought = bool(part.get("thought"))
        if text:
            self._deltas.append(ReasoningDelta(text) if is_thought else TextDelta(text))
        if len(part) > 1 + is_thought or text is None:
            if rest_of(part, "text", "thought"):  # a call, or a signed part, which must join no other
                self._open.clear()
                self._parts.append((part, [text or ""]))
                return
            text = text or ""
        if is_thought in self._open:
            self._open[is_thought].append(text)
        elif text:
            self._open = {is_thought: [text]}
            self._parts.append((part, self._open[is_thought]))

    def _reply(self) -> Reply:
        layout = Layout()
        for part, pieces in self._parts:
            if call := part.get("functionCall"):
                extras = rest_of(part, "functionCall", "text")
                layout.add_call(read_call(call.get("id"), call.get("name"), call.get("args")), extras)
            elif part.get("text") is None:
                layout.add_opaque(part)
            elif part.get("thought"):
                layout.add_opaque({**part, "text": "".join(pieces)})
            else:
                layout.add_text("".join(pieces), rest_of(part, "text"))
        usage = self._usage
        tokens = Tokens(
            count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
            count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount"),
            count(usage, "cachedContentTokenCount"),
        )
        return self._conclude(self._reason, layout.text, layout.calls, layout.echo(), tokens, self._why)


class GeminiCodec(Codec):
    READER = GeminiReader
    USER_OPENS = True
    legal_ids = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def path(self, stream: bool) -> str:
        name = self.model if self.model.startswith(("models/", "tunedModels/")) else f"models/{self.model}"
        return f"/v1beta/{quote(name)}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"

    def _adopt(self, settings: Json) -> Json:
        for name in ("generation_config", "tool_config"):
            if name in settings:
                settings |= _camel_case({name: settings.pop(name)})
        return {**settings, "generationConfig": _camel_case(self._generation(settings))}

    def _generation(self, fields: Json) -> Json:
        config: Json = fields.get("generationConfig") or {}
        return config

    def _head(self, instructions: str, tools: list[bytes]) -> bytes:
        tools = [b'{"functionDeclarations":[%b]}' % b",".join(tools)] if tools else []
        system = members({"systemInstruction": {"parts": [{"text": instructions}]}} if instructions else {})
        return b"{" + (self._tools_member(tools) + system + b',"contents":[')[1:]

    def _tail(self, fields: Json, tool_choice: str | None, cap: int | None, stream: bool) -> None:
        config = self._generation(fields)
        if cap is not None:
            config["maxOutputTokens"] = cap
        fields["generationConfig"] = config or None
        if tool_choice is not None and tool_choice != "auto":
            mode = _MODES.get(tool_choice) or {"mode": "ANY", "allowedFunctionNames": [tool_choice]}
            fields["toolConfig"] = {
                **_camel_case(fields.get("toolConfig") or {}),
                "functionCallingConfig": mode,
            }

    def _declaration(self, tool: Declaration) -> Json:
        schema = portable_schema(tool.parameters, gemini=True)
        return {
            "name": tool.name,
            "description": tool.description or tool.name,
            "parametersJsonSchema": schema,
        }

    def _user(self, parts: Sequence[str | Image], before: Message | None) -> list[Json]:
        return [{"role": "user", "parts": [_part(part) for part in parts]}]

    def _assistant(self, message: Assistant, echo: Any) -> list[Json]:
        if not message.calls and not message.text.strip():
            return []
        parts = []
        signature = {"thoughtSignature": UNSIGNED}  # the first call needs one, and its own takes precedence
        for content, extras in weave(message, echo):
            if isinstance(content, Call):
                call_id, name = legal_id(content.id, self.legal_ids), legal_name(content.name)
                call = {"id": call_id, "name": name, "args": content.arguments}
                parts.append({"functionCall": call, **signature, **extras})
                signature = {}
            elif content is None:
                parts.append(extras)
            elif content.strip() or extras:
                parts.append({"text": content, **extras})
        return [{"role": "model", "parts": parts}]

    def _results(self, message: Results, before: Message | None) -> list[Json]:
        images = images_as_prompt(message)
        in_place = bool(images and re.search(r"gemini-([3-9]|\d\d)\b", self.model))
        parts = []
        for result in message.results:
            response: Json = {
                "id": legal_id(result.call_id, self.legal_ids),
                "name": legal_name(result.name),
                "response": {"output" if result.outcome == "ok" else "error": result.text},
            }
            if in_place and result.images:
                response["parts"] = [_part(image) for image in result.images]
            parts.append({"functionResponse": response})
        turns: list[Json] = [{"role": "user", "parts": parts}]
        return turns + self._user(images, message) if images and not in_place else turns


def _part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part.media_type, "data": base64(part)}}


def _camel_case(fields: Json) -> Json:
    """Gemini takes either spelling of a field, but not both at once."""
    return {re.sub(r"_([a-z])", lambda match: match[1].upper(), key): value for key, value in fields.items()}
