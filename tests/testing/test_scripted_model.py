from dataclasses import dataclass
from datetime import date

import pytest

from treadle import Agent, ConfigError, Limits, ModelError, Price, TextDelta
from treadle.testing import ScriptedModel, call


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_replies_come_in_turn_and_requests_are_kept_as_they_were_sent():
    model = ScriptedModel([call("add", a=1, b=2), "It is 3."])
    assert Agent(model, tools=[add], instructions="Be brief.").run_sync("1 + 2?").text == "It is 3."
    first, second = model.requests
    assert (first.instructions, [m.text for m in first.messages]) == ("Be brief.", ["1 + 2?"])
    assert [(tool.name, tool.description) for tool in first.tools] == [("add", "Add two numbers.")]
    assert [result.text for result in second.messages[-1].results] == ["3"]


def test_a_list_is_one_reply_and_equal_calls_in_it_are_distinct():
    model = ScriptedModel([["Twice.", call("add", a=1, b=1), call("add", a=1, b=1)], "Done."])
    result = Agent(model, tools=[add]).run_sync("Go")
    assert (result.steps, len({each.id for each in result.calls})) == (2, 2)


def test_arguments_arrive_as_json_would_and_may_have_any_name():
    def book(tool: str, day: date) -> str:
        return f"{tool} on {day:%A}"

    model = ScriptedModel([call("book", tool="saw", day=date(2024, 1, 1)), "Done."])
    (booked,) = Agent(model, tools=[book]).run_sync("Go").calls
    assert (booked.arguments, booked.result) == ({"tool": "saw", "day": "2024-01-01"}, "saw on Monday")


@pytest.mark.parametrize("value", ["\ud800", float("nan")], ids=ascii)
def test_an_argument_that_json_forbids_goes_back_to_the_model_as_a_vendors_would(value):
    model = ScriptedModel([call("add", a=value, b=2), "Sorry."])
    (refused,) = Agent(model, tools=[add]).run_sync("Go").calls
    assert refused.outcome == "error" and "can't be read" in refused.result


def test_a_function_answers_one_request_or_all():
    def shout(request):
        return request.messages[-1].text.upper()

    assert Agent(ScriptedModel([shout])).run_sync("one").text == "ONE"
    assert [r.text for r in Agent(ScriptedModel(shout)).run_many_sync(["a", "b"])] == ["A", "B"]


def test_a_script_that_runs_out_fails_the_run_and_says_so():
    with pytest.raises(ModelError, match="no reply left for request 2"):
        Agent(ScriptedModel([call("add", a=1, b=2)]), tools=[add]).run_sync("Go")


@pytest.mark.parametrize("script", ["Hello", [42], [{"role": "assistant"}]])
def test_a_script_of_the_wrong_shape_is_explained(script):
    with pytest.raises(ConfigError, match="script"):
        Agent(ScriptedModel(script)).run_sync("Go")


async def test_a_streamed_reply_arrives_in_pieces_that_add_up():
    text = "  One two\nthree. "
    events = [event async for event in Agent(ScriptedModel([text])).stream("Go")]
    pieces = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(pieces) > 1 and "".join(pieces) == text


def test_a_typed_output_is_scripted_as_a_call_of_final_answer():
    @dataclass
    class Total:
        cents: int

    assert Agent(ScriptedModel([call("final_answer", cents=5)]), output=Total).run_sync("Go").output == Total(
        5
    )


def test_a_price_lets_a_test_reach_a_limit_in_dollars():
    model = ScriptedModel(lambda request: call("add", a=len(request.messages), b=1), price=Price(10, 10))
    result = Agent(model, tools=[add], limits=Limits(usd=0.02)).run_sync("Go")
    assert (result.status, result.reason) == ("limit", "usd")
    assert 0 < result.usage.usd <= 0.02
