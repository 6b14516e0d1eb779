"""Conversations as JSON."""

import json
import pickle

import pytest
from support.server import Say, call

from treadle import ConfigError, Image, Limits, ModelError, tool

PNG = Image(b"\x89PNG\r\n\x1a\n" + bytes(20))


def function_call(call_id, arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": "look.up", "arguments": arguments}}


def test_messages_go_to_json_and_back_with_nothing_lost(every_stage):
    look = tool(lambda: ["é" * 500, PNG], name="look")
    script = [Say("Looking.", [call("look")], reasoning="hm"), "Seen.", "Again."]
    agent = every_stage.agent(script, tools=[look], limits=Limits(result_chars=200))
    stored = json.dumps(every_stage.run(agent, ["Go.", PNG]).messages)
    later = every_stage.run(agent, "More.", history=json.loads(stored))
    assert later.messages[:-2] == json.loads(stored)
    assert every_stage.requests[2].turns[:-2] == every_stage.requests[1].turns


def test_openai_style_history_is_made_legal(every_stage):
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi \ud800"}]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [function_call("a"), function_call("b", "{oops")],
        },
        {"role": "tool", "tool_call_id": "b", "content": "second"},
        {"role": "assistant", "content": "", "tool_calls": [function_call("a")], "refusal": None},
        {"role": "tool", "tool_call_id": "a", "content": "third"},
        {"role": "assistant", "content": ""},
    ]
    every_stage.run(every_stage.agent(["Fine."]), history=history)
    [request] = every_stage.requests
    assert request.instructions == "Be brief." and "not run" in request.results[0]
    assert request.results[1:] == ["second", "third"]


@pytest.mark.parametrize(
    "entry",
    [
        "text",
        {"role": "robot"},
        {"role": "tool", "tool_call_id": "lost", "content": "x"},
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}],
        },
    ],
)
def test_a_message_that_cannot_be_used_is_named(stage, entry):
    with pytest.raises(ConfigError, match=r"history\[1\]"):
        stage.run(stage.agent([]), history=[{"role": "user", "content": "Hi."}, entry])


@pytest.mark.parametrize(
    "ending", [Say("Half", [call("look")], "length"), Say("No.", stop="refusal"), "", call("look")]
)
def test_the_messages_of_any_ending_are_valid_history(every_stage, ending):
    look = tool(lambda: 1, name="look", effect="read")
    agent = every_stage.agent(
        lambda seen: "Fine." if "More." in seen.prompts[-1] else ending, tools=[look], limits=Limits(calls=0)
    )
    try:
        result = every_stage.run(agent)
    except ModelError as error:
        result = pickle.loads(pickle.dumps(error)).result
    assert result.status != "done"
    assert every_stage.run(agent, "More.", history=result.messages).text == "Fine."
