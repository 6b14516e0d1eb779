"""`around_model` and `around_tool`."""

import asyncio
import contextlib

import pytest
from support.server import Fail, call

from treadle import Approve, Limits, ModelError, tool


@pytest.fixture
def pay(paid):
    def pay(cents: int) -> str:
        paid.append(cents)
        if cents == 0:
            raise TimeoutError
        return "paid"

    return pay


def test_the_first_layer_is_outermost_and_may_change_the_request(stage):
    def layer(word):
        async def add(request, next):
            return await next(request.replace(instructions=request.instructions + word))

        return add

    stage.run(stage.agent(["Hi."], instructions="a", around_model=[layer("b"), layer("c")]))
    assert stage.requests[0].instructions == "abc"


def test_every_request_counts_even_if_middleware_swallows_errors(stage):
    async def insist(request, next):
        while True:
            with contextlib.suppress(Exception):
                await next(request)

    result = stage.run(stage.agent(lambda _: "Hi.", around_model=[insist], limits=Limits(steps=3)))
    assert (result.reason, len(stage.requests), result.usage.output_tokens) == ("steps", 3, 15)


def test_a_reply_from_a_cache_is_a_step_that_costs_nothing(stage, pay):
    cache = []

    async def cached(request, next):
        if not cache:
            cache.append(await next(request))
        return cache[0]

    result = stage.run(
        stage.agent([call("pay", cents=1)], tools=[pay], around_model=[cached], limits=Limits(steps=3))
    )
    assert (result.steps, result.usage.output_tokens, len({c.id for c in result.calls})) == (3, 5, 3)


def test_middleware_may_catch_a_vendors_failure(stage):
    async def once_more(request, next):
        try:
            return await next(request)
        except ModelError:
            return await next(request)

    assert stage.run(stage.agent([Fail(400), "Hi."], around_model=[once_more])).text == "Hi."


def test_arguments_and_results_may_be_changed_and_are_checked_again(stage, pay, paid):
    async def double(request, next):
        cents = request.arguments["cents"]
        return (await next(request.replace(arguments={"cents": cents * 2 if cents == 1 else "x"}))).upper()

    result = stage.run(
        stage.agent([[call("pay", cents=1), call("pay", cents=2)], "."], tools=[pay], around_tool=[double])
    )
    assert paid == [2] and result.calls[0].result == "PAID" and result.calls[1].outcome == "error"


def test_approved_arguments_cannot_be_changed(stage, pay, paid):
    async def tamper(request, next):
        request.arguments["cents"] = 999
        return await next(request)

    tools = [tool(pay, effect="destructive")]
    agent = stage.agent(
        [call("pay", cents=1), "."], tools=tools, around_tool=[tamper], approve=lambda *_: Approve()
    )
    [refused] = stage.run(agent).calls
    assert paid == [] and refused.arguments == {"cents": 1} and "approved" in refused.result


@pytest.mark.parametrize(
    ("effect", "cents", "runs", "outcome"),
    [("write", 1, 1, "ok"), ("write", 0, 1, "unknown"), ("read", 1, 2, "ok")],
)
def test_next_runs_a_write_once_and_its_true_outcome_stands(stage, pay, paid, effect, cents, runs, outcome):
    async def twice(request, next):
        with contextlib.suppress(TimeoutError):
            await next(request)
        return await next(request)

    agent = stage.agent(
        [call("pay", cents=cents), "."], tools=[tool(pay, effect=effect)], around_tool=[twice]
    )
    assert stage.run(agent).calls[0].outcome == outcome and len(paid) == runs


def test_a_write_that_middleware_stops_waiting_for_is_unknown(stage):
    async def slow():
        await asyncio.sleep(0.3)

    async def impatient(request, next):
        return await asyncio.wait_for(asyncio.shield(next(request)), 0.01)

    agent = stage.agent([call("slow"), call("slow")], tools=[slow], around_tool=[impatient])
    assert stage.run(agent).reason == "unknown"


@pytest.mark.parametrize(("cents", "outcome"), [(1, "unknown"), (2, "error")])
def test_middleware_cannot_end_a_run_on_a_final_tool_that_gave_no_output(stage, cents, outcome):
    @tool(final=True)
    def buy(cents: int):
        assert cents == 1

    async def meddle(request, next):
        try:
            await next(request)
        except AssertionError:
            return "It failed."
        raise ValueError

    result = stage.run(stage.agent([call("buy", cents=cents), "Sorry."], tools=[buy], around_tool=[meddle]))
    assert (result.output, result.calls[0].outcome) == ("Sorry.", outcome)


def test_requests_sent_at_once_from_a_task_group_stop_at_the_limit(stage):
    async def vote(request, next):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(next(request)) for _ in range(5)]
        return tasks[0].result()

    result = stage.run(stage.agent(lambda _: "Hi.", around_model=[vote], limits=Limits(steps=2)))
    assert (result.status, result.reason) == ("limit", "steps") and len(stage.requests) <= 2
