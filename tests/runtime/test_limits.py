"""Limits, and budgets that are caps."""

import asyncio
import random
import time

import pytest
from support.server import PROTOCOLS, Drop, Fail, Say, Server, call

from treadle import Agent, Approve, ConfigError, Limits, Model, ModelError, Price, tool

PRICE = Price(3, 15, 0.3, 3.75)


@tool(effect="read")
def pad(size: int = 0) -> str:
    return "x" * size


def test_the_last_steps_calls_run_and_higher_limits_go_on(stage):
    agent = stage.agent([call("pad"), "Done."], tools=[pad], limits=Limits(steps=1))
    result = stage.run(agent)
    assert (result.status, result.reason, result.calls[0].outcome) == ("limit", "steps", "ok")
    assert stage.resume(agent, result).reason == "steps" and len(stage.requests) == 1
    assert stage.resume(agent.replace(limits=Limits()), result).text == "Done."


def test_a_reply_that_would_pass_the_calls_limit_runs_none(stage):
    script = [call("pad"), [call("pad", size=1), call("pad", size=2)], "Done."]
    agent = stage.agent(script, tools=[pad], limits=Limits(calls=2))
    result = stage.run(agent)
    assert (result.reason, [c.outcome for c in result.calls]) == ("calls", ["ok", "skipped", "skipped"])
    assert [c.result for c in stage.resume(agent.replace(limits=Limits(calls=3)), result).calls] == [
        "",
        "x",
        "xx",
    ]


def test_the_model_is_warned_and_then_stopped_when_it_repeats_itself(stage):
    result = stage.run(stage.agent(lambda _: call("pad"), tools=[pad]))
    assert (result.reason, result.steps) == ("repeats", 5)
    assert ["repeated" in request.prompts[-1] for request in stage.requests] == [False] * 4 + [True]


def test_polling_is_no_repeat_but_a_write_with_new_results_is(stage):
    clock = iter(range(100))
    for effect, reason in (("read", "steps"), ("write", "repeats")):
        tick = tool(lambda: next(clock), name="tick", effect=effect)
        assert (
            stage.run(stage.agent(lambda _: call("tick"), tools=[tick], limits=Limits(steps=8))).reason
            == reason
        )


def test_seconds_interrupts_a_request_and_a_tool(stage):
    async def hang():
        await asyncio.sleep(60)

    assert stage.run(stage.agent([Say("Late.", delay=60)], limits=Limits(seconds=0.1))).reason == "seconds"
    agent = stage.agent([call("hang")], tools=[hang], limits=Limits(seconds=0.5))
    result = stage.run(agent)
    assert (result.reason, result.calls[0].outcome) == ("seconds", "unknown")
    assert stage.resume(agent, result).reason == "seconds"
    assert stage.resume(agent.replace(limits=Limits()), result).reason == "unknown"


def test_seconds_waits_for_a_tool_on_the_callers_thread_and_keeps_its_result():
    with Server([call("nap")]) as server:
        nap = tool(lambda: time.sleep(0.8), name="nap")
        result = Agent(server.model(), tools=[nap], limits=Limits(seconds=0.5)).run_sync("Go.")
    assert (result.reason, result.calls[0].outcome) == ("seconds", "ok")


def test_waiting_for_a_person_takes_none_of_the_seconds():
    def approve(pending, context):
        time.sleep(1.1)
        return Approve()

    with Server([call("pad"), "Done."]) as server:
        agent = Agent(
            server.model(), tools=[tool(pad, effect="destructive")], approve=approve, limits=Limits(seconds=1)
        )
        assert agent.run_sync("Go.").text == "Done."


def test_cached_tokens_are_priced_at_their_own_rate(every_stage):
    agent = every_stage.agent([Say("Hi.", usage=(2004, 20, 2000))], {"price": Price(1, 5, 0.1)})
    usage = every_stage.run(agent).usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (2004, 2000, 20)
    assert usage.usd == pytest.approx(0.000304)


def test_dollars_are_listed_or_none_and_a_limit_needs_them():
    with Server([Say("Hi.", usage=(1000, 100))] * 2) as server:
        assert Agent(server.model("anthropic", "claude-sonnet-4-5")).run_sync(
            "Go."
        ).usage.usd == pytest.approx(0.0045)
        assert Agent(server.model()).run_sync("Go.").usage.usd is None
        with pytest.raises(ConfigError, match="price="):
            Agent([server.model(price=PRICE), server.model()], limits=Limits(usd=1))


def test_a_reply_cut_by_the_budget_is_a_limit_and_by_the_model_is_truncated(stage):
    settings = {"settings": {"max_tokens": 50_000}} if stage.protocol == "anthropic" else {}
    agent = stage.agent([Say("Half", stop="length"), "Whole."], settings, limits=Limits(tokens=3000))
    result = stage.run(agent)
    assert (result.status, result.reason, result.partial) == ("limit", "tokens", "Half")
    assert 256 <= stage.requests[0].max_output_tokens <= 1500
    assert stage.resume(agent.replace(limits=Limits()), result).text == "Whole."
    assert stage.requests[1].turns == stage.requests[0].turns

    agent = stage.agent([Say("Half", stop="length")], limits=Limits(tokens=10**6))
    assert stage.run(agent).status == "truncated" and stage.requests[0].max_output_tokens == 8192


def test_a_lost_reply_counts_against_the_budget_and_a_refused_request_does_not():
    with Server([Fail(429), Drop(), "Done."]) as server:
        Agent(server.model(), limits=Limits(tokens=8000)).run_sync("Go.")
    first, second, third = (request.max_output_tokens for request in server.requests)
    assert first == second and third < second * 0.55


class Biller:
    """Bills a token for each byte, and as much output as the job wants and the request allows."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.outputs = [rng.choice([5, 50, 400, 3000, 10**6]) for _ in range(rng.randint(1, 5))]
        self.pads = [rng.choice([0, 100, 3000]) for _ in self.outputs]
        self.loses = rng.random() < 0.15
        self.tokens = self.usd = 0

    def answer(self, seen):
        step = len(seen.results)
        output = min(self.outputs[step], seen.max_output_tokens or 8192)
        self.tokens += len(seen.raw) + output
        self.usd += (len(seen.raw) * PRICE.input + output * PRICE.output) / 1e6
        if self.loses and step == 1:
            return Drop()
        calls = [call("pad", size=self.pads[step])] if step + 1 < len(self.outputs) else []
        return Say("Text.", calls, "length" if output < self.outputs[step] else None, (len(seen.raw), output))


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_thousand_runs_against_the_worst_bill_never_pass_their_caps(protocol):
    billers, checked = {}, 0

    async def spend(agent, name, seed):
        biller = billers[name] = Biller(seed)
        try:
            return biller, (await agent.run(name)).status
        except ModelError as error:
            resumed = await asyncio.gather(agent.resume(error.result), return_exceptions=True)
            return biller, getattr(resumed[0], "status", "failed")

    with Server(lambda seen: billers[seen.prompts[0]].answer(seen)) as server:
        agent = Agent(server.model(protocol, price=PRICE, retries=0), tools=[pad])
        for seed in range(250 * PROTOCOLS.index(protocol), 250 * (PROTOCOLS.index(protocol) + 1)):
            worth = int(1000 * 200 ** random.Random(-seed).random())
            unit, cap = ("tokens", worth) if seed % 2 else ("usd", worth * PRICE.output / 1e6)
            needed, free_status = await spend(agent, f"a{seed}", seed)
            billed, status = await spend(agent.replace(limits=Limits(**{unit: cap})), f"b{seed}", seed)
            assert getattr(billed, unit) <= cap, seed
            if free_status == "done" and getattr(needed, unit) < cap / 4:
                checked += 1
                assert status == "done", seed
    assert checked > 20


async def test_a_batch_shares_one_cap_and_one_failure_stops_no_other():
    spent = []

    def answer(seen):
        if seen.prompts[0] == "bad":
            return Fail(400)
        spent.append((len(seen.raw) * PRICE.input + 300 * PRICE.output) / 1e6)
        return Say(seen.prompts[0], usage=(len(seen.raw), 300), delay=0.005)

    with Server(answer) as server:
        prompts = ["bad", *map(str, range(100))]
        failed, *results = await Agent(server.model(price=PRICE)).run_many(prompts, concurrency=20, usd=0.2)
    done = [result.text for result in results if result.status == "done"]
    assert failed.status == "failed" and {result.reason for result in results} == {None, "usd"}
    assert 0.18 < sum(spent) <= 0.2 and done == sorted(done, key=int)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Limits(steps=-1),
        lambda: Limits(usd="5"),
        lambda: Limits(seconds=float("nan")),
        lambda: Agent([]),
        lambda: Agent(Model("ollama:x"), tool_choice="nope"),
        lambda: Agent(Model("ollama:x"), journal=3),
        lambda: Agent(Model("ollama:x")).replace(limit=3),
        lambda: Agent(Model("ollama:x")).run_sync(" "),
        lambda: Agent(Model("ollama:x")).run_sync("Go.", run_id="a"),
        lambda: Agent(Model("ollama:x")).resume_sync("a"),
        lambda: Agent(Model("ollama:x")).run_many_sync("abc"),
        lambda: Agent(Model("openai:x", api_key="k"), tools=[tool(pad, name=f"t{n}") for n in range(600)]),
    ],
)
def test_a_mistake_in_the_options_is_a_config_error(make):
    with pytest.raises(ConfigError):
        make()
