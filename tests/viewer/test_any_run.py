"""Whatever a run did, it can be shown and drawn, and its own agent replays it with no difference."""

import asyncio
import random
from contextlib import suppress

import pytest

from treadle import Agent, Approve, Deny, Limits, ModelError, Price, Settle, tool
from treadle.testing import ScriptedModel, call, replay


@tool(effect="read")
async def read(size: int) -> str:
    await asyncio.sleep(size % 3 / 1000)
    return "x" * size


@tool(effect="destructive", parallel=True)
async def pay(size: int) -> dict:
    return {"paid": size}


async def flaky(size: int) -> None:
    raise (TimeoutError if size % 2 else ValueError)


async def watch(request, next):
    return await next(request)


def approve(pending, context):
    return [Approve(), Deny("No."), None][pending.arguments["size"] % 3]


def random_agent(chance, depth, **options):
    def one_call():
        name = chance.choice(["read", "read", "pay", "flaky", "nope", "helper"])
        return (
            call(name, prompt="Help") if name == "helper" else call(name, size=chance.choice([1, 2, 3, 900]))
        )

    def reply(request):
        calls = [one_call() for _ in range(chance.randint(1, 3))]
        return chance.choices([calls, "", "Done."], [8, 1, 2])[0]

    limits = {"steps": 6, "calls": 7, "repeats": 2, "tokens": 9000, "usd": 0.009, "result_chars": 300}
    model = ScriptedModel(reply, price=Price(1, 1))
    model.given_context_tokens = chance.choice([None, 1500])
    helper = (
        [tool(random_agent(chance, depth - 1).as_tool("helper", "Helps."), parallel=True)] if depth else []
    )
    return Agent(
        model,
        tools=[read, pay, flaky, *helper],
        limits=Limits(**{name: value for name, value in limits.items() if chance.random() < 0.25}),
        approve=chance.choice([None, approve]),
        around_model=chance.choice([[], [watch]]),
        around_tool=chance.choice([[], [watch]]),
        **options,
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_run_is_shown_and_replayed(seed, treadle, journal, tmp_path):
    chance = random.Random(seed)
    agent = random_agent(chance, 2, journal=journal)
    with suppress(ModelError):
        result = agent.run_sync("Go", run_id="r")
        while result.status == "paused" and chance.random() < 0.9:
            decision = chance.choice([Approve(again=True), Deny(), Settle("It happened.")])
            result = agent.resume_sync("r", {chance.choice(result.pending).id: decision})
    stored = agent.abandon_sync("r") if chance.random() < 0.2 else agent.get_sync("r")
    assert replay(agent, "r").calls == stored.calls
    assert treadle("show", "r").out.startswith(f"Run r: {stored.status}")
    timeline = treadle("show", "r", "--json", "--html", tmp_path / "run.html").json()["timeline"]
    assert usd_of(timeline) == pytest.approx(stored.usage.usd)


def usd_of(run):
    own = sum(attempt["usd"] for step in run["steps"] for attempt in step["attempts"])
    return own + sum(
        usd_of(each["agent"]) for step in run["steps"] for each in step["calls"] if each["agent"]
    )
