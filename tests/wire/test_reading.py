"""Responses in, replies out: framing, stop reasons, arguments, and data that must go back."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.replies import render
from support.server import PROTOCOLS, Call, Say
from support.wire import body_of, decode, model_for, read, sse

from treadle.core._exchange import Fault, ReasoningDelta, TextDelta, Tokens
from treadle.core._messages import Results, ToolResult, User
from treadle.wire import _reader

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
both_ways = pytest.mark.parametrize("stream", [False, True])

RICH = Say("é 🙂\u2028next\x85line", [Call("add", {"a": "ü"}, "c1"), Call("add", {}, "c2")], reasoning="hm")


def written(protocol, say, stream):
    return b"".join(render(protocol, say, stream))


def chunk(delta, reason=None):
    return {"choices": [{"delta": delta, "finish_reason": reason}]}


@every_protocol
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_reads_the_same_however_it_is_framed_and_divided(protocol, newline):
    expected = decode(protocol, written(protocol, RICH, False))
    assert expected.message.text == RICH.text
    noise = b": comment\n\nid: 1\nretry: 5\n\nevent: ping\ndata: pong\n\ndata:\n\ndata: {}\n\ndata: null\n\n"
    events = [event.replace(b"\r\n", b"\n") for event in render(protocol, RICH, True)]
    data = b"\xef\xbb\xbf" + noise.join(events).replace(b"data: {", b"data:{\ndata: ")
    for escaped, raw in (
        (rb"\u00e9", "é"),
        (rb"\ud83d\ude42", "🙂"),
        (rb"\u2028", "\u2028"),
        (rb"\u0085", "\x85"),
    ):
        data = data.replace(escaped, raw.encode())
    data = data.replace(b"\n", newline)
    model = model_for(protocol)
    assert read(model, *(data[at : at + 1] for at in range(len(data))))[0] == expected
    for at in range(0, len(data), 7):
        assert read(model, data[:at], data[at:])[0] == expected


@pytest.mark.parametrize("odd", [b"\ndata: ", b"\rdata: ", b"\n: comment\ndata: ", b""])
@pytest.mark.parametrize("place", range(5))
def test_one_odd_event_in_a_burst_of_plain_ones_is_read_like_the_rest(place, odd):
    deltas = [*(chunk({"content": letter}) for letter in "abcd"), chunk({"content": "e"}, "stop")]
    events = [b"data: " + json.dumps(delta).encode() for delta in deltas]
    events[place] = events[place].replace(b"[", b"[" + odd)
    assert decode("openai-chat", b"\n\n".join([*events, b"data: [DONE]", b""])).message.text == "abcde"


@every_protocol
@both_ways
def test_a_response_cut_at_any_byte_is_a_passing_fault_or_already_whole(protocol, stream):
    model, data = model_for(protocol), written(protocol, RICH, stream)
    whole, faults = read(model, data)[0], 0
    for at in range(len(data)):
        try:
            reply = read(model, data[:at])[0]
        except Fault as fault:
            assert (fault.kind, fault.billed) == ("passing", True)
            faults += 1
        else:
            assert (reply.message, reply.stop) == (whole.message, whole.stop)
    assert faults > len(data) * 0.9


def mutated(value, draw):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 5)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = mutated(value[key], draw)
        return value
    return draw(
        st.sampled_from([None, 1, -1, 1e999, True, "", "x", "\ud800", [], [1], [None], {}, {"a": []}])
    )


@every_protocol
@both_ways
@settings(max_examples=150, derandomize=True, deadline=None)
@given(data=st.data())
def test_json_of_any_shape_gives_a_fault_or_a_reply_that_can_be_sent_back(protocol, stream, data):
    chunks = [
        chunk.split(b"data: ")[-1] for chunk in render(protocol, RICH, stream) if b"[DONE]" not in chunk
    ]
    events = [json.loads(chunk) for chunk in chunks]
    at = data.draw(st.integers(0, len(events) - 1))
    events[at] = mutated(events[at], data.draw)
    model = model_for(protocol)
    try:
        reply, deltas = read(
            model, sse(*map(json.dumps, events)) if stream else json.dumps(events[0]).encode()
        )
    except Fault:
        return
    assert all(delta.text.encode() for delta in deltas)
    results = Results(tuple(ToolResult(call.id, call.name, "ok") for call in reply.message.calls))
    assert body_of(model, User(("Hi",)), reply.message, results)


@every_protocol
@both_ways
@pytest.mark.parametrize(
    "arguments",
    [
        *(
            '{"a": 1',
            "[1]",
            "7",
            "{'a': 1}",
            '{"a": 1}{"a": 2}',
            '{"a": 1, "a": 2}',
            '{"a": {"b": 1, "b": 2}}',
        ),
        *('{"a": NaN}', '{"a": 1e999}', r'{"a": "\ud83d"}', r'{"\udc00": 1}', '{"a": 1,}'),
        '{"a": ' + "[" * 70 + "]" * 70 + "}",
    ],
)
def test_unreadable_arguments_are_a_fault_of_that_call_alone(protocol, stream, arguments):
    say = Say(calls=[Call("add", arguments, "c1"), Call("add", {"a": 1}, "c2")])
    bad, good = decode(protocol, written(protocol, say, stream)).message.calls
    assert (bad.arguments, good.arguments, good.fault) == ({}, {"a": 1}, "")
    assert arguments[:6] in bad.fault.partition("You sent: ")[2]


@every_protocol
@both_ways
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("", {}),
        (" ", {}),
        ("null", {}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        (f'{{"a": {2**70}}}', {"a": 2**70}),
    ],
)
def test_arguments_in_an_odd_form_with_one_meaning_are_taken(protocol, stream, sent, meant):
    (call,) = decode(protocol, written(protocol, Say(calls=[Call("add", sent, "c1")]), stream)).message.calls
    assert (call.arguments, call.fault) == (meant, "")


def test_arguments_nested_far_too_deep_are_refused_and_quoted_briefly():
    say = Say(calls=[Call("add", "[" * 1_000_000, "c1")])
    (call,) = decode("openai-chat", written("openai-chat", say, False)).message.calls
    assert "nested over 64" in call.fault
    assert len(call.fault) < 2500


@every_protocol
def test_half_characters_in_text_are_joined_or_replaced(protocol):
    reply, deltas = read(model_for(protocol), written(protocol, Say(["a\ud83d", "\ude42 \ud800"]), True))
    assert reply.message.text == "a🙂 \ufffd"
    assert all(delta.text.encode() for delta in deltas)


@every_protocol
@both_ways
def test_cached_tokens_count_as_input(protocol, stream):
    reply = decode(protocol, written(protocol, Say("Hi", usage=(2004, 20, 2000)), stream))
    assert reply.tokens == Tokens(2004, 20, 2000)


def test_reasoning_left_out_of_completion_tokens_still_counts():
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 112}
    assert decode("xai", sse(chunk({"content": "Hi"}, "stop"), {"usage": usage})).tokens.output == 102


@every_protocol
@both_ways
def test_an_unknown_stop_reason_is_unusable_and_keeps_no_call(protocol, stream):
    reply = decode(protocol, written(protocol, Say("Hi", [Call("add", {}, "c1")], stop="novel"), stream))
    assert (reply.stop, reply.message.calls) == ("unusable", ())
    assert "novel" in reply.detail


@every_protocol
@both_ways
def test_a_reply_with_nothing_to_echo_has_no_native_data(protocol, stream):
    assert (
        decode(protocol, written(protocol, Say("Hi", [Call("add", {}, "c1")]), stream)).message.native is None
    )


def test_an_output_item_of_no_type_is_not_kept():
    assert decode("openai", b'{"status": "completed", "output": [{"type": null}]}').message.native is None


def test_a_later_finish_reason_does_not_make_a_cut_reply_whole():
    assert decode("openrouter", sse(chunk({"content": "Hi"}, "length"), chunk({}, "stop"))).stop == "length"


def test_a_refusal_in_its_own_field_is_a_refusal():
    reply = decode("openai-chat", sse(chunk({"refusal": "I can"}), chunk({"refusal": "'t."}, "stop")))
    assert reply.stop == "refusal"
    assert "I can't." in reply.detail


def test_gemini_tells_the_model_about_its_malformed_call():
    candidate = {"finishReason": "MALFORMED_FUNCTION_CALL", "finishMessage": "Malformed: add(a="}
    reply = decode("gemini", json.dumps({"candidates": [candidate]}).encode())
    assert reply.stop == "unusable"
    assert "add(a=" in reply.feedback


def test_a_response_past_the_size_cap_is_refused(monkeypatch):
    monkeypatch.setattr(_reader, "MAX_RESPONSE_BYTES", 2**20)
    with pytest.raises(Fault, match="over 1 MiB") as caught:
        decode("openai-chat", b"data: ", *[b"x" * 2**16] * 17)
    assert caught.value.kind == "fatal"


def test_reasoning_that_came_in_pieces_goes_back_whole():
    def detail(**fields):
        return chunk({"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]})

    model = model_for("openrouter")
    encrypted = {"type": "reasoning.encrypted", "index": 1, "data": "xyz"}
    call = {"id": "c1", "function": {"name": "add"}, "extra_content": {"google": {"thought_signature": "t"}}}
    stream = sse(
        *(chunk({"reasoning_content": piece}) for piece in ("one ", "two")),
        *(detail(text="one ", signature=""), detail(text="two"), detail(signature="sig")),
        chunk({"reasoning_details": [encrypted], "tool_calls": [call]}, "tool_calls"),
    )
    message = read(model, stream)[0].message
    sent = body_of(model, User(("Hi",)), message, Results((ToolResult("c1", "add", "3"),)))["messages"][1]
    text = {"type": "reasoning.text", "index": 0, "text": "one two", "signature": "sig"}
    assert (sent["reasoning_content"], sent["reasoning_details"]) == ("one two", [text, encrypted])
    assert sent["tool_calls"][0]["extra_content"] == call["extra_content"]


def fragment(index=None, id=None, name=None, arguments=None):
    function = {key: value for key, value in (("name", name), ("arguments", arguments)) if value is not None}
    return {"index": index, "id": id, "function": function}


f = fragment
A1, A2 = '{"a":1}', '{"a":2}'
FRAGMENTS = {
    "mixed, by index": [
        f(0, "x", "p"),
        f(1, "y", "q"),
        f(0, None, None, '{"a"'),
        f(1, None, None, A2),
        f(0, None, None, ":1}"),
    ],
    "mixed, by id": [f(None, "x", "p", '{"a"'), f(None, "y", "q", A2), f(None, "x", None, ":1}")],
    "mixed, by id under one index": [f(0, "x", "p", '{"a"'), f(0, "y", "q", A2), f(0, "x", None, ":1}")],
    "mixed, by name": [f(None, None, "p", '{"a"'), f(None, None, "q", A2), f(None, None, "p", ":1}")],
    "by order alone": [f(name="p"), f(arguments=A1), f(name="q", arguments='{"a"'), f(arguments=":2}")],
    "one index for all": [f(0, "x", "p"), f(0, None, None, A1), f(0, "y", "q"), f(0, None, None, A2)],
    "one id for all": [f(0, "x", "p"), f(1, "x", "q"), f(0, "x", None, A1), f(1, "x", None, A2)],
    "one id and index for all": [f(0, "x", "p", A1), f(0, "x", "q", A2)],
    "headings repeated": [
        f(0, "x", "p", '{"a"'),
        f(0, "x", "p", ":1}"),
        f(0, "x", "p", ""),
        f(1, "y", "q", A2),
    ],
    "an id for each fragment": [f(0, "x", "p", '{"a"'), f(0, "z", None, ":1}"), f(1, "y", "q", A2)],
    "the name last": [f(0, "x", None, A1), f(0, None, "p"), f(1, None, "q", A2), f(1, "y")],
    "indexes only after the headings": [
        f(None, "x", "p"),
        f(None, "y", "q"),
        f(0, None, None, A1),
        f(1, None, None, A2),
    ],
    "indexes out of order": [f(5, "y", "q", A2), f(1, "x", "p", A1)],
    "objects": [f(0, "x", "p", {"a": 1}), f(0, "y", "q", {"a": 2}), f(2, "", "", "")],
}


def assembled(fragments):
    stream = sse(*(chunk({"tool_calls": [each]}) for each in fragments), chunk({}, "stop"), "[DONE]")
    return [(call.name, call.arguments) for call in decode("openai-chat", stream).message.calls]


@pytest.mark.parametrize("habit", FRAGMENTS)
def test_fragments_join_by_whichever_marks_they_bear(habit):
    assert assembled(FRAGMENTS[habit]) == [("p", {"a": 1}), ("q", {"a": 2})]


@pytest.mark.parametrize("marks", [(None, None), (0, None), (None, "x"), (0, "x")])
def test_two_calls_of_one_tool_with_the_same_marks_never_merge(marks):
    assert assembled([f(*marks, "p", A1)] * 2) == [("p", {"a": 1})] * 2
    assert assembled([f(*marks, "p", ""), f(marks[0], arguments=A1)] * 2) == [("p", {"a": 1})] * 2


def test_a_bare_heading_is_a_second_call_in_the_same_chunk_and_a_repeat_in_a_later_one():
    heading = f(0, "x", "p", "")
    together = sse(chunk({"tool_calls": [heading, heading]}, "tool_calls"))
    assert len(decode("openai-chat", together).message.calls) == 2
    assert assembled([heading, heading]) == [("p", {})]


def test_a_last_chunk_that_repeats_the_whole_message_adds_nothing():
    message = {"content": "Hi", "tool_calls": [f(0, "x", "p", "{}")]}
    last = {"choices": [{"delta": {}, "message": message, "finish_reason": "stop"}]}
    assert decode("openai-chat", sse(chunk(message), last)) == decode("openai-chat", sse(last))
    assert len(decode("openai-chat", sse(last)).message.calls) == 1


def test_a_name_may_come_in_pieces():
    assert assembled([f(0, "x", "look"), f(0, None, "up"), f(0, None, None, "{}")]) == [("lookup", {})]


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=lookup><parameter=id>7</parameter></function></tool_call>",
        'Let me work it out.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        '<think>Easy.</think><tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call> Done.',
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]',
        '<|python_tag|>{"name": "add", "parameters": {"a": 1}}',
        '<function=add>{"a": 1}</function>',
        '{"name": "add", "parameters": {"a": 1}}',
        '{"name": "add", "arguments": {"a": 1}}\n{"name": "add", "arguments": {"a": 2}}',
        '```json\n{"name": "add", "arguments": {"a": 1}}\n```',
        '<think>Easy.</think>{"name": "add", "arguments": {"a": 1}}',
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
    ],
)
def test_a_call_written_as_text_is_no_answer_where_tools_were_offered(text):
    data = written("openai-chat", Say(text), False)
    reply = decode("openai-chat", data)
    assert reply.stop == "unusable"
    assert "--enable-auto-tool-choice" in reply.detail
    assert decode("openai-chat", data, tools=()).stop == "end"


@pytest.mark.parametrize(
    "text",
    [
        "Qwen wraps each call in <tool_call> and </tool_call>",
        'It writes <tool_call>{"name": "add"}</tool_call> and the server parses that.',
        'Like this:\n```xml\n<tool_call>{"name": "add", "arguments": {}}</tool_call>\n```',
        'Use `<function=add>{"a": 1}</function>`',
        '```json\n{"name": "add", "arguments": {}}\n```\nis how a call looks.',
        '{"name": "Ada", "arguments": ["for", "against"]}',
    ],
)
def test_an_answer_may_quote_call_markup(text):
    assert decode("openai-chat", written("openai-chat", Say(text), False)).stop == "end"


@pytest.mark.parametrize(
    ("content", "thought", "answer"),
    [
        ("<think>1 < 2 </thin</think>\n\nYes. </think>", "1 < 2 </thin", "Yes. </think>"),
        ("\n<think></think>Yes.", "", "\nYes."),
        ("<think>Hm.</think>\n", "Hm.", ""),
        ("<think>Hm.", "Hm.", ""),
        *((text, "", text) for text in ("R1 writes <think>Hm.</think>", " <thinker>", "<th", "<")),
    ],
)
def test_think_tags_that_open_the_text_hold_reasoning_however_it_is_divided(content, thought, answer):
    assert decode("together", written("openai-chat", Say(content), False)).message.text == answer
    for pieces in (list(content), *([content[:at], content[at:]] for at in range(len(content)))):
        stream = sse(*(chunk({"content": piece}) for piece in pieces), chunk({}, "stop"))
        reply, deltas = read(model_for("together"), stream)
        assert reply.message.text == answer
        assert "".join(delta.text for delta in deltas if isinstance(delta, TextDelta)) == answer
        assert "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)) == thought


@both_ways
def test_think_tags_go_back_only_to_the_server_that_wrote_them(stream):
    model, content = model_for("together"), "<think>Hm.</think>\n\nYes."
    message = read(model, written("openai-chat", Say(content), stream))[0].message
    for receiver, sent in ((model, content), (model_for("groq"), "Yes.")):
        turn = body_of(receiver, User(("Hi",)), message, User(("More",)))["messages"][1]
        assert turn == {"role": "assistant", "content": sent}


def block_start(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def block_delta(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


END_TURN = ({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"})
TOOL_USE = block_start(0, type="tool_use", name="add", input={})
TEXT = block_start(0, type="text", text="Hi")


@pytest.mark.parametrize(("start", "index"), [(TOOL_USE, 1), (TEXT, 1), (TEXT, None)])
def test_arguments_of_a_call_that_never_started_fail_the_attempt(start, index):
    with pytest.raises(Fault, match="never started"):
        decode("anthropic", sse(start, block_delta(index, partial_json=A1), *END_TURN))


def test_text_needs_no_start_of_its_block():
    message = decode("anthropic", sse(TOOL_USE, block_delta(1, text="Hi"), *END_TURN)).message
    assert (message.text, len(message.calls)) == ("Hi", 1)


def test_streamed_text_counts_where_the_last_event_leaves_it_out():
    delta = {"type": "response.output_text.delta", "delta": "Hi"}
    assert decode("openai", sse(delta, {"type": "response.completed", "response": {}})).message.text == "Hi"


def test_a_call_whose_streamed_arguments_went_missing_never_runs_on_its_defaults():
    item = {"type": "function_call", "name": "add", "arguments": ""}
    delta = {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": A1}
    with pytest.raises(Fault, match="ended before"):
        decode("openai", sse(delta, {"type": "response.completed", "response": {"output": [item]}}))


def test_geminis_unspecified_reason_is_no_reason():
    def piece(text, reason):
        return {"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": reason}]}

    first = piece("H", "FINISH_REASON_UNSPECIFIED")
    reply = decode("gemini", sse(first, piece("i", "STOP")))
    assert (reply.message.text, reply.stop) == ("Hi", "end")
    with pytest.raises(Fault, match="ended before"):
        decode("gemini", sse(first))
