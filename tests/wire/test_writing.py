"""Messages in, requests out: legal for the strictest vendor, and the same bytes every time."""

import gc
import json
import re
import weakref
from collections.abc import Iterator

import pytest
from pydantic import TypeAdapter
from support.replies import render, signature
from support.requests import Refused, Seen, read_request
from support.server import PROTOCOLS, Say
from support.server import Call as Scripted
from support.wire import ADD, body_of, encoded, model_for, read

from treadle.core._exchange import Declaration, Request
from treadle.core._messages import Assistant, Call, Image, Results, ToolResult, User

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

PICTURE = Image(b"\x89PNG" + bytes(3000))
HELLO = User(("Hello",))
ODD_IDS = ("functions.add:0", "functions.add:1", "x" * 300, "é")
AWKWARD = (
    Assistant("Welcome."),
    User(("", " ")),
    User(("Look \ud800", PICTURE, "")),
    Assistant(""),
    Assistant(
        " ", tuple(Call(id, name, {}) for id, name in zip(ODD_IDS, ("a.b", "", "9", "n" * 99), strict=True))
    ),
    Results(tuple(ToolResult(id, "a.b", "", "error", (PICTURE,) * (id == "é")) for id in ODD_IDS)),
    User(("Never mind",)),
    Assistant("One."),
    Assistant("Two.", (Call("c", "add", {"a": 1}),)),
    Results((ToolResult("c", "add", "3", images=(PICTURE,)),)),
)


def as_seen(model, request, **options):
    """The request as the scripted server reads it. That raises where a vendor would refuse it."""
    seen = Seen(model._codec.path(False), {"anthropic-version": ""}, encoded(model, request, **options))
    read_request(seen)
    return seen


def signed_turn(model, protocol):
    say = Say("Adding.", [Scripted("add", {"a": 1}, "c1")], reasoning="hm")
    return read(model, *render(protocol, say, True))[0].message, Results((ToolResult("c1", "add", "3"),))


@pytest.mark.parametrize("vendor", [*PROTOCOLS, "mistral", "deepseek", "google"])
def test_an_awkward_history_is_sent_in_a_form_that_the_strictest_vendor_accepts(vendor):
    for length in (2, 3, 4, 6, 7, 8, 10):
        seen = as_seen(model_for(vendor), Request(AWKWARD[:length], " "))
    assert sum(turn.images for turn in seen.turns) == 3
    assert len(seen.results) == 5


@every_protocol
def test_the_scripted_server_refuses_a_call_without_its_result(protocol):
    with pytest.raises(Refused, match="calls without results"):
        as_seen(model_for(protocol), Request((HELLO, AWKWARD[-2], HELLO)))


def test_mistral_gets_ids_of_nine_characters_and_no_user_straight_after_a_tool():
    seen = as_seen(model_for("mistral"), Request(AWKWARD))
    assert all(re.fullmatch("[A-Za-z0-9]{9}", turn.id) for turn in seen.turns if turn.role == "tool")
    assert "tool user" not in " ".join(turn.role for turn in seen.turns)


def test_an_id_that_carries_a_signature_goes_back_whole_to_its_own_server_only():
    model, call_id = model_for("openai-chat"), "call_1__thought__" + "A+/" * 50
    message = read(model, *render("openai-chat", Say(calls=[Scripted("add", {}, call_id)]), False))[0].message
    request = Request((HELLO, message, Results((ToolResult(call_id, "add", "3"),))))
    assert as_seen(model, request).turns[-1].id == call_id
    assert len(as_seen(model_for("groq"), request).turns[-1].id) <= 40


@every_protocol
def test_signatures_go_only_to_the_server_that_made_them(protocol):
    model = model_for(protocol)
    request = Request((HELLO, *signed_turn(model, protocol)))
    elsewhere = type(model)(model.name, base_url="http://127.0.0.1:10")
    assert signature("hm").encode() in as_seen(model_for(protocol), request).raw
    assert signature("hm").encode() not in as_seen(elsewhere, request).raw


@every_protocol
def test_a_signed_turn_is_sent_with_its_text_and_ids_as_they_now_stand(protocol):
    model = model_for(protocol)
    message, _ = signed_turn(model, protocol)
    assert "Adding." not in json.dumps(message.native.data)
    changed = Assistant("Edited since.", (Call("new", "add", {"a": 2}),), message.native)
    seen = as_seen(model, Request((HELLO, changed, Results((ToolResult("new", "add", "3"),)))))
    assert (seen.turns[1].text, seen.turns[1].calls) == ("Edited since.", [("new", "add", {"a": 2})])


@every_protocol
def test_preparing_step_by_step_gives_the_bytes_of_preparing_at_once_and_bounds_them(protocol):
    model, previous = model_for(protocol), None
    steps = [AWKWARD[:length] for length in (2, 3, 6, 7, 10, 7)] + [(*AWKWARD[:3], HELLO), (HELLO,)]
    for messages in steps:
        request = Request(messages, "Be brief.", (ADD,), "add")
        previous = model.prepare(request, previous)
        body = model._codec.body(previous, stream=True, cap=10**9)
        assert body == encoded(model_for(protocol), request, stream=True, cap=10**9)
        assert 0 <= previous.size - (len(body) - previous.images * 4008) < 400


@every_protocol
def test_a_model_keeps_no_declaration_that_is_no_longer_offered(protocol):
    model, tool = model_for(protocol), Declaration("once", "", {"type": "object"})
    model.prepare(Request((HELLO,), tools=(tool,)))
    model.prepare(Request((HELLO,), tools=(ADD,)))
    tool = weakref.ref(tool)
    gc.collect()
    assert tool() is None


@every_protocol
@pytest.mark.parametrize("choice", ["auto", "none", "required", "add"])
def test_tool_choice_is_sent_only_with_tools(protocol, choice):
    assert as_seen(model_for(protocol), Request((HELLO,), "", (ADD,), choice)).tool_choice == choice
    assert as_seen(model_for(protocol), Request((HELLO,), "", (), choice)).tool_choice == "auto"


@every_protocol
def test_a_schema_with_alternatives_at_its_root_is_flattened(protocol):
    schema = {
        "$defs": {"ById": {"properties": {"id": {"type": "integer"}}, "required": ["id"]}},
        "oneOf": [{"$ref": "#/$defs/ById"}, {"properties": {"tags": {"type": "array"}, "const": {}}}],
    }
    sent = as_seen(model_for(protocol), Request((HELLO,), tools=(Declaration("find", "", schema),))).tools[
        "find"
    ]
    assert sent["properties"] == {
        "id": {"type": "integer"},
        "tags": {"type": "array", "items": {}},
        "const": {},
    }
    assert "required" not in sent
    assert "oneOf" in schema


@every_protocol
@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ({"type": ["array", "null"]}, {"type": ["array", "null"], "items": {}}),
        ({"items": [{}], "additionalItems": False}, {"prefixItems": [{}], "items": False}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"maximum": 9, "exclusiveMaximum": False}, {"maximum": 9}),
    ],
)
def test_a_schema_is_sent_in_the_spelling_that_vendors_take(protocol, written, sent):
    tool = Declaration("find", "", {"properties": {"v": written}})
    assert as_seen(model_for(protocol), Request((HELLO,), tools=(tool,))).tools["find"]["properties"] == {
        "v": sent
    }
    assert written != sent


@every_protocol
@pytest.mark.parametrize(
    "settings", [{"max_tokens": 5000, "n": 4}, {"max_completion_tokens": 5000}, {"max_output_tokens": 5000}]
)
def test_a_budgets_cap_overrides_the_settings_under_any_spelling(protocol, settings):
    model = model_for(protocol, settings=settings)
    assert model.max_output_tokens == as_seen(model, Request((HELLO,))).max_output_tokens == 5000
    capped = as_seen(model, Request((HELLO,)), cap=300)
    assert capped.max_output_tokens == 300
    assert b"5000" not in capped.raw
    assert protocol == "gemini" or "n" not in capped.body


def test_geminis_settings_may_be_in_snake_case():
    config = {"max_output_tokens": 5000, "candidate_count": 3, "top_k": 2}
    body = body_of(model_for("gemini", settings={"generation_config": config}), HELLO, cap=300)
    assert body["generationConfig"] == {"topK": 2, "maxOutputTokens": 300}


@pytest.mark.parametrize(("cap", "budget"), [(None, 40_000), (4000, 2000), (1500, 1024), (500, None)])
def test_a_thinking_budget_shrinks_to_fit_the_cap(cap, budget):
    model = model_for("anthropic", settings={"thinking": {"type": "enabled", "budget_tokens": 40_000}})
    seen = as_seen(model, Request((HELLO,), "", (ADD,), "required"), cap=cap)
    assert seen.body.get("thinking", {}).get("budget_tokens") == budget


@every_protocol
def test_a_vendors_own_tools_in_the_settings_go_beside_the_agents(protocol):
    body = body_of(model_for(protocol, settings={"tools": [{"type": "search"}]}), HELLO, tools=(ADD,))
    assert body["tools"][1:] == [{"type": "search"}]


def test_anthropic_requests_mark_the_tools_and_the_history_for_caching():
    marker = {"type": "ephemeral"}
    body = body_of(model_for("anthropic"), HELLO, tools=(ADD,))
    assert body["cache_control"] == body["tools"][-1]["cache_control"] == marker
    assert body_of(model_for("anthropic"), HELLO, instructions="Hi")["system"][-1]["cache_control"] == marker
    unmarked = model_for("anthropic", settings={"cache_control": None})
    assert b"cache_control" not in encoded(unmarked, Request((HELLO,), "Hi", (ADD,)))


def test_responses_requests_store_nothing():
    body = body_of(model_for("openai"), HELLO)
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])


def consumed(value):
    """Pydantic checks an iterable only as it is read."""
    if isinstance(value, dict):
        return {key: consumed(item) for key, item in value.items()}
    return [consumed(item) for item in value] if isinstance(value, list | Iterator) else value


def sample_bodies(protocol, name="test"):
    model = model_for(protocol, name, max_output_tokens=100)
    messages = (*AWKWARD, *(signed_turn(model, protocol) if protocol != "openai-chat" else ()))
    for choice in ("auto", "none", "required", "add"):
        yield body_of(model, *messages, instructions="Hi", tools=(ADD,), tool_choice=choice, stream=True)


@pytest.mark.parametrize(
    ("protocol", "module", "name"),
    [
        ("openai-chat", "openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming"),
        (
            "openai-responses",
            "openai.types.responses.response_create_params",
            "ResponseCreateParamsStreaming",
        ),
        ("anthropic", "anthropic.types.message_create_params", "MessageCreateParamsStreaming"),
    ],
)
def test_requests_fit_the_official_sdks_types_with_no_field_left_over(protocol, module, name):
    adapter = TypeAdapter(getattr(__import__(module, fromlist=[name]), name))
    for body in sample_bodies(protocol):
        assert consumed(adapter.validate_python(body)) == body


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "gemini-3-pro"])
def test_gemini_requests_fit_the_official_sdks_types_with_no_field_left_over(name):
    from google.genai import types

    for body in sample_bodies("gemini", name):
        contents = [types.Content.model_validate_json(json.dumps(each)) for each in body.pop("contents")]
        config = types.GenerateContentConfig.model_validate(body.pop("generationConfig") | body)
        assert config.tools[0].function_declarations[0].parameters_json_schema == ADD.parameters
        results = [
            part.function_response for each in contents for part in each.parts if part.function_response
        ]
        assert any(result.parts for result in results) == (name == "gemini-3-pro")
