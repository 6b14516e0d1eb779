"""The codecs against real traffic."""

import json
import random

import msgspec
import pytest
from support.recordings import recordings
from support.server import PROTOCOLS, Raw, Server
from support.wire import body_of, model_for, read

from treadle import Agent, ModelError
from treadle.core._exchange import TextDelta
from treadle.core._messages import Assistant, Results, ToolResult, User

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS)

OPAQUE = {
    *("signature", "data", "encrypted_content", "thoughtSignature", "thought_signature"),
    *("reasoning_content", "reasoning", "thinking", "phase", "namespace"),
}


def in_pieces(data, rng):
    cuts = sorted(rng.sample(range(len(data)), min(len(data), 200)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_every_reply_decodes_as_the_vendors_sdk_reads_it_however_it_is_split(protocol):
    model, rng = model_for(protocol), random.Random(0)
    for row in (row for row in recordings(protocol) if row["expect"]):
        data = row["body"].encode()
        reply, deltas = read(model, data)
        assert read(model, *in_pieces(data, rng)) == (reply, deltas), row["id"]
        assert {
            "text": reply.message.text,
            "calls": [
                {"id": c.id or None, "name": c.name, "arguments": c.arguments} for c in reply.message.calls
            ],
            "stop": reply.stop,
            "input_tokens": reply.tokens.input,
            "output_tokens": reply.tokens.output,
        } == row["expect"], row["id"]
        if row["stream"]:
            assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == reply.message.text, row[
                "id"
            ]


async def test_every_error_reaches_the_caller_in_the_vendors_words(protocol):
    for row in (row for row in recordings(protocol) if not row["expect"]):
        last = [line for line in row["body"].splitlines() if '"error"' in line][-1]
        message = json.loads(last.removeprefix("data:"))["error"]["message"]
        with Server(lambda _, row=row: Raw(row["body"], row["status"])) as server:
            with pytest.raises(ModelError) as caught:
                await Agent(server.model(protocol, retries=0)).run("Hello")
            assert message in str(caught.value), row["id"]


def strings(value, keys, key=None):
    """Every string that stands under one of the keys, at any depth."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in strings(item, keys, key)}
    if isinstance(value, list):
        return {found for item in value for found in strings(item, keys, key)}
    return {value} if key in keys and isinstance(value, str) and value else set()


def alike(texts):
    """Google's SDK sends signatures back in base64's other alphabet."""
    return {text.replace("-", "+").replace("_", "/") for text in texts}


def test_the_next_request_carries_the_ids_results_and_state_that_the_vendor_accepted(protocol):
    rows = {(row["conversation"], row["turn"]): row for row in recordings(protocol) if row["expect"]}
    ids = {"id", "call_id", "tool_call_id", "tool_use_id"}
    checked = 0
    for (conversation, turn), row in rows.items():
        following = rows.get((conversation, turn + 1))
        if following is None or following["vendor"] != row["vendor"]:
            continue
        model = model_for("mistral" if row["vendor"] == "mistral" else protocol)
        message = read(model, row["body"].encode())[0].message
        message = msgspec.json.decode(msgspec.json.encode(message), type=Assistant)
        results = tuple(ToolResult(c.id, c.name, f"result {n}") for n, c in enumerate(message.calls))
        ours = body_of(model, User(("Hello",)), message, Results(results) if results else User(("More",)))
        lines = row["body"].splitlines() if row["stream"] else ["data:" + row["body"]]
        received = [
            json.loads(line[5:]) for line in lines if line.startswith("data:") and "[DONE]" not in line
        ]
        accepted = alike(strings(following["request"], OPAQUE) - strings(row["request"], OPAQUE))
        owed = {text for text in accepted if text in alike(strings(received, OPAQUE)) or row["stream"]}
        assert owed <= alike(strings(ours, OPAQUE)), row["id"]
        for call, result in zip(message.calls, results, strict=True):
            assert result.text in strings(ours, {"content", "output"}), row["id"]
            if call.id in strings(following["request"], ids):
                assert json.dumps(ours).count(json.dumps(call.id)) >= 2, row["id"]
        checked += bool(owed or results)
    assert checked >= 20
