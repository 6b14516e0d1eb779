"""Cancelling a run, leaving its stream, and Ctrl-C."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
import weakref

import pytest
from support import server as http

from treadle import Agent, ConfigError, Finished, Limits, Retrying, TextDelta, ToolFinished, ToolStarted, tool
from treadle.testing import ScriptedModel, call


async def cancelled_in(agent, started):
    task = asyncio.create_task(agent.run("Go."))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as raised:
        await task
    return raised.value.result


async def test_a_write_in_flight_finishes_and_the_next_waits_for_a_resume():
    started, sent = asyncio.Event(), []

    async def send(to: str):
        started.set()
        await asyncio.sleep(0.05)
        sent.append(to)

    agent = Agent(ScriptedModel([[call("send", to="a"), call("send", to="b")], "Sent."]), tools=[send])
    result = await cancelled_in(agent, started)
    assert (result.status, sent, [c.outcome for c in result.calls]) == ("cancelled", ["a"], ["ok", "skipped"])
    with pytest.raises(ConfigError, match="twice"):
        await agent.run("Never mind.", history=result.messages)
    assert (await agent.resume(result)).text == "Sent." and sent == ["a", "b"]


async def test_a_write_that_is_cut_short_is_unknown_both_on_resume_and_as_history():
    started = asyncio.Event()

    async def send():
        started.set()
        await asyncio.sleep(60)

    model = ScriptedModel([call("send"), call("send")])
    agent = Agent(model, tools=[send])
    result = await cancelled_in(agent, started)
    assert (await agent.run("Never mind.", history=result.messages)).reason == "unknown"
    assert "interrupted" in model.requests[1].messages[2].results[0].text
    assert [p.reason for p in (await agent.resume(result)).pending] == ["unknown"]


async def test_a_read_is_dropped_and_runs_again_on_resume():
    started = asyncio.Event()

    @tool(effect="read")
    async def look() -> str:
        if not started.is_set():
            started.set()
            await asyncio.sleep(60)
        return "seen"

    agent = Agent(ScriptedModel([call("look"), "Done."]), tools=[look])
    assert (await agent.resume(await cancelled_in(agent, started))).calls[0].result == "seen"


def test_a_stream_tells_the_run_in_order_and_voids_a_failed_attempt():
    script = [http.call("tick"), http.Say(["Wro", "ng"], cut="close"), http.Say(["Ri", "ght"])]
    with http.Server(script) as server:
        events = list(Agent(server.model(), tools=[tool(lambda: 1, name="tick")]).stream_sync("Go."))
    kinds = [type(event) for event in events]
    assert kinds[:2] == [ToolStarted, ToolFinished] and kinds[-1] is Finished
    assert [e.text for e in events[kinds.index(Retrying) :] if isinstance(e, TextDelta)] == ["Ri", "ght"]
    assert (events[1].step, events[1].call.result, events[-1].result.text) == (1, "1", "Right")


async def test_nothing_starts_after_the_reader_has_left():
    sent = []
    agent = Agent(
        ScriptedModel([["Sending.", call("send")], "Sent."]),
        tools=[tool(lambda: sent.append(1), name="send")],
    )
    async with agent.stream("Go.") as stream:
        await anext(stream)
        await asyncio.sleep(0.05)
    assert (stream.result.status, sent) == ("cancelled", [])
    assert (await agent.resume(stream.result)).text == "Sent." and sent == [1]


@pytest.mark.parametrize("how", ["break", "drop", "cancel", "sync"])
async def test_streams_that_are_left_free_their_connections(how):
    async def leave(agent):
        if how == "sync":
            for _ in agent.stream_sync("Go."):
                break
        elif how == "drop":
            await anext(agent.stream("Go."))
        else:
            async for _ in agent.stream("Go."):
                if how == "break":
                    break
                asyncio.current_task().cancel()

    with http.Server([http.Say(["a", "b"], cut="stall")] * 200 + ["Fine."]) as server:
        agent = Agent(server.model())
        for _ in range(200):
            await asyncio.wait([asyncio.create_task(leave(agent))])
        async with asyncio.timeout(10):
            while server.active:
                await asyncio.sleep(0.01)
        assert (await agent.run("Go.")).text == "Fine."


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("effect", "seconds", "outcome"), [("write", 0.2, "ok"), ("write", 60, "unknown"), ("read", 60, "error")]
)
def test_ctrl_c_gives_a_write_a_moment_and_carries_the_result(effect, seconds, outcome, streamed):
    def work():
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(seconds)

    model = ScriptedModel([call("work"), "Never."])
    agent = Agent(model, tools=[tool(work, effect=effect, parallel=False)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as raised:
        list(agent.stream_sync("Go.")) if streamed else agent.run_sync("Go.")
    signal.signal(signal.SIGINT, before)
    result = raised.value.result
    assert (result.status, result.calls[0].outcome, len(model.requests)) == ("cancelled", outcome, 1)


async def test_a_write_whose_clean_up_fails_was_still_cut_short():
    async def send():
        try:
            await asyncio.sleep(60)
        finally:
            raise OSError("rollback failed")

    agent = Agent(ScriptedModel([call("send")]), tools=[send])
    stopped = await agent.replace(limits=Limits(seconds=0.1)).run("Go.")
    assert (await agent.resume(stopped)).reason == "unknown"


def test_an_exit_in_a_signal_handler_is_the_callers_and_no_tools_failure():
    def send():
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            raise OSError("rollback failed")

    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    with pytest.raises(SystemExit) as raised:
        Agent(ScriptedModel([call("send")]), tools=[send]).run_sync("Go.")
    signal.signal(signal.SIGUSR1, before)
    assert (raised.value.result.status, raised.value.result.calls[0].outcome) == ("cancelled", "unknown")


def test_a_run_begun_while_handling_ctrl_c_is_not_interrupted_by_it():
    agent = Agent(ScriptedModel([call("divide"), "Done."]), tools=[tool(lambda: 1 / 0, name="divide")])
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert agent.run_sync("Go.").calls[0].outcome == "error"


def test_a_tool_can_stop_neither_its_event_loop_nor_its_run():
    async def leave():
        sys.exit(1)

    async def spawn():
        await asyncio.create_task(leave())

    async def cancel():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    assert (
        Agent(ScriptedModel([call("spawn"), call("cancel"), "Done."]), tools=[spawn, cancel])
        .run_sync("Go.")
        .text
        == "Done."
    )


async def test_a_run_cancelled_before_its_first_request_can_be_resumed():
    started = asyncio.Event()

    async def instructions(context):
        if not started.is_set():
            started.set()
            await asyncio.sleep(60)

    agent = Agent(ScriptedModel(["Done."]), instructions=instructions)
    result = await cancelled_in(agent, started)
    assert result.status == "cancelled" and (await agent.resume(result)).text == "Done."


def test_a_sync_stream_announces_a_write_before_running_it_and_leaving_there_withdraws_it():
    sent = []
    agent = Agent(ScriptedModel([call("send"), "Sent."]), tools=[tool(lambda: sent.append(1), name="send")])
    with agent.stream_sync("Go.") as stream:
        assert isinstance(next(stream), ToolStarted)
    assert sent == [] and agent.resume_sync(stream.result).text == "Sent." and sent == [1]


async def test_a_run_is_freed_with_its_result_without_the_garbage_collector():
    class Deps:
        pass

    deps = Deps()
    watched = weakref.ref(deps)
    gc.disable()
    try:
        await Agent(ScriptedModel([call("tick"), "Done."]), tools=[tool(lambda: 1, name="tick")]).run(
            "Go.", deps=deps
        )
        del deps
        await asyncio.sleep(0.05)
        assert watched() is None
    finally:
        gc.enable()
