"""An agent as another's tool."""

import asyncio

import pytest
from support.server import Fail, Say, call

from treadle import Agent, Approve, Context, Limits, Settle, testing, tool


@pytest.fixture
def refund(paid):
    def refund(cents: int) -> str:
        paid.append(cents)
        if cents == 0:
            raise TimeoutError
        return "paid"

    return refund


def parent_of(stage, child, script=None, **options):
    script = script or [call("billing", prompt="Refund."), "Done."]
    return stage.agent(script, tools=[child.as_tool("billing", "Handles money.")], **options)


def test_a_sub_agent_has_its_own_context_and_shares_deps_and_usage(stage):
    def who(context: Context):
        return context.deps

    child = stage.agent([call("who"), Say("It is acme.", usage=(100, 50))], tools=[who])
    child_requests = stage.requests
    result = stage.run(parent_of(stage, child), deps="acme")
    assert child_requests[1].prompts == ["Refund."] and child_requests[1].results == ["acme"]
    assert stage.requests[1].results == ["It is acme."]
    assert (result.steps, result.usage.input_tokens, result.usage.output_tokens) == (2, 130, 65)


def test_a_pause_two_levels_down_surfaces_and_resumes_from_the_journal(stage, refund, paid, tmp_path):
    inner = stage.agent([call("refund", cents=5), "Paid."], tools=[tool(refund, effect="destructive")])
    agent = parent_of(stage, parent_of(stage, inner), journal=tmp_path / "runs.db")
    [pending] = agent.get_sync(stage.run(agent, run_id="a").run_id).pending
    assert (pending.tool, pending.arguments, pending.reason, paid) == ("refund", {"cents": 5}, "approval", [])
    assert stage.resume(agent, "a", {pending.id: Approve()}).text == "Done." and paid == [5]


def test_the_parents_callback_answers_for_a_sub_agent_without_one(stage, refund, paid):
    child = stage.agent([call("refund", cents=5), "Paid."], tools=[tool(refund, effect="destructive")])
    assert stage.run(parent_of(stage, child, approve=lambda *_: Approve())).text == "Done." and paid == [5]


@pytest.mark.parametrize(("limits", "reason"), [(Limits(tokens=5000), "tokens"), (Limits(steps=2), "steps")])
def test_the_parents_limits_stop_a_sub_agent_which_goes_on_when_they_rise(
    stage, refund, paid, limits, reason
):
    child = stage.agent([Say(calls=[call("refund", cents=5)], usage=(2000, 2000)), "Paid."], tools=[refund])
    agent = parent_of(stage, child, limits=limits)
    result = stage.run(agent)
    assert (result.status, result.reason) == ("limit", reason)
    assert stage.resume(agent.replace(limits=Limits()), result).calls[0].result == "Paid." and paid == [5]


@pytest.mark.parametrize("ending", [Fail(400), Say("Half", stop="length")])
def test_an_unfinished_sub_agent_is_an_error_that_lists_its_writes(stage, refund, ending):
    child = stage.agent([call("refund", cents=5), ending], tools=[refund])
    [record] = stage.run(parent_of(stage, child)).calls
    assert (
        record.outcome == "error"
        and "did not finish" in record.result
        and '{"cents":5}): ok' in record.result
    )


def test_a_write_left_unknown_makes_the_parents_call_unknown(stage, refund, paid):
    child = stage.agent([call("refund", cents=0), "It may have worked."], tools=[refund])
    agent = parent_of(
        stage, child, [call("billing", prompt="Refund."), call("billing", prompt="Again."), "Done."]
    )
    paused = stage.run(agent)
    assert (paused.reason, paused.calls[0].outcome) == ("unknown", "unknown")
    assert stage.resume(agent, paused, {paused.pending[0].id: Settle("paid")}).text == "Done." and paid == [0]


async def test_cancelling_the_parent_lets_a_sub_agents_write_finish():
    started, sent = asyncio.Event(), []

    async def send():
        started.set()
        await asyncio.sleep(0.05)
        sent.append(1)

    child = Agent(testing.ScriptedModel([testing.call("send"), "Sent."]), tools=[send])
    agent = Agent(
        testing.ScriptedModel([testing.call("mail", prompt="Send."), "Done."]),
        tools=[child.as_tool("mail", "")],
    )
    task = asyncio.create_task(agent.run("Go."))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await task
    assert (await agent.resume(raised.value.result)).calls[0].result == "Sent." and sent == [1]


@pytest.mark.parametrize("is_later_run", [False, True])
@pytest.mark.parametrize("child_goes_first", [False, True])
def test_an_unknown_outcome_holds_a_tool_that_parent_and_sub_agent_share(
    stage, refund, paid, child_goes_first, is_later_run
):
    child = stage.agent([call("refund", cents=0), "Unsure."], tools=[refund])
    first, second = [call("refund", cents=0), call("billing", prompt="Refund.")][
        :: -1 if child_goes_first else 1
    ]
    agent = stage.agent(
        [first, *["Unsure."] * is_later_run, second], tools=[refund, child.as_tool("billing", "")]
    )
    result = stage.run(agent)
    if is_later_run:
        result = stage.run(agent, history=result.messages)
    assert (result.reason, paid) == ("unknown", [0])


def test_a_mistake_in_a_sub_agents_middleware_reaches_the_caller_and_repeats_no_write(stage, refund, paid):
    async def guard(request, next):
        assert len(request.messages) == 1, "guard"
        return await next(request)

    child = stage.agent([call("refund", cents=5)], tools=[refund], around_model=[guard])
    with pytest.raises(AssertionError, match="guard"):
        stage.run(parent_of(stage, child))
    assert paid == [5] and len(stage.requests) == 1


def test_a_middle_agents_limit_is_only_an_error_to_the_top(stage, refund):
    inner = stage.agent(lambda seen: call("refund", cents=len(seen.results) + 1), tools=[refund])
    result = stage.run(parent_of(stage, parent_of(stage, inner, limits=Limits(steps=3))))
    assert result.status == "done" and "limit (steps)" in result.calls[0].result
