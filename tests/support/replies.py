"""A scripted reply as each protocol writes it.

Each writer gives the plain body, the stream's events up to the model's last word, and those that end it.
"""

import json
import re
from base64 import b64encode

_STOPS = {
    "openai-chat": {"end": "stop", "refusal": "content_filter"},
    "openai-responses": {"length": "max_output_tokens", "refusal": "content_filter"},
    "anthropic": {"end": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "pause": "pause_turn"},
    "gemini": {"end": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"},
}
_VERBATIM = "@verbatim@"


def render(protocol, say, stream):
    """The response's chunks."""
    stop = say.stop or ("tool_calls" if say.calls else "end")
    deltas = re.findall(r"\s*\S+|\s+", say.text) if isinstance(say.text, str) else say.text
    write = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
    body, events, ending = write[protocol](say, deltas, _STOPS[protocol].get(stop, stop), *say.usage)
    overloaded = error(protocol, 503, "The server is overloaded.", None)
    if not stream:
        data = _dumps(overloaded if say.cut == "error" else body).encode()
        return [data[: len(data) // 2] if say.cut in ("close", "reset", "stall") else data]
    events += [overloaded] if say.cut == "error" else [] if say.cut else ending
    newline = "\r\n" if protocol == "gemini" else "\n"
    return [_event(event).replace("\n", newline).encode() for event in events]


def signature(reasoning):
    return b64encode(f"signed {reasoning}".encode()).decode()


def error(protocol, status, message, code):
    kind = "rate_limit_error" if status == 429 else "api_error" if status >= 500 else "invalid_request_error"
    if protocol == "anthropic":
        return {"type": "error", "error": {"type": code or kind, "message": message}}
    if protocol == "gemini":
        return {"error": {"code": status, "message": message, "status": code or "UNKNOWN"}}
    return {"error": {"message": message, "type": kind, "code": code}}


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {_dumps(event)}\n\n"


def _dumps(value):
    return re.sub(f'"{_VERBATIM}(\\w*)"', lambda match: bytes.fromhex(match[1]).decode(), json.dumps(value))


def _as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _as_value(arguments):
    """Text that is JSON, faults and all, is spliced in. Any other can only be sent as a string."""
    try:
        json.loads(arguments)
    except TypeError, ValueError:
        return arguments
    return _VERBATIM + arguments.encode().hex()


def _halves(arguments):
    text = _as_text(arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]


def _id(call, key="id"):
    return {key: call.id} if call.id else {}


def _chat(say, deltas, stop, input, output, cached=0):
    head = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1_800_000_000,
        "model": "scripted",
    }

    def chunk(delta, reason=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    message = {"role": "assistant", "content": "".join(deltas) or None}
    events = [chunk({"role": "assistant", "content": ""})]
    if say.reasoning:
        details = [{"type": "reasoning.text", "index": 0, "signature": signature(say.reasoning)}]
        reasoning = {"reasoning_content": say.reasoning, "reasoning_details": details}
        message |= reasoning
        events.append(chunk(reasoning))
    events += [chunk({"content": delta}) for delta in deltas]
    for index, call in enumerate(say.calls):
        heading = {**_id(call), "type": "function"}
        function = {"name": call.name, "arguments": _as_text(call.arguments)}
        message.setdefault("tool_calls", []).append({**heading, "function": function})
        fragments = [{**heading, "function": {"name": call.name, "arguments": ""}}]
        fragments += [{"function": {"arguments": half}} for half in _halves(call.arguments)]
        events += [chunk({"tool_calls": [{"index": index, **fragment}]}) for fragment in fragments]
    usage = {"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    choice = {"index": 0, "message": message, "finish_reason": stop}
    body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    return body, events, [chunk({}, stop), {**head, "choices": [], "usage": usage}, "[DONE]"]


def _responses(say, deltas, stop, input, output, cached=0):
    items = []
    events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]

    def add(item, kind, pieces):
        at = {"output_index": len(items)}
        events.append({"type": "response.output_item.added", **at, "item": {"type": item["type"]}})
        events.extend({"type": f"response.{kind}.delta", **at, "delta": piece} for piece in pieces)
        events.append({"type": "response.output_item.done", **at, "item": item})
        items.append(item)

    if say.reasoning:
        item = {"type": "reasoning", "id": "rs_1", "encrypted_content": signature(say.reasoning)}
        summary = [{"type": "summary_text", "text": say.reasoning}]
        add({**item, "summary": summary}, "reasoning_summary_text", [say.reasoning])
    if deltas:
        content = [{"type": "output_text", "text": "".join(deltas), "annotations": []}]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        add({**item, "content": content}, "output_text", deltas)
    for call in say.calls:
        item = {"type": "function_call", "id": f"fc_{len(items)}", **_id(call, "call_id"), "name": call.name}
        add(
            {**item, "arguments": _as_text(call.arguments)},
            "function_call_arguments",
            _halves(call.arguments),
        )
    usage = {
        "input_tokens": input,
        "output_tokens": output,
        "input_tokens_details": {"cached_tokens": cached},
    }
    body = {"object": "response", "status": "completed", "error": None, "output": items, "usage": usage}
    if stop not in ("end", "tool_calls"):
        body |= {"status": "incomplete", "incomplete_details": {"reason": stop}}
    return body, events, [{"type": f"response.{body['status']}", "response": body}]


def _anthropic(say, deltas, stop, input, output, cached=0):
    usage = {"input_tokens": input - cached, "cache_read_input_tokens": cached, "output_tokens": 1}
    message = {"type": "message", "role": "assistant", "content": [], "stop_reason": None, "usage": usage}
    blocks, events = [], [{"type": "message_start", "message": message}, {"type": "ping"}]

    def add(block, blank, pieces):
        at = {"index": len(blocks)}
        events.append({"type": "content_block_start", **at, "content_block": block | blank})
        for kind, key, piece in pieces:
            events.append(
                {"type": "content_block_delta", **at, "delta": {"type": f"{kind}_delta", key: piece}}
            )
        events.append({"type": "content_block_stop", **at})
        blocks.append(block)

    if say.reasoning:
        signed = {"thinking": say.reasoning, "signature": signature(say.reasoning)}
        add({"type": "thinking", **signed}, dict.fromkeys(signed, ""), [(k, k, v) for k, v in signed.items()])
    if deltas:
        add({"type": "text", "text": "".join(deltas)}, {"text": ""}, [("text", "text", d) for d in deltas])
    for call in say.calls:
        block = {"type": "tool_use", **_id(call), "name": call.name, "input": _as_value(call.arguments)}
        add(block, {"input": {}}, [("input_json", "partial_json", half) for half in _halves(call.arguments)])
    if stop == "pause_turn":
        add({"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}, {}, [])
    body = message | {"content": blocks, "stop_reason": stop, "usage": usage | {"output_tokens": output}}
    last = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": output}}
    return body, events, [last, {"type": "message_stop"}]


def _gemini(say, deltas, stop, input, output, cached=0):
    def response(parts, **more):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **more}]}

    thoughts = [{"text": say.reasoning, "thought": True}] if say.reasoning else []
    rest = [{"functionCall": {**_id(c), "name": c.name, "args": _as_value(c.arguments)}} for c in say.calls]
    if say.reasoning:
        rest = rest or [{"text": ""}]
        rest[0]["thoughtSignature"] = signature(say.reasoning)
    counts = {"promptTokenCount": input, "candidatesTokenCount": output, "cachedContentTokenCount": cached}
    usage = {"usageMetadata": counts}
    text = [{"text": "".join(deltas)}] if deltas else []
    events = [response([part]) for part in (*thoughts, *({"text": delta} for delta in deltas), *rest)]
    ending = response([{"text": ""}], finishReason=stop) | usage
    return response([*thoughts, *text, *rest], finishReason=stop) | usage, events, [ending]
