"""What an agent does when the model or the network misbehaves, on every protocol, plain and streamed."""

import itertools
import json
import time
from dataclasses import dataclass

import pytest
from support.replies import render, signature
from support.server import PROTOCOLS, Call, Drop, Fail, Raw, Say, Server, call

from treadle import Agent, Image, ModelError, Retrying, TextDelta, Unfinished
from treadle.models import _retry


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(_retry, "_FIRST_DELAY_S", 0.001)


@pytest.fixture(scope="module")
def shared_server():
    with Server() as server:
        yield server


class Trial:
    """Runs an agent with one tool, `add`, against a script."""

    def __init__(self, server, protocol, stream):
        self.server, self.protocol, self.stream = server, protocol, stream
        self.requests, self.added, self.events = server.requests, [], []
        server.requests.clear()
        server.rejected.clear()

    def add(self, a: int = 0, b: int = 0) -> int:
        """Add two numbers."""
        self.added.append((a, b))
        return a + b

    async def __call__(self, *script, model=None, history=(), prompt="Add them.", **options):
        self.server.script = list(script)
        agent = Agent(model or self.server.model(self.protocol), **{"tools": [self.add], **options})
        try:
            if not self.stream:
                return await agent.run(prompt, history=history)
            self.events = [event async for event in agent.stream(prompt, history=history)]
            return self.events[-1].result
        finally:
            assert self.server.rejected == []


@pytest.fixture(params=itertools.product(PROTOCOLS, ("plain", "streamed")), ids="-".join)
def run(request, shared_server):
    return Trial(shared_server, request.param[0], request.param[1] == "streamed")


ADD = call("add", a=1, b=2)


async def test_a_tool_loop_ends_in_an_answer_and_counts_its_tokens(run):
    result = await run(Say("Adding.", [ADD], usage=(100, 10, 60)), Say("It is 3.", usage=(200, 5)))
    assert (result.text, run.added, run.requests[1].results) == ("It is 3.", [(1, 2)], ["3"])
    assert (result.usage.input_tokens, result.usage.cached_tokens, result.usage.output_tokens) == (
        300,
        60,
        15,
    )
    assert all(seen.stream == run.stream for seen in run.requests)


@pytest.mark.parametrize("name", ["subtract", "functions.add two", ""])
async def test_a_call_of_an_unknown_tool_is_told_the_real_ones(run, name):
    result = await run(call(name, a=1), "Sorry.")
    assert (result.text, run.added) == ("Sorry.", [])
    assert "add" in run.requests[1].results[0]


@pytest.mark.parametrize("arguments", ["", "null"])
async def test_empty_arguments_mean_none(run, arguments):
    await run(Call("add", arguments), "Done.")
    assert run.added == [(0, 0)]


@pytest.mark.parametrize("arguments", ['{"a": 41, "b"', "[41]", '{"a": 41, "a": 2}'])
async def test_unreadable_arguments_run_nothing_and_go_back_in_a_legal_form(run, arguments):
    result = await run(Call("add", arguments), ADD, "Done.")
    assert (result.text, run.added) == ("Done.", [(1, 2)])
    assert run.requests[1].turns[1].calls[0][2] == {}
    assert "41" in run.requests[1].results[0]


@pytest.mark.parametrize(("arguments", "named"), [({"a": "many"}, "a"), ({"a": 1, "bee": 2}, "bee")])
async def test_arguments_that_do_not_fit_are_named(run, arguments, named):
    result = await run(Call("add", arguments), "Sorry.")
    assert (result.calls[0].outcome, run.added) == ("error", [])
    assert named in run.requests[1].results[0]


@pytest.mark.parametrize("call_id", ["", "same"])
async def test_calls_with_missing_or_clashing_ids_each_run_and_get_their_own_result(run, call_id):
    first, second, third = (Call("add", {"a": a}, call_id) for a in (1, 2, 3))
    await run(Say(calls=[first, second], reasoning="hm"), third, "Done.")
    assert run.requests[2].results == ["1", "2", "3"]


async def test_whole_calls_run_though_the_reason_does_not_mention_them(run):
    await run(Say(calls=[ADD], stop="end"), "Done.")
    assert run.added == [(1, 2)]


async def test_a_reply_that_announces_calls_and_holds_none_is_no_answer(run):
    lost = {"gemini": "MALFORMED_FUNCTION_CALL", "openai-responses": "steered"}.get(
        run.protocol, "tool_calls"
    )
    assert (await run(Say("Adding.", stop=lost), "Done.")).text == "Done."


async def test_a_reason_that_we_do_not_know_is_never_done(run):
    with pytest.raises(ModelError, match="novel"):
        await run(*[Say("An answer?", [ADD], stop="novel")] * 10)
    assert run.added == []


@pytest.mark.parametrize("text", ["", "Half an ans"])
@pytest.mark.parametrize("calls", [[], [ADD], [ADD, Call("add", '{"a"')]])
async def test_a_cut_off_reply_is_truncated_and_runs_nothing(run, text, calls):
    result = await run(Say(text, calls, stop="length"))
    assert (result.status, result.partial, run.added) == ("truncated", text, [])
    with pytest.raises(Unfinished):
        _ = result.text


async def test_a_filtered_reply_is_refused_though_text_came_first(run):
    result = await run(Say("Well,", [ADD], stop="refusal"))
    assert (result.status, run.added) == ("refused", [])


async def test_an_empty_reply_is_asked_again_a_few_times(run):
    assert (await run(Say(), Say(" \n", reasoning="hm"), "Done.")).text == "Done."
    run.requests.clear()
    with pytest.raises(ModelError) as caught:
        await run(*[Say()] * 10)
    assert caught.value.result.status == "failed"
    assert 2 <= len(run.requests) <= 5


async def test_a_call_written_as_text_is_asked_again_and_then_names_the_fix(run):
    text = "<tool_call><function=add><parameter=a>7</parameter></function></tool_call>"
    assert (await run(text, ADD, "Done.")).text == "Done."
    with pytest.raises(ModelError, match="--enable-auto-tool-choice"):
        await run(*[text] * 10)


async def test_a_call_that_the_vendor_rejected_goes_back_to_the_model(run):
    rejected = {"error": {"code": "tool_use_failed", "message": "Bad schema.", "failed_generation": "add(x)"}}
    assert (await run(Raw(rejected, 400), "Done.")).text == "Done."
    assert "add(x)" in run.requests[1].prompts[-1]


async def test_the_same_calls_for_ever_end_at_the_repeats_limit(run):
    result = await run(*[ADD] * 20)
    assert (result.status, result.reason) == ("limit", "repeats")


async def test_signed_reasoning_goes_back_in_every_later_request_also_after_a_save_and_load(run):
    result = await run(
        Say(calls=[ADD], reasoning="first"), Say(calls=[call("add")], reasoning="next"), "Done."
    )
    history = json.loads(json.dumps(result.messages))
    await run("Again.", history=history)
    assert [seen.raw.count(signature("first").encode()) for seen in run.requests] == [0, 1, 1, 1]


async def test_signed_reasoning_that_the_vendor_no_longer_takes_is_left_out(run):
    stale = Fail(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    assert (await run(Say(calls=[ADD], reasoning="hm"), stale, "Done.")).text == "Done."
    assert [signature("hm").encode() in seen.raw for seen in run.requests] == [False, True, False]
    with pytest.raises(ModelError, match="Invalid `signature`"):
        await run(stale, "Never.")


async def test_a_typed_answer_works_beside_tools_and_an_invalid_one_goes_back(run):
    @dataclass
    class Sum:
        total: int

    result = await run(ADD, call("final_answer", total="three"), call("final_answer", total=3), output=Sum)
    assert result.output == Sum(3)
    assert "total" in run.requests[2].results[1]


async def test_each_request_begins_with_the_bytes_of_the_last(run):
    script = Say("A", [ADD], reasoning="hm"), Say(), [call("add", a=2), call("add", a=3)], "Done."
    result = await run(*script, instructions="Be brief.", tool_choice="required")
    await run("Again.", history=result.messages, instructions="Be brief.")
    assert len(run.requests) == 5
    for earlier, later in itertools.pairwise(run.requests):
        (history,) = (earlier.body[key] for key in ("messages", "input", "contents") if key in earlier.body)
        encoded = json.dumps(history, separators=(",", ":"), ensure_ascii=False).encode()[:-1]
        assert later.raw.startswith(earlier.raw[: earlier.raw.index(encoded) + len(encoded)])


async def test_images_reach_the_model_from_prompts_and_from_tools(run):
    picture = Image(b"\x89PNG" + bytes(20))

    def draw() -> Image:
        """Draw."""
        return picture

    await run(call("draw"), "Done.", prompt=["Like this:", picture], tools=[draw])
    assert [sum(turn.images for turn in seen.turns) for seen in run.requests] == [1, 2]


@pytest.mark.parametrize("other", PROTOCOLS)
async def test_a_conversation_continues_on_every_other_protocol(run, other):
    calls = [Call("add", {"a": 1}, "functions.add:0"), Call("no.such", "{", "")]
    result = await run(Say("Adding.", calls, reasoning="hm"), Say("It is 1.", reasoning="so"))
    result = await run(ADD, "It is 3.", model=run.server.model(other), history=result.messages)
    last = run.requests[-1]
    assert (result.text, last.protocol, last.results[::2]) == ("It is 3.", other, ["1", "3"])
    assert (signature("hm").encode() in last.raw) == (other == run.protocol)


@pytest.mark.parametrize("other", PROTOCOLS)
async def test_a_run_falls_back_to_another_vendor_in_mid_run(run, other):
    with Server(["It is 3."]) as spare:
        models = [run.server.model(run.protocol, retries=1, api_key="first-key"), spare.model(other)]
        result = await run(Say(calls=[ADD], reasoning="hm"), Fail(503), Fail(503), model=models)
    (seen,) = spare.requests
    assert (result.text, run.added, seen.results, spare.rejected) == ("It is 3.", [(1, 2)], ["3"], [])
    assert signature("hm").encode() not in seen.raw
    assert "first-key" not in str(seen.headers)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_paused_turn_goes_back_as_it_is(shared_server, stream):
    run = Trial(shared_server, "anthropic", stream)
    assert (await run(Say("Searching.", stop="pause"), "Found.")).text == "Found."
    last = run.requests[1].body["messages"][-1]
    assert (last["role"], [block["type"] for block in last["content"]]) == (
        "assistant",
        ["text", "server_tool_use"],
    )


PASSING = {
    "rate limit": Fail(429),
    "unofficial 5xx": Fail(529),
    "error page": Raw("<html>Bad gateway</html>", 502),
    "dropped": Drop(),
    "empty body": Raw(""),
    "no reply in the body": Raw({"id": "x"}),
    "page under 200": Raw("<html>Please wait</html>"),
    **{cut: Say("Never seen.", [call("add", a=99)], cut=cut) for cut in ("close", "reset", "error")},
}


@pytest.mark.parametrize("failure", PASSING)
async def test_a_passing_failure_repeats_the_request_and_nothing_else(run, failure):
    result = await run(ADD, PASSING[failure], "It is 3.")
    assert (result.text, result.steps, run.added) == ("It is 3.", 2, [(1, 2)])
    assert run.requests[1].raw == run.requests[2].raw
    assert "Never" not in repr(result.messages)
    if run.stream:
        retried = next(at for at, event in enumerate(run.events) if isinstance(event, Retrying))
        assert "".join(e.text for e in run.events[retried:] if isinstance(e, TextDelta)) == "It is 3."


async def test_retries_are_bounded_for_each_model_call(run):
    assert (await run(*[Fail()] * 3, ADD, *[Fail()] * 3, "Done.")).text == "Done."
    run.requests.clear()
    with pytest.raises(ModelError, match="Down"):
        await run(*[Fail(500, "Down.")] * 10)
    assert len(run.requests) == 4


async def test_the_vendors_wait_is_honoured_unless_it_is_over_a_minute(run):
    started = time.monotonic()
    await run(Fail(429, headers={"Retry-After": "0.1"}), "Done.")
    assert time.monotonic() - started >= 0.1
    with pytest.raises(ModelError, match="3600"):
        await run(Fail(429, headers={"Retry-After": "3600"}), "Never.")


@pytest.mark.parametrize(
    "failure",
    [
        *(Fail(401, "No."), Fail(400, "No."), Fail(402, "No."), Fail(429, "No.", "insufficient_quota")),
        Raw({"error": {"message": "No.", "code": 401}}),
    ],
)
async def test_a_failure_that_waiting_can_not_mend_fails_at_once(run, failure):
    with pytest.raises(ModelError, match=r"No\.") as caught:
        await run(failure, "Never.")
    assert (caught.value.result.status, len(run.requests)) == ("failed", 1)


async def test_a_stream_may_come_where_json_was_asked_for_and_the_other_way_round(run):
    assert (await run(Raw(render(run.protocol, Say("It is 3."), not run.stream)))).text == "It is 3."
    if run.stream:
        assert "".join(event.text for event in run.events if isinstance(event, TextDelta)) == "It is 3."


@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_in_think_tags_is_no_answer(shared_server, stream):
    run = Trial(shared_server, "openai-chat", stream)
    assert (await run("<think>Hm.</think>", "<think>1 + 2</think>\n\nIt is 3.")).text == "It is 3."
