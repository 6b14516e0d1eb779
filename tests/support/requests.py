"""Requests as the scripted server sees them: in a neutral form, and judged as the strictest vendor would."""

import json
import re
from dataclasses import dataclass, field
from typing import Any


class Refused(Exception):
    pass


@dataclass
class Turn:
    """`role` is user, assistant or tool. Each result is a turn, with the `id` of its call."""

    role: str
    text: str = ""
    calls: list[tuple[str, str, dict]] = field(default_factory=list)  # id, name, arguments
    id: str = ""
    images: int = 0


@dataclass
class Seen:
    path: str
    headers: Any
    raw: bytes
    peer: Any = None
    protocol: str = "openai-chat"
    body: dict = field(default_factory=dict)
    stream: bool = False
    instructions: str = ""
    turns: list[Turn] = field(default_factory=list)
    tools: dict[str, dict] = field(default_factory=dict)  # each name's schema
    tool_choice: str = "auto"  # auto, none, required or a name
    max_output_tokens: int | None = None

    @property
    def results(self):
        """The text of every tool result in the conversation."""
        return [turn.text for turn in self.turns if turn.role == "tool"]

    @property
    def prompts(self):
        """The text of every turn on the user's side."""
        return [turn.text for turn in self.turns if turn.role == "user"]


def read_request(seen):
    """Fill in `seen` from its raw bytes, or raise `Refused`."""
    endings = {"/chat/completions": _chat, "/responses": _responses, "/v1/messages": _anthropic}
    path = seen.path.partition("?")[0]
    read = next((read for ending, read in endings.items() if path.endswith(ending)), _gemini)
    try:
        seen.body = json.loads(seen.raw.decode(), parse_constant=lambda name: _need(False, f"{name} in JSON"))
        json.dumps(seen.body, ensure_ascii=False).encode()  # no lone surrogates
        seen.stream = seen.body.get("stream", False)
        read(seen, seen.body)
        _check(seen)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise Refused(f"malformed: {error!r}") from error


def _need(condition, problem):
    if not condition:
        raise Refused(problem)


def _check(seen):
    for name in [*seen.tools, *(name for turn in seen.turns for _, name, _ in turn.calls)]:
        _need(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name), f"illegal tool name {name!r}")
    for name, schema in seen.tools.items():
        plain = schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf"}
        _need(plain, f"the schema of {name} is no plain object")
    _need(seen.tool_choice in ("auto", "none", "required", *seen.tools), "tool_choice names no tool")
    _need(seen.tools or seen.tool_choice == "auto", "tool_choice without tools")
    _need(seen.turns, "no messages")
    used, waiting = set(), []
    for turn in seen.turns:
        if turn.role == "tool":
            _need(waiting and waiting.pop(0) == turn.id, f"result {turn.id!r} is not the next one due")
            continue
        _need(not waiting, f"calls without results: {waiting}")
        _need(turn.text.strip() or turn.calls or turn.images or turn.id, f"empty {turn.role} turn")
        for call_id, _, arguments in turn.calls:
            _need(call_id and call_id not in used, f"call id {call_id!r} is empty or used twice")
            _need(isinstance(arguments, dict), "arguments are no object")
            used.add(call_id)
            waiting.append(call_id)
    _need(not waiting, f"calls without results: {waiting}")


def _declare(seen, declarations, schema_key):
    declarations = [each for each in declarations if schema_key in each]
    seen.tools = {each["name"]: each[schema_key] for each in declarations}
    _need(len(seen.tools) == len(declarations), "two tools share a name")


def _content(content):
    """The text and the number of images in a string or a list of blocks."""
    if content is None or isinstance(content, str):
        return {"text": content or ""}
    texts = [block["text"] for block in content if "text" in block]
    _need(all(text.strip() for text in texts), "empty text block")
    images = sum("image" in block.get("type", "") or "inlineData" in block for block in content)
    return {"text": "\n".join(texts), "images": images}


def _chat(seen, body):
    _need(body.get("tools") != [], "empty tools")
    _declare(seen, [tool["function"] for tool in body.get("tools", ())], "parameters")
    choice = body.get("tool_choice", "auto")
    seen.tool_choice = choice if isinstance(choice, str) else choice["function"]["name"]
    seen.max_output_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
    _need(seen.stream or "stream_options" not in body, "stream_options without stream")
    for message in body["messages"]:
        if message["role"] == "system":
            _need(not seen.turns and not seen.instructions, "a system message that is not first")
            seen.instructions = message["content"]
            continue
        _need(message.get("tool_calls") != [], "empty tool_calls")
        _need(message["role"] != "tool" or isinstance(message["content"], str), "a result that is not text")
        calls = [
            (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in message.get("tool_calls", ())
        ]
        content = _content(message.get("content"))
        seen.turns.append(Turn(message["role"], calls=calls, id=message.get("tool_call_id", ""), **content))


def _responses(seen, body):
    seen.protocol = "openai-responses"
    _need(all("strict" in tool for tool in body.get("tools", ()) if "parameters" in tool), "strict is unset")
    _declare(seen, body.get("tools", ()), "parameters")
    choice = body.get("tool_choice", "auto")
    seen.tool_choice = choice if isinstance(choice, str) else choice["name"]
    seen.max_output_tokens = body.get("max_output_tokens")
    _need(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below 16")
    seen.instructions = body.get("instructions", "")
    for item, following in zip(body["input"], [*body["input"][1:], {"role": "user"}], strict=True):
        kind = item.get("type", "message")
        if kind == "reasoning":
            _need(following.get("role") != "user", "reasoning without the item that followed it")
        elif kind == "function_call_output":
            seen.turns.append(Turn("tool", id=item["call_id"], **_content(item["output"])))
        elif kind == "function_call":
            _need(len(item["call_id"]) <= 64, "call_id is too long")
            if not seen.turns or seen.turns[-1].role != "assistant":
                seen.turns.append(Turn("assistant"))
            seen.turns[-1].calls.append((item["call_id"], item["name"], json.loads(item["arguments"])))
        elif kind == "message":
            seen.turns.append(Turn(item["role"], **_content(item["content"])))


def _anthropic(seen, body):
    seen.protocol = "anthropic"
    _need("anthropic-version" in seen.headers, "no anthropic-version")
    _need(seen.raw.count(b'"cache_control":{') <= 4, "over four cache markers")
    _declare(seen, body.get("tools", ()), "input_schema")
    choice = body.get("tool_choice", {"type": "auto"})
    seen.tool_choice = choice.get("name") or choice["type"].replace("any", "required")
    seen.max_output_tokens = body["max_tokens"]
    if budget := body.get("thinking", {}).get("budget_tokens"):
        _need(1024 <= budget < body["max_tokens"], "the thinking budget does not fit max_tokens")
        _need(choice["type"] in ("auto", "none"), "a forced tool with thinking")
    seen.instructions = _content(body.get("system"))["text"]
    _need(body["messages"][0]["role"] == "user", "the first turn is not the user's")
    for message in body["messages"]:
        blocks = message["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        _need(blocks, "empty content")
        while blocks and blocks[0]["type"] == "tool_result":
            result, *blocks = blocks
            _need(result.get("content") or not result.get("is_error"), "an empty error result")
            seen.turns.append(Turn("tool", id=result["tool_use_id"], **_content(result.get("content"))))
        calls = [(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        _need(all(re.fullmatch(r"[A-Za-z0-9_-]+", call[0]) for call in calls), "illegal call id")
        if blocks:
            server_call = next((b["id"] for b in blocks if b["type"] == "server_tool_use"), "")
            seen.turns.append(Turn(message["role"], calls=calls, id=server_call, **_content(blocks)))


def _gemini(seen, body):
    seen.protocol = "gemini"
    _need(
        re.search(r"/models/.+:(generateContent|streamGenerateContent\?.*alt=sse)", seen.path), "no such path"
    )
    seen.stream = ":stream" in seen.path
    declarations = [each for tool in body.get("tools", ()) for each in tool.get("functionDeclarations", ())]
    _declare(seen, declarations, "parametersJsonSchema")
    config = body.get("toolConfig", {}).get("functionCallingConfig", {"mode": "AUTO"})
    seen.tool_choice = config.get(
        "allowedFunctionNames", [config["mode"].lower().replace("any", "required")]
    )[0]
    seen.max_output_tokens = body.get("generationConfig", {}).get("maxOutputTokens")
    seen.instructions = _content(body.get("systemInstruction", {}).get("parts"))["text"]
    _need(
        body["contents"][0]["role"] == body["contents"][-1]["role"] == "user", "the user must open and close"
    )
    for content in body["contents"]:
        parts = content["parts"]
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        if results:
            _need(len(results) == len(parts) == len(seen.turns[-1].calls), "results do not match the calls")
            for result in results:
                (text,) = result["response"].values()
                seen.turns.append(Turn("tool", text, id=result["id"], images=len(result.get("parts", ()))))
            continue
        calling = [part for part in parts if "functionCall" in part]
        _need(not calling or calling[0].get("thoughtSignature"), "a call without a thought signature")
        calls = [(c["id"], c["name"], c["args"]) for c in (part["functionCall"] for part in calling)]
        shown = [p for p in parts if not p.get("thought") and (p.get("text") or "thoughtSignature" not in p)]
        role = {"user": "user", "model": "assistant"}[content["role"]]
        seen.turns.append(Turn(role, calls=calls, **_content(shown)))
