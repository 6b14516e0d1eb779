"""Running the calls of a reply: their order, their threads and their failures."""

import asyncio
import contextvars
import sqlite3
import sys
import threading
import time

import pytest
from support.server import call

from treadle import Agent, Context, Image, Limits, testing, tool
from treadle.testing import ScriptedModel

PNG = Image(b"\x89PNG\r\n\x1a\n" + bytes(20))


@tool(effect="read")
def echo(text: str) -> str:
    return text


def test_every_call_is_answered_in_the_models_order_whatever_befalls_the_others(every_stage):
    @tool(effect="read")
    async def slow() -> str:
        await asyncio.sleep(0.02)
        return "slow"

    def broken():
        sys.exit(3)

    calls = [call("slow"), call("echo", text="quick"), call("broken"), call("nope"), call("echo", txt="x")]
    result = every_stage.run(every_stage.agent([calls, "Done."], tools=[slow, echo, broken]))
    assert [c.outcome for c in result.calls] == ["ok", "ok", "error", "error", "error"]
    sent = every_stage.requests[1].results
    assert (
        sent[:2] == ["slow", "quick"] and "SystemExit" in sent[2] and "echo" in sent[3] and "txt" in sent[4]
    )
    assert result.text == "Done."


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, GeneratorExit, StopIteration])
@pytest.mark.parametrize("timeout", [None, 5])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_that_bails_out_fails_only_its_own_call(error, timeout, is_async):
    def blocking():
        raise error

    async def awaiting():
        raise error

    bail = tool(awaiting if is_async else blocking, name="bail", effect="read", timeout=timeout)
    result = await Agent(ScriptedModel([testing.call("bail"), "Done."]), tools=[bail]).run("Go.")
    assert (result.status, result.calls[0].outcome) == ("done", "error")


def test_blocking_reads_really_overlap(every_stage):
    everyone = threading.Barrier(40)

    @tool(effect="read")
    def meet(number: int) -> int:
        everyone.wait(timeout=10)
        return number

    result = every_stage.run(
        every_stage.agent([[call("meet", number=n) for n in range(40)], "Met."], tools=[meet])
    )
    assert [c.result for c in result.calls] == [str(n) for n in range(40)]


def test_a_write_waits_for_the_calls_before_it_and_holds_back_those_after(stage):
    seen = []

    def work(name: str):
        seen.append(f"+{name}")
        time.sleep(0.02)
        seen.append(f"-{name}")

    tools = [tool(work, name="look", effect="read"), tool(work, name="change")]
    calls = [
        call("look", name="a"),
        call("change", name="b"),
        call("change", name="c"),
        call("look", name="d"),
    ]
    stage.run(stage.agent([calls, "Done."], tools=tools))
    assert seen == ["+a", "-a", "+b", "-b", "+c", "-c", "+d", "-d"]


def test_tools_see_the_callers_context_variables_and_not_each_others(stage):
    tenant, both = contextvars.ContextVar("tenant"), threading.Barrier(2)

    @tool(effect="read")
    def whose(mine: str) -> str:
        before = tenant.get()
        tenant.set(mine)
        both.wait(timeout=10)
        return f"{before} {tenant.get()}"

    tenant.set("acme")
    result = stage.run(
        stage.agent([[call("whose", mine="a"), call("whose", mine="b")], "Done."], tools=[whose])
    )
    assert [c.result for c in result.calls] == ["acme a", "acme b"]
    assert tenant.get() == "acme"


def test_under_run_sync_a_tool_that_does_not_overlap_can_use_the_callers_connection():
    database = sqlite3.connect(":memory:")

    @tool(effect="read", parallel=False)
    def select():
        return database.execute("select 1 union select 2")

    assert (
        Agent(ScriptedModel([testing.call("select"), "."]), tools=[select]).run_sync("Go.").calls[0].result
        == "[[1],[2]]"
    )
    database.close()


@pytest.mark.parametrize("kind", ["caller", "worker", "async"])
async def test_run_sync_works_inside_a_running_loop_and_inside_a_tool(kind):
    def ask() -> str:
        return Agent(ScriptedModel(["inner"])).run_sync("Go.").text

    async def ask_async() -> str:
        return ask()

    inner = tool(ask_async if kind == "async" else ask, name="ask", parallel=kind == "worker")
    assert (
        Agent(ScriptedModel([testing.call("ask"), "."]), tools=[inner]).run_sync("Go.").calls[0].result
        == "inner"
    )


def test_a_tool_on_the_callers_thread_may_start_an_event_loop():
    def fetch() -> str:
        return asyncio.run(asyncio.sleep(0, "fetched"))

    assert (
        Agent(ScriptedModel([testing.call("fetch"), "."]), tools=[fetch]).run_sync("Go.").calls[0].result
        == "fetched"
    )


@pytest.mark.parametrize("fails", [False, True])
def test_a_huge_result_is_cut_and_says_so(every_stage, fails):
    def dump() -> str:
        text = "start" + "x" * 50_000 + "end"
        if fails:
            raise ValueError(text)
        return text

    every_stage.run(every_stage.agent([call("dump"), "Done."], tools=[dump], limits=Limits(result_chars=500)))
    [sent] = every_stage.requests[1].results
    assert len(sent) <= 510 and "start" in sent[:30] and sent.endswith("end") and "left out" in sent


def test_a_result_past_the_cap_is_refused_without_inviting_the_write_again():
    def flood() -> str:
        return "x" * (64 * 1024 * 1024 + 1)

    tools = [tool(flood, name="look", effect="read"), tool(flood, name="change")]
    script = [[testing.call("look"), testing.call("change")], "."]
    look, change = Agent(ScriptedModel(script), tools=tools).run_sync("Go.").calls
    assert look.outcome == "error" and "at most" in look.result
    assert change.outcome == "ok" and "don't repeat" in change.result


def test_images_go_in_prompts_and_results(every_stage):
    def photograph():
        return ["Here.", PNG]

    every_stage.run(
        every_stage.agent([call("photograph"), "A cat."], tools=[photograph]), ["What is it?", PNG]
    )
    assert [sum(turn.images for turn in request.turns) for request in every_stage.requests] == [1, 2]


def test_deps_reach_instructions_once_and_every_tool(stage):
    asked = []

    def instructions(context: Context[str]):
        asked.append(context.deps)
        return f"Serve {context.deps}."

    def who(context: Context[str]) -> str:
        return f"{context.deps} {context.run_id} {context.call_id}"

    result = stage.run(
        stage.agent([call("who"), "Done."], tools=[who], instructions=instructions), deps="acme"
    )
    assert result.calls[0].result == f"acme {result.run_id} {result.calls[0].id}"
    assert asked == ["acme"] and [r.instructions for r in stage.requests] == ["Serve acme."] * 2


def test_the_idempotency_key_repeats_only_for_a_failed_call_with_the_same_arguments(stage):
    keys = []

    def pay(cents: int, context: Context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise ValueError("declined")

    stage.run(stage.agent([call("pay", cents=n) for n in (1, 2, 1, 1)] + ["Done."], tools=[pay]))
    assert keys[0] == keys[2] and len(set(keys)) == 3


def test_a_final_tool_ends_the_run_only_by_succeeding(stage):
    handed_over = {"total": (1, 2)}

    @tool(final=True)
    def submit(ready: bool):
        if not ready:
            raise ValueError("not ready")
        return handed_over

    script = [call("submit", ready=False), [call("submit", ready=True), call("echo", text="too")]]
    agent = stage.agent(script, tools=[submit, echo])
    result = stage.run(agent)
    assert result.output is handed_over and [c.outcome for c in result.calls] == ["error", "ok", "ok"]
    assert agent.get_sync(result).output == {"total": [1, 2]}


@pytest.mark.parametrize(("choice", "later"), [("echo", "auto"), ("required", "auto"), ("none", "none")])
def test_forcing_a_tool_holds_for_the_first_step_only(stage, choice, later):
    result = stage.run(stage.agent([call("echo", text="a"), "Done."], tools=[echo], tool_choice=choice))
    assert [request.tool_choice for request in stage.requests] == [choice, later]
    assert result.calls[0].outcome == ("error" if choice == "none" else "ok")


def test_one_agent_serves_many_threads():
    def script(request):
        last = request.messages[-1]
        return testing.call("echo", text=last.text) if len(request.messages) == 1 else last.results[0].text

    agent, answers = Agent(ScriptedModel(script), tools=[echo]), {}
    threads = [
        threading.Thread(target=lambda n=n: answers.update({n: agent.run_sync(n).text}))
        for n in map(str, range(50))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == {str(n): str(n) for n in range(50)}
