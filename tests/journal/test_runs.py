"""Runs in a journal, as a user meets them, on SQLite and on PostgreSQL."""

import asyncio
import time

import pytest
from support import forks
from support.crashes import Ledger
from support.postgres import expire_leases
from support.server import Server, call

from treadle import Agent, Approve, ConfigError, JournalError, RunBusy, tool


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def server():
    def reply(seen):
        return f"Result: {seen.results[0]}" if seen.results else call("refund", order=seen.prompts[0])

    with Server(reply) as server:
        yield server


@pytest.fixture
def new_agent(server, where, ledger):
    def new_agent(effect="destructive", meanwhile=lambda: None):
        def refund(order: str) -> str:
            """Pay money back."""
            ledger.note(order)
            meanwhile()
            return f"refunded {order}"

        return Agent(server.model(api_key="sk-secret"), tools=[tool(refund, effect=effect)], journal=where)

    return new_agent


def approval(result):
    return {result.pending[0].id: Approve()}


def test_eight_processes_that_approve_at_once_make_one_refund(new_agent, ledger):
    def approve(paused, together):
        together.wait()
        try:
            return new_agent().resume_sync(paused.run_id, approval(paused)).text
        except RunBusy:
            return "busy"

    for order in "abc":
        paused, together = new_agent().run_sync(order), forks.barrier(8)
        children = [forks.Child(approve, paused, together) for _ in range(8)]
        assert {child.result() for child in children} - {"busy"} == {f"Result: refunded {order}"}
    assert list(ledger) == [("a",), ("b",), ("c",)]


def test_a_paused_result_can_come_from_another_process(new_agent):
    paused = forks.Child(new_agent().run_sync, "17").result()
    assert new_agent().resume_sync(paused, approval(paused)).text == "Result: refunded 17"


def test_a_writes_result_is_stored_before_middleware_runs_again(new_agent, where, ledger):
    async def crash(request, next):
        return forks.die() if list(ledger) else await next(request)

    agent = new_agent("write")
    with pytest.raises(forks.Killed):
        forks.Child(lambda: agent.replace(around_model=[crash]).run_sync("17", run_id="job")).result()
    expire_leases(where)
    assert agent.resume_sync("job").text == "Result: refunded 17"


def test_a_job_that_is_delivered_twice_runs_once(new_agent, server, ledger):
    first = forks.Child(lambda: new_agent("write").run_sync("17", run_id="job").text).result()
    assert new_agent("write").run_sync("17", run_id="job").text == first
    with pytest.raises(ConfigError, match="prompt"):
        new_agent("write").run_sync("18", run_id="job")
    assert (list(ledger), len(server.requests)) == ([("17",)], 2)


def test_a_run_is_busy_while_its_owner_lives_and_unknown_once_it_dies_in_a_write(new_agent, ledger):
    inside, agent = forks.event(), new_agent("write")
    stuck = new_agent("write", lambda: (inside.set(), time.sleep(60)))
    with forks.Child(lambda: stuck.run_sync("17", run_id="job")):
        assert inside.wait(forks.PATIENCE_S)
        assert agent.get_sync("job").status == "running"
        with pytest.raises(RunBusy):
            agent.resume_sync("job")
    for _ in range(100):
        if agent.get_sync("job").status == "interrupted":
            break
        time.sleep(0.1)
    result = agent.resume_sync("job")
    assert (result.status, result.pending[0].reason, list(ledger)) == ("paused", "unknown", [("17",)])


def test_the_journal_holds_a_whole_result_and_no_key(new_agent, server, where, sql):
    paused = new_agent().run_sync("17")
    stranger = Agent(server.model(name="another"), journal=where)
    assert stranger.get_sync(paused.run_id).pending == paused.pending
    done = new_agent().resume_sync(paused.run_id, approval(paused))
    read = stranger.get_sync(paused.run_id)
    for field in ("status", "reason", "text", "output", "pending", "calls", "messages", "usage", "steps"):
        assert getattr(read, field) == getattr(done, field)
    stored = str(sql("SELECT event FROM treadle_events"))
    assert "refunded 17" in stored
    assert "sk-secret" not in stored


def test_resuming_without_the_tool_is_explained_and_loses_nothing(new_agent, ledger):
    paused = new_agent().run_sync("17")
    with pytest.raises(ConfigError, match="refund"):
        new_agent().replace(tools=[]).resume_sync(paused.run_id, approval(paused))
    assert new_agent().resume_sync(paused.run_id, approval(paused)).text == "Result: refunded 17"
    assert list(ledger) == [("17",)]


def test_a_call_that_no_longer_fits_its_tool_does_not_run_and_the_model_is_told_why(new_agent, ledger):
    @tool(effect="destructive")
    def refund(order: str, cents: int) -> str:
        """Pay money back."""
        ledger.note(order)

    paused = new_agent().run_sync("17")
    result = new_agent().replace(tools=[refund]).resume_sync(paused.run_id, approval(paused))
    assert (result.calls[0].outcome, list(ledger)) == ("error", [])
    assert "cents" in result.calls[0].result


@pytest.mark.parametrize(("was", "now"), [("read", "write"), ("write", "read")])
def test_a_cut_call_is_unknown_if_its_tool_was_or_now_is_a_write(new_agent, ledger, where, was, now):
    with pytest.raises(forks.Killed):
        forks.Child(lambda: new_agent(was, forks.die).run_sync("17", run_id="job")).result()
    expire_leases(where)
    result = new_agent(now).resume_sync("job")
    assert (result.status, result.pending[0].reason, list(ledger)) == ("paused", "unknown", [("17",)])


def test_a_journal_from_a_later_release_is_refused_and_left_alone(new_agent, where, sql, ledger):
    set_version = "UPDATE treadle_format SET version" if "://" in where else "PRAGMA user_version"
    paused = new_agent().run_sync("17")
    sql(f"{set_version} = 99")
    for use in (
        lambda: new_agent().get_sync(paused.run_id),
        lambda: new_agent().resume_sync(paused.run_id, approval(paused)),
        lambda: forks.Child(new_agent().run_sync, "18").result(),
    ):
        with pytest.raises(JournalError, match=r"format 99.*Upgrade Treadle"):
            use()
    assert list(ledger) == []
    sql(f"{set_version} = 1")
    assert new_agent().resume_sync(paused.run_id, approval(paused)).text == "Result: refunded 17"


async def test_300_runs_at_once_share_a_journal(new_agent, ledger):
    agent, orders = new_agent("write"), [str(number) for number in range(300)]
    await asyncio.gather(*(agent.run(order, run_id=order) for order in orders))
    assert [(await agent.get(order)).text for order in orders] == [f"Result: refunded {o}" for o in orders]
    assert sorted(ledger) == sorted((order,) for order in orders)


def test_runs_of_several_processes_share_a_journal(new_agent, ledger):
    async def run_many(prefix):
        agent = new_agent("write")
        return [each.status for each in await asyncio.gather(*(agent.run(f"{prefix}{n}") for n in range(50)))]

    children = [forks.Child(lambda prefix=prefix: asyncio.run(run_many(prefix))) for prefix in "abcdef"]
    assert [child.result() for child in children] == [["done"] * 50] * 6
    assert len(list(ledger)) == len(set(ledger)) == 300
