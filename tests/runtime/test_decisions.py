"""Approvals, and writes whose outcome is unknown."""

import json
import threading

import pytest
from support.server import call

from treadle import Approve, ConfigError, Context, Deny, Limits, Settle, Unfinished, tool


@pytest.fixture
def refund(paid):
    @tool(effect="destructive")
    def refund(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return refund


@pytest.fixture
def charge(paid):
    def charge(cents: int) -> str:
        paid.append(cents)
        if len(paid) == 1:
            raise RuntimeError("gateway") from ConnectionResetError()
        return "charged"

    return charge


def test_calls_wait_for_approval_and_are_answered_one_at_a_time(stage, refund, paid):
    agent = stage.agent([[call("refund", cents=n) for n in (1, 2, 3)], "Done."], tools=[refund])
    paused = stage.run(agent)
    first, second, third = paused.pending
    assert (paused.status, paused.reason, first.arguments, paid) == ("paused", "approval", {"cents": 1}, [])
    with pytest.raises(Unfinished, match="paused"):
        _ = paused.text

    assert stage.resume(agent, paused, {second.id: Approve()}).pending == [first, third]
    assert paid == []
    assert stage.resume(agent, paused, {first.id: Approve()}).pending == [third]
    done = stage.resume(agent, paused, {first.id: Approve(), third.id: Deny("too much")})
    assert paid == [1, 2] and [c.outcome for c in done.calls] == ["ok", "ok", "skipped"]
    assert "too much" in stage.requests[-1].results[2]
    assert stage.resume(agent, paused, {first.id: Approve()}).text == "Done." and paid == [1, 2]


def test_a_bad_decision_refuses_them_all(stage, refund, paid):
    agent = stage.agent([[call("refund", cents=1), call("refund", cents=2)], "Done."], tools=[refund])
    paused = stage.run(agent)
    first, second = paused.pending
    stage.resume(agent, paused, {second.id: Deny("no")})
    for bad in ({second.id: Approve()}, {"p9": Approve()}, {second.id: True}):
        with pytest.raises(ConfigError):
            stage.resume(agent, paused, {first.id: Approve(), **bad})
    assert paid == [] and agent.get_sync(paused).pending == [first]


def test_the_callback_sees_only_valid_calls_and_cannot_alter_them(stage, refund, paid):
    def approve(pending, context):
        cents, pending.arguments["cents"] = pending.arguments["cents"], 999
        return {1: Approve(), 2: Settle({"by": "hand"}), 3: None}[cents]

    calls = [call("refund", cents=n) for n in ("lots", 1, 2, 3)]
    result = stage.run(stage.agent([calls], tools=[refund], approve=approve))
    assert paid == [1] and [p.arguments for p in result.pending] == [{"cents": 3}]
    assert [(c.outcome, c.result) for c in result.calls[1:]] == [("ok", "paid"), ("ok", '{"by":"hand"}')]


def test_a_callback_that_answers_with_no_decision_approves_nothing(stage, refund, paid):
    with pytest.raises(ConfigError, match="Approve"):
        stage.run(stage.agent([call("refund", cents=1)], tools=[refund], approve=lambda *_: True))
    assert paid == []


@pytest.mark.parametrize(
    ("decision", "charges", "told"),
    [
        (Approve(again=True), [5, 7], "charged"),
        (Deny("stop"), [5], "stop"),
        (Settle("went through"), [5], "went through"),
    ],
)
def test_after_an_unknown_outcome_the_next_call_is_held(stage, charge, paid, decision, charges, told):
    script = [call("charge", cents=5), call("charge", cents=7), "Done."]
    agent = stage.agent(script, tools=[charge], approve=lambda *_: Approve(again=True))
    paused = stage.run(agent)
    [pending] = paused.pending
    assert (paused.reason, pending.arguments, paused.calls[0].outcome) == ("unknown", {"cents": 5}, "unknown")
    assert stage.resume(agent, paused, {pending.id: Approve()}).pending == [pending]

    assert stage.resume(agent, paused, {pending.id: decision}).status == "done"
    assert paid == charges and told in stage.requests[-1].results[1]
    assert stage.requests[-1].results[0] == stage.requests[1].results[0]


def test_settling_skips_every_call_that_was_made_without_knowing(stage, charge, paid):
    script = [call("charge", cents=5), [call("charge", cents=7), call("charge", cents=5)], "Done."]
    agent = stage.agent(script, tools=[charge])
    paused = stage.run(agent)
    stage.resume(agent, paused, {paused.pending[0].id: Settle("went through")})
    assert paid == [5]


def test_going_on_after_an_unknown_outcome_does_not_approve_unseen_arguments(stage, charge, paid):
    agent = stage.agent(
        [call("charge", cents=5), call("charge", cents=7)], tools=[tool(charge, effect="destructive")]
    )
    result = stage.run(agent)
    for decision in (Approve(), Approve(again=True)):
        result = stage.resume(agent, result, {result.pending[0].id: decision})
    assert paid == [5] and [(p.reason, p.arguments) for p in result.pending] == [("approval", {"cents": 7})]


def test_an_unknown_outcome_follows_the_history_into_later_runs_with_its_key(stage):
    keys = []

    def charge(context: Context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    agent = stage.agent(
        [call("charge"), "Unsure.", "Hello.", call("charge"), "Done.", call("charge"), "Again."],
        tools=[charge],
    )
    result = stage.run(agent)
    for _ in range(2):
        result = stage.run(agent, history=json.loads(json.dumps(result.messages)))
    assert (result.reason, len(keys)) == ("unknown", 1)
    result = stage.resume(agent, result, {result.pending[0].id: Approve(again=True)})
    assert stage.run(agent, history=result.messages).text == "Again."
    assert keys[0] == keys[1] != keys[2]


def test_a_write_that_outlives_its_timeout_runs_once_and_its_late_result_is_kept(stage, paid):
    may_finish = threading.Event()

    def charge() -> str:
        may_finish.wait(10)
        paid.append(1)
        return "receipt 9"

    @tool(effect="read", timeout=5)
    def wait():
        may_finish.set()
        threading.Event().wait(0.1)

    script = [call("charge"), call("wait"), call("charge")]
    result = stage.run(stage.agent(script, tools=[charge, wait], limits=Limits(tool_seconds=0.05)))
    assert paid == [1] and result.reason == "unknown"
    assert result.pending[0].late_result == result.calls[0].late_result == "receipt 9"
    assert (
        "unknown" in stage.requests[1].results[0] and stage.requests[2].results[0] == result.calls[0].result
    )


def test_a_paused_run_is_no_history_until_it_is_abandoned(stage, refund, paid):
    agent = stage.agent([call("refund", cents=1), "Fine."], tools=[refund])
    paused = stage.run(agent)
    with pytest.raises(ConfigError, match="Resume or abandon"):
        stage.run(agent, history=json.loads(json.dumps(paused.messages)))
    abandoned = agent.abandon_sync(paused)
    assert stage.run(agent, "Never mind.", history=abandoned.messages).text == "Fine."
    assert stage.resume(agent, paused, {paused.pending[0].id: Approve()}).status == "abandoned" and paid == []


def test_a_run_that_had_deps_needs_them_again(stage, refund, paid):
    agent = stage.agent([call("refund", cents=1), "Done."], tools=[refund])
    paused = stage.run(agent, deps=object())
    with pytest.raises(ConfigError, match="deps"):
        stage.resume(agent, paused, {paused.pending[0].id: Approve()})
    assert agent.get_sync(paused).pending == paused.pending
    assert stage.resume(agent, paused, {paused.pending[0].id: Approve()}, deps=0).status == "done"


def test_a_settled_value_is_treated_like_the_tools_own(stage, refund):
    agent = stage.agent(
        [call("refund", cents=1)], tools=[tool(refund, final=True)], limits=Limits(result_chars=200)
    )
    paused, receipt = stage.run(agent), {"lines": ["x"] * 500}
    result = stage.resume(agent, paused, {paused.pending[0].id: Settle(receipt)})
    assert result.output == receipt and len(result.calls[0].result) <= 200
