import asyncio
import socket
from dataclasses import dataclass

import pytest
from support.server import Fail, Say, Server
from temporalio.worker import Worker

from treadle import Agent, Approve, ConfigError, Deny, Limits, Model, ModelError, Price, RunBusy, tool
from treadle.core._events import Attempted
from treadle.durable import RemoteAgent, RunWorkflow, activities
from treadle.journal import open_journal
from treadle.testing import ScriptedModel, call


@tool(effect="read")
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@dataclass
class Total:
    cents: int


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @tool(effect="destructive")
    def refund(order: int) -> str:
        """Pay back."""
        refunds.append(order)
        return "refunded"

    return refund


def echo(request):
    return request.messages[-1].text.upper()


def seen(result):
    return result.status, result.text, result.calls, result.messages, result.usage, result.steps


async def test_a_remote_result_equals_a_local_one(serving, remote):
    def model():
        return ScriptedModel([call("add", a=1, b=2), "It is 3."], price=Price(1, 5))

    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    local = await Agent(model(), tools=[add]).run("1 + 2?", history=history)
    async with serving(model(), tools=[add]):
        result = await remote.run("1 + 2?", history=history)
    assert result.usage.usd > 0
    assert (result.text, result.usage, result.steps) == (local.text, local.usage, local.steps)
    assert [(c.tool, c.arguments, c.result) for c in result.calls] == [("add", {"a": 1, "b": 2}, "3")]
    assert len(result.messages) == len(local.messages)
    assert seen(await remote.get(result.run_id)) == seen(result)


async def test_the_sync_forms_work_from_any_thread(serving, remote):
    def use():
        run_id = remote.start_sync("a")
        texts = [remote.resume_sync(run_id).text, remote.get_sync(run_id).text, remote.run_sync("b").text]
        return [*texts, remote.abandon_sync(run_id).text, *(r.text for r in remote.run_many_sync(["c", "d"]))]

    async with serving(echo):
        assert await asyncio.gather(asyncio.to_thread(use), asyncio.to_thread(use)) == [[*"AABACD"]] * 2


async def test_run_many_keeps_order_and_a_failure_stops_no_other(serving, remote):
    async with serving(lambda request: "" if request.messages[0].text == "bad" else echo(request)):
        results = await remote.run_many(["a", "bad", "c"])
    assert [(r.status, r.partial) for r in results] == [("done", "A"), ("failed", ""), ("done", "C")]


async def test_a_queued_run_reads_as_running_until_a_worker_comes(serving, remote):
    run_id = await remote.start("hi")
    assert (await remote.get(run_id)).status == "running"
    async with serving(echo):
        assert (await remote.resume(run_id)).text == "HI"


async def test_a_paused_run_holds_no_worker_and_goes_on_once_decided(serving, remote, refund, refunds):
    script = [[call("refund", order=1), call("refund", order=2)], "Other.", "Done."]
    async with serving(script, tools=[refund], concurrency=1):
        paused = await remote.run("Refund")
        first, second = paused.pending
        assert (paused.status, first.tool, first.arguments) == ("paused", "refund", {"order": 1})
        assert (await remote.run("Something else")).text == "Other."
        assert (await remote.resume(paused)).pending == [first, second]
        assert (await remote.resume(paused, {first.id: Approve()})).pending == [second]
        for bad in ({first.id: Deny("no")}, {"p9": Approve()}):
            with pytest.raises(ConfigError):
                await remote.resume(paused, bad)
        assert (await remote.resume(paused.run_id, {second.id: Deny("no")})).text == "Done."
    assert (await remote.resume(paused, {first.id: Approve()})).text == "Done."
    assert refunds == [1]


async def test_output_gives_the_typed_answer(serving, remote, queue, temporal, journal):
    def typed(output):
        return RemoteAgent(queue, temporal=temporal.address, journal=journal, output=output)

    async with serving([call("final_answer", cents=5)], output=Total):
        result = await typed(Total).run("How much?")
    assert result.output == Total(5)
    assert (await remote.get(result)).output == {"cents": 5}
    with pytest.raises(ConfigError, match="output="):
        _ = (await typed(list[int]).get(result)).output


async def test_the_worker_stores_listed_dollars(serving, remote, journal):
    with Server([Say("Hi.", usage=(1000, 100))]) as server:
        async with serving(server.model("openai-chat", "gpt-4o")):
            result = await remote.run("Hi")
    events, _ = await open_journal(journal).read(result.run_id)
    assert [event.usd for event in events if isinstance(event, Attempted)] == [pytest.approx(0.0035)]
    assert result.usage.usd == pytest.approx(0.0035)


async def test_a_vendors_failure_is_a_model_error_and_can_be_resumed(serving, remote):
    with Server([Fail(401, "Bad key."), "Fine."]) as server:
        async with serving(server.model()):
            with pytest.raises(ModelError, match="Bad key") as raised:
                await remote.run("Hi")
            assert len(server.requests) == 1
            assert (await remote.resume(raised.value.result)).text == "Fine."


async def test_only_resume_goes_on_with_a_truncated_run(serving, remote):
    with Server([Say("The ans", stop="length"), "The answer."]) as server:
        async with serving(server.model()):
            assert (await remote.run("Hi", run_id="r")).status == "truncated"
            assert (await remote.run("Hi", run_id="r")).status == "truncated"
            assert (await remote.resume("r")).text == "The answer."


async def test_a_limited_run_goes_on_in_a_queue_with_higher_limits(serving, remote, queue, temporal, journal):
    roomy = RemoteAgent(f"{queue}-roomy", temporal=temporal.address, journal=journal)
    async with (
        serving([call("add", a=1, b=2)], tools=[add], limits=Limits(steps=1)),
        serving(["3"], tools=[add], queue=f"{queue}-roomy"),
    ):
        limited = await remote.run("1 + 2?")
        assert (limited.status, limited.reason) == ("limit", "steps")
        assert (await roomy.resume(limited)).text == "3"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"instructions": lambda context: 7}, ConfigError, "^The instructions function must return text"),
        ({"approve": lambda pending, context: "yes"}, ConfigError, "^approve= must return"),
        ({"instructions": lambda context: 1 / 0}, ModelError, "ZeroDivisionError"),
        ({"instructions": lambda context: exit(3)}, ModelError, "SystemExit"),
    ],
)
async def test_an_agent_that_cannot_go_on_fails_the_run_and_tells_the_client(
    serving, remote, refund, options, error, message
):
    async with serving([call("refund", order=1)], tools=[refund], **options):
        with pytest.raises(error, match=message):
            await remote.run("Refund", run_id="r")
    assert (await remote.get("r")).status == "failed"


async def test_a_run_that_needs_deps_is_refused_and_left_as_it_was(remote, journal, refund):
    agent = Agent(ScriptedModel([call("refund", order=1)]), tools=[refund], journal=journal)
    paused = await agent.run("Refund", deps="database")
    with pytest.raises(ConfigError, match="deps"):
        await remote.resume(paused, {paused.pending[0].id: Approve()})
    assert (await remote.get(paused)).pending == paused.pending


async def test_a_run_that_a_local_agent_is_driving_is_busy(remote, journal):
    async def ask_workers() -> str:
        """Try to queue this very run."""
        with pytest.raises(RunBusy):
            await remote.run("Go", run_id="r")
        return "busy"

    agent = Agent(ScriptedModel([call("ask_workers"), "Done."]), tools=[ask_workers], journal=journal)
    assert (await agent.run("Go", run_id="r")).calls[0].result == "busy"


async def test_abandon_ends_a_run_in_flight(serving, remote):
    began, stopped = asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def wait():
        """Wait for ever."""
        began.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with serving([call("wait")], tools=[wait]):
        waiting = asyncio.create_task(remote.run("Wait", run_id="r"))
        await began.wait()
        assert (await remote.abandon("r")).status == "abandoned"
        assert (await waiting).status == "abandoned"
        await stopped.wait()


async def test_abandon_ends_the_wait_for_a_run_that_no_worker_has_seen(serving, remote):
    waiting = asyncio.create_task(remote.resume(await remote.start("hi", run_id="r")))
    await asyncio.sleep(0.2)
    await remote.abandon("r")
    assert (await waiting).status == "abandoned"
    async with serving(echo) as model:
        await remote.run("later")
    assert len(model.requests) == 1


async def test_cancelling_the_wait_leaves_the_run_to_the_workers(serving, remote):
    waiting = asyncio.create_task(remote.run("hi"))
    while not await remote._journal.run_ids():
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.2)
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await waiting
    assert raised.value.result.status == "running"
    async with serving(echo):
        assert (await remote.resume(raised.value.result)).text == "HI"


async def test_a_worker_drives_no_more_runs_than_its_cap(serving, remote):
    counts = [0]

    async def count(request, next):
        counts.append(counts[-1] + 1)
        await asyncio.sleep(0.3)
        counts.append(counts[-1] - 1)
        return await next(request)

    async with serving(echo, around_model=[count], concurrency=2):
        await remote.run_many([*"abcdef"])
    assert max(counts) == 2


async def test_a_run_of_a_thousand_steps_finishes(serving, remote):
    script = [*(call("add", a=n, b=1) for n in range(999)), "Done."]
    async with serving(script, tools=[add], limits=Limits(steps=1000, calls=None)):
        result = await remote.run("Count")
    assert (result.text, result.steps, result.calls[-1].result) == ("Done.", 1000, "999")


async def test_five_megabytes_go_each_way_and_none_of_it_through_temporal(serving, remote, client, queue):
    prompt, answer = "question " * 600_000, "response " * 600_000
    with Server([answer]) as server:
        async with serving(server.model(context_tokens=10_000_000)):
            assert (await remote.run(prompt)).text == answer
        assert server.requests[0].prompts == [prompt]
    while not (found := [each async for each in client.list_workflows(f"TaskQueue = '{queue}'")]):
        await asyncio.sleep(0.1)
    history = await client.get_workflow_handle(found[0].id).fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert len(stored) < 10_000 and b"question" not in stored and b"response" not in stored


async def test_a_users_own_worker_and_client_serve_runs(client, queue, journal):
    agent = Agent(ScriptedModel(echo), journal=journal)
    async with Worker(client, task_queue=queue, workflows=[RunWorkflow], activities=activities(agent)):
        remote = RemoteAgent(queue, temporal=client, journal=journal)
        assert (await remote.run("hi", run_id="é/" * 256)).text == "HI"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"journal": "runs.db"}, "postgresql://"),
        ({"journal": None}, "postgresql://"),
        ({"queue": " "}, "queue's name"),
        ({"temporal": "https://me:secret@127.0.0.1"}, "^Give Temporal's address as HOST:PORT[^@]*$"),
        ({"temporal": None}, "HOST:PORT"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    good = {"queue": "q", "temporal": "127.0.0.1:1", "journal": "postgresql://127.0.0.1:1/runs"}
    with pytest.raises(ConfigError, match=message):
        RemoteAgent(**good | options)


def test_a_worker_needs_a_journal_in_postgresql(tmp_path):
    with pytest.raises(ConfigError, match="postgresql://"):
        activities(Agent(Model("local"), journal=tmp_path / "runs.db"))


async def test_without_temporal_nothing_is_queued(journal):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        remote = RemoteAgent("q", temporal=f"127.0.0.1:{closed.getsockname()[1]}", journal=journal)
        with pytest.raises(ConfigError, match=r"Temporal at 127\.0\.0\.1"):
            await remote.start("hi", run_id="r")
    with pytest.raises(ConfigError, match="has no run"):
        await remote.get("r")


async def test_an_unknown_namespace_is_named(remote, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "misspelt")
    with pytest.raises(ConfigError, match="misspelt"):
        await remote.start("hi")
