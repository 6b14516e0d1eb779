import asyncio
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass

import pytest
from support.server import Call, Fail, Say, Server

from treadle import Agent, Approve, ConfigError, Context, Deny, Limits, ModelError, Price, Settle, tool
from treadle.testing import ScriptedModel, call, replay
from treadle.tools import Catalog, CodeMode

ran = []


@dataclass
class Order:
    id: str
    cents: int


@tool(effect="read")
def find(order_id: str) -> Order:
    """Look up an order."""
    ran.append("find")
    return Order(order_id, 40)


@tool(effect="destructive")
def refund(cents: int) -> str:
    """Pay money back."""
    ran.append("refund")
    return "refunded"


@tool(effect="read")
async def read(chars: int) -> str:
    ran.append("read")
    if chars < 0:
        raise ValueError("too few")
    return "x" * chars


def charge(cents: int) -> str:
    ran.append("charge")
    raise TimeoutError


@pytest.fixture
def record(tmp_path):
    """Run an agent on a script, as the run "r", answering its pauses in turn. Gives back the agent."""

    def record(script, *decisions, deps=None, **options):
        model = ScriptedModel(script, price=Price(1, 1)) if isinstance(script, list) else script
        options = {"tools": [find, refund, read, charge], "journal": tmp_path / "runs.db", **options}
        agent = Agent(model, **options)
        with suppress(ModelError, PermissionError):
            result = agent.run_sync("Refund order 17", run_id="r", deps=deps)
            for decision in decisions:
                result = agent.resume_sync("r", {result.pending[0].id: decision})
        ran.clear()
        return agent

    return record


def assert_same(agent, status="done", **options):
    result, stored = replay(agent, "r", **options), agent.get_sync("r")
    assert (result.status, result.calls, result.messages) == (status, stored.calls, stored.messages)
    assert ran == []


def difference(agent, ignore=(), **changes):
    with pytest.raises(AssertionError, match="differs from run 'r'") as raised:
        replay(agent.replace(**changes), "r", ignore=ignore)
    assert ran == []
    return str(raised.value).partition("\n")[2]


def rows(path, statement="SELECT * FROM events"):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


REFUND = [call("find", order_id="17"), call("refund", cents=40), "Refunded."]


def test_a_replay_calls_no_model_runs_no_tool_and_stores_nothing(record, tmp_path):
    script = [Fail(500), "", Call("find", {"order_id": "17"}), Call("refund", {"cents": 40}), "Refunded."]
    with Server(script) as server:
        agent = record(server.model(price=Price(1, 1)), Approve(), limits=Limits(usd=1))
        before = rows(tmp_path / "runs.db")
        assert_same(agent)
        assert (len(server.requests), rows(tmp_path / "runs.db")) == (5, before)


def test_the_run_may_be_in_another_journal_and_the_model_a_stand_in(record, tmp_path):
    record(REFUND, Approve())
    agent = Agent(ScriptedModel([]), tools=[find, refund, read, charge], journal=tmp_path / "other.db")
    assert replay(agent, "r", journal=tmp_path / "runs.db").text == "Refunded."
    assert not (tmp_path / "other.db").exists()


async def test_a_result_with_no_journal_replays_also_inside_an_event_loop():
    agent = Agent(ScriptedModel([call("final_answer", id="17", cents=4)]), output=Order)
    assert replay(agent, await agent.run("Go")).output == Order("17", 4)


@pytest.mark.parametrize(
    ("script", "decisions", "status"),
    [
        (REFUND, [], "paused"),
        (REFUND, [Deny("No.")], "done"),
        ([call("charge", cents=1), call("charge", cents=1), "Done."], [], "paused"),
        ([call("charge", cents=1), call("charge", cents=1), "Done."], [Settle("It went through.")], "done"),
        ([call("charge", cents=1), call("charge", cents=1), "Done."], [Approve(again=True)], "done"),
        ([[call("nope"), call("read", chars="many"), call("read", chars=-1)], "Done."], [], "done"),
        ([call("read", chars=50_000), call("read_result", handle="r1", offset=30_000), "Done."], [], "done"),
        ([call("read", chars=1)] * 9, [], "limit"),
        ([call("read", chars=1)], [], "failed"),
        ([""] * 4, [], "failed"),
    ],
)
def test_an_agent_that_has_not_changed_passes_however_its_run_went(record, script, decisions, status):
    assert_same(record(script, *decisions), status)


@pytest.mark.parametrize(("stop", "status"), [("length", "truncated"), ("refusal", "refused")])
def test_a_cut_off_or_refused_run_replays(record, stop, status):
    with Server([Say("Half", stop=stop)]) as server:
        assert_same(record(server.model()), status)


def test_a_run_that_died_after_any_event_replays_and_so_does_its_resumption(record, tmp_path):
    def reply(request):
        return REFUND[len(request.messages) // 2]

    journal = tmp_path / "runs.db"
    agent = record(ScriptedModel(reply), approve=lambda *_: Approve())
    whole = rows(journal)
    for kept in range(1, len(whole)):
        rows(journal, f"DELETE FROM events WHERE seq >= {kept}")
        assert replay(agent, "r").status == "interrupted"
        if pending := agent.resume_sync("r").pending:
            agent.resume_sync("r", {pending[0].id: Settle("refunded")})
        ran.clear()
        assert_same(agent)
        rows(journal, "DELETE FROM events")
        with closing(sqlite3.connect(journal)) as database, database:
            database.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", whole)


def test_a_run_that_was_compacted_replays(record):
    def reply(request):
        if not request.tools:
            return "A summary."
        return (
            ["word " * 150, call("read", chars=900 + len(model.requests))]
            if len(model.requests) < 20
            else "Done."
        )

    async def watch(request, next):
        return await next(request)

    model = ScriptedModel(reply)
    model.given_context_tokens = 3000
    agent = record(model, around_model=[watch], limits=Limits(tokens=10**6))
    assert not all(request.tools for request in model.requests)
    assert_same(agent)


def test_a_program_and_its_calls_are_not_run_again(record):
    assert_same(record([call("run_code", code="read(3) + read(4)"), "Done."], tools=[CodeMode([read])]))


def test_changed_instructions_are_shown_where_they_part(record):
    agent = record(["Done."], instructions="Be kind. " * 50 + "Refund up to $50.")
    told = difference(agent, instructions="Be kind. " * 50 + "Refund up to $90.")
    assert told.startswith("At the start: the instructions differ") and "$50" in told and "$90" in told
    assert len(told) < 250
    assert_same(agent.replace(instructions="Anything."), ignore=["instructions"])


def test_an_instructions_function_gets_the_deps(record):
    def greet(context: Context[str]) -> str:
        return f"Serve {context.deps}."

    agent = record(["Done."], instructions=greet, deps="acme")
    assert_same(agent, deps="acme")
    with pytest.raises(ConfigError, match="Pass deps="):
        replay(agent, "r")


def test_changed_declarations_are_named(record):
    agent, tools = (
        record(["Done."]),
        [tool(find, description="Other."), refund, read, tool(charge, name="bill")],
    )
    told = difference(agent, tools=tools)
    assert told.endswith("charge is gone; bill is new; find has another description or schema")
    assert_same(agent.replace(tools=tools), ignore=["declarations"])


def test_a_catalog_that_offers_other_tools_differs(record):
    agent = record(["Done."], tools=[Catalog([find, refund, read], k=2)])
    assert_same(agent)
    assert "the catalog offers other tools" in difference(agent, tools=[Catalog([find, read], k=2)])


def refund_in_dollars(dollars: float) -> str:
    return "refunded"


@pytest.mark.parametrize(
    ("changed", "told"),
    [
        ([], "the call of refund is no longer accepted. There is no tool named 'refund'"),
        (
            [tool(refund_in_dollars, name="refund")],
            "the call of refund is no longer accepted. Invalid arguments",
        ),
        (
            [tool(refund, effect="write")],
            "the effect of refund was 'destructive' and is now 'write', so it runs with no",
        ),
        ([tool(refund, final=True)], "the call of refund had final=False, and now has final=True"),
    ],
)
def test_a_call_that_would_be_treated_otherwise_is_reported_at_its_step(record, changed, told):
    agent = record(REFUND, Approve())
    assert difference(agent, "declarations", tools=[find, *changed]).startswith(f"At step 2: {told}")


def test_a_changed_declaration_is_followed_by_the_call_that_it_breaks(record):
    first, second = difference(record(REFUND, Approve()), tools=[refund, read, charge]).splitlines()
    assert first.startswith("At the start") and second.startswith("At step 1: the call of find")


def up_to(cents):
    return lambda pending, context: Approve() if pending.arguments["cents"] <= cents else None


def test_a_policy_that_now_approves_what_it_left_to_a_person_differs(record):
    agent = record(REFUND, Approve(), approve=up_to(10))
    assert_same(agent)
    assert "left it to a person, and now answers Approve" in difference(agent, approve=up_to(100))


def test_a_policy_that_no_longer_approves_differs(record):
    agent = record(REFUND, approve=up_to(100))
    assert_same(agent)
    assert_same(agent.replace(approve=None))
    assert "now leaves it to a person" in difference(agent, approve=up_to(10))
    assert "now answers Deny" in difference(agent, approve=lambda *_: Deny())


READS = [*(call("read", chars=2000 + n) for n in range(4)), "Done."]


@pytest.mark.parametrize(
    "limit", [{"steps": 2}, {"calls": 2}, {"tokens": 6000}, {"usd": 0.006}, {"seconds": 0}], ids=str
)
class TestLimits:
    def test_a_lower_limit_differs_where_it_would_stop_the_run(self, record, limit):
        assert f"now stops at its limit on {min(limit)}" in difference(record(READS), limits=Limits(**limit))

    def test_a_run_that_a_limit_stopped_differs_once_that_is_lifted(self, record, limit):
        agent = record(READS, limits=Limits(**limit))
        assert_same(agent, "limit")
        assert f"limit on {min(limit)}, and now goes on" in difference(agent, limits=Limits())

    def test_a_run_resumed_under_a_higher_limit_passes_with_that(self, record, limit):
        agent = record(READS, limits=Limits(**limit)).replace(limits=Limits())
        agent.resume_sync("r")
        ran.clear()
        assert_same(agent)


def test_a_run_that_timed_out_in_a_tool_replays(record):
    async def stall() -> str:
        return await asyncio.Future()

    assert_same(record([call("stall")], tools=[stall], limits=Limits(seconds=0.05)), "limit")


def test_the_limits_on_repeats_and_results_are_checked(record):
    agent = record([*[call("read", chars=500)] * 3, "Done."])
    assert "now warned" in difference(agent, limits=Limits(repeats=3))
    assert "result_chars now cuts" in difference(agent, limits=Limits(result_chars=200))


def test_an_output_type_that_rejects_the_recorded_answer_differs(record):
    agent = record([call("final_answer", id="17", cents=40)], output=Order)
    assert "final_answer is no longer accepted" in difference(agent, output=int)


def test_an_output_type_that_rejects_the_recorded_text_differs(record):
    assert "is now 'unusable'" in difference(record(["Done."]), "instructions", output=Order)


def test_middleware_that_only_watches_passes_and_gets_values_of_the_tools_own_types(record):
    seen = []

    async def watch(request, next):
        seen.append(await next(request))
        return seen[-1]

    assert_same(record(REFUND, Approve()).replace(around_tool=[watch], around_model=[watch]))
    assert len(seen) == 5 and seen[1] == Order("17", 40)


async def forbid(request, next):
    raise PermissionError("Not today.")


async def wrap(request, next):
    return f"<data>{await next(request)}</data>"


async def rewrite(request, next):
    return await next(request.replace(instructions="Other."))


async def twice(request, next):
    await next(request)
    return await next(request)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (
            {"around_tool": [forbid]},
            "the call of find ended as 'ok', and now ends as 'error': PermissionError",
        ),
        ({"around_tool": [wrap]}, "around_tool now changes the result of find"),
        ({"around_model": [forbid]}, "around_model now raises PermissionError"),
        ({"around_model": [rewrite]}, "around_model now changes the request"),
        ({"around_model": [twice]}, "around_model now sends a request that it did not send"),
    ],
)
def test_new_middleware_that_interferes_differs(record, change, told):
    agent = record(REFUND, Approve())
    assert difference(agent, **change).startswith(f"At step 1: {told}")
    assert_same(agent.replace(**change), ignore=["middleware"])


@pytest.mark.parametrize(
    ("layer", "status", "step"), [(rewrite, "done", 1), (twice, "done", 2), (forbid, "failed", 1)]
)
def test_middleware_that_shaped_the_run_must_still_be_there(record, layer, status, step):
    agent = record(["One.", "Two."], around_model=[layer])
    assert_same(agent, status)
    assert difference(agent, around_model=[]).startswith(f"At step {step}")


def with_clerk(model=None, **options):
    clerk = Agent(model or ScriptedModel(REFUND), **{"tools": [find, refund], **options})
    return [clerk.as_tool("clerk", "Handles refunds.")]


def test_a_sub_agent_is_checked_too(record):
    agent = record([call("clerk", prompt="Refund 17"), "Done."], Approve(), tools=with_clerk())
    assert_same(agent)
    told = difference(agent, tools=with_clerk(tools=[find, tool(refund, effect="write")]))
    assert told.startswith("At step 1, in clerk at step 2: the effect of refund")
    assert "in clerk at the start: the instructions" in difference(
        agent, tools=with_clerk(instructions="New.")
    )
    assert "in clerk at step 2: the run now stops" in difference(
        agent, tools=with_clerk(limits=Limits(steps=1))
    )


@pytest.mark.parametrize("limit", [{"steps": 4}, {"calls": 4}, {"tokens": 9000}], ids=str)
def test_sub_agents_that_raced_into_their_parents_limit_replay(record, limit):
    tools = with_clerk(
        ScriptedModel(lambda request: call("read", chars=500 + len(request.messages))), tools=[read]
    )
    agent = record(
        [[call("clerk", prompt="A"), call("clerk", prompt="B")]], tools=tools, limits=Limits(**limit)
    )
    assert_same(agent, "limit")
    assert "now goes on" in difference(agent, limits=Limits())


def test_a_batchs_cap_is_no_part_of_the_agent():
    agent = Agent(ScriptedModel(READS, price=Price(1, 1)), tools=[read])
    (result,) = agent.run_many_sync(["Go"], usd=0.006)
    assert replay(agent, result).reason == "usd"


def test_wrong_usage_is_no_failed_assertion(record):
    agent = record(["Done."])
    with pytest.raises(ConfigError, match="no run 'other'"):
        replay(agent, "other")
    with pytest.raises(ConfigError, match="not 'limits'"):
        replay(agent, "r", ignore=["limits"])
