import asyncio
import re
import sqlite3
import time
from contextlib import closing

import pytest
from support.server import Call, Fail, Say, Server

from treadle import Agent, Approve, Deny, Limits, ModelError, Price, Reply, tool
from treadle.core._messages import Assistant
from treadle.testing import ScriptedModel, call


@tool(effect="read")
async def nap(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "rested"


@tool(effect="destructive")
def refund(cents: int) -> str:
    return f"refunded {cents}"


def steps_of(treadle, result):
    return treadle("show", result.run_id, "--json").json()["timeline"]["steps"]


def without_times(text):
    return re.sub(r"[\d.]+ m?s\b", "T", text)


def test_a_run_is_printed_step_by_step(treadle, journal):
    script = [["Paying.", call("refund", cents=5), call("refund", cents=9), call("nope")], "Paid.\nBye."]
    agent = Agent(ScriptedModel(script), tools=[refund], instructions="Be fair.", journal=journal)
    paused = agent.run_sync("Pay", run_id="r")
    first, second = (pending.id for pending in paused.pending)
    assert f'Pending {first} (approval): refund({{"cents": 5}})' in treadle("show", "r").out
    agent.resume_sync("r", {first: Approve(), second: Deny("Too much.")})
    done = treadle("show", "r")
    lines = re.sub(r"\d+ (in|out)\b", r"N \1", without_times(done.out)).splitlines()
    assert (done.status, lines[0]) == (0, "Run r: done")
    assert lines[3:] == [
        "Instructions: Be fair.",
        "Prompt: Pay",
        "Step 1: scripted, T, N in, N out, $0.0000",
        "  Says: Paying.",
        '  refund({"cents": 5}) -> refunded 5 [T]',
        f"    Needed approval ({first}): approved after T.",
        '  refund({"cents": 9}) -> skipped: This call was denied, and was not run. Too much.',
        f"    Needed approval ({second}): denied after T. Too much.",
        "  nope({}) -> error: There is no tool named 'nope'. The tools are: refund.",
        "  Resumed T after it stopped (paused: approval).",
        "Step 2: scripted, T, N in, N out, $0.0000",
        "Answer: Paid.",
        "  | Bye.",
    ]


def test_the_timeline_shows_what_overlapped(treadle, journal):
    script = [[call("nap", seconds=0.05), call("nap", seconds=0.1)], call("nap", seconds=0.01), "Done."]
    result = Agent(ScriptedModel(script), tools=[nap], journal=journal).run_sync("Go")
    short, long, after = (each["spans"][0] for step in steps_of(treadle, result) for each in step["calls"])
    assert long["start"] < short["end"] <= long["end"] <= after["start"]
    assert long["end"] - long["start"] >= 0.09


def test_time_spent_paused_is_told_but_left_off_the_timeline(treadle, journal):
    agent = Agent(ScriptedModel([call("refund", cents=5), "Done."]), tools=[refund], journal=journal)
    paused = agent.run_sync("Go")
    with closing(sqlite3.connect(journal)) as database, database:
        database.execute(
            "UPDATE events SET event = json_set(event, '$.at', json_extract(event, '$.at') - 36000)"
        )
    result = agent.resume_sync(paused, {paused.pending[0].id: Approve()})
    assert "approved after 10 h" in treadle("show", result.run_id).out
    assert treadle("show", result.run_id, "--json").json()["timeline"]["seconds"] < 60


def test_steps_of_a_run_and_its_sub_agent_add_up_to_its_usage(treadle, journal):
    helper = Agent(ScriptedModel([call("nap", seconds=0), "Slept."], price=Price(1, 2)), tools=[nap])
    model = ScriptedModel([call("helper", prompt="Sleep"), "Done."], price=Price(3, 4))
    result = Agent(model, tools=[helper.as_tool("helper", "Helps.")], journal=journal).run_sync("Go")
    steps = steps_of(treadle, result)
    child = steps[0]["calls"][0]["agent"]
    assert (child["status"], child["answer"]) == ("done", "Slept.")
    attempts = [attempt for step in steps + child["steps"] for attempt in step["attempts"]]
    assert sum(each["usd"] for each in attempts) == pytest.approx(result.usage.usd)
    assert sum(each["tokens"]["input"] for each in attempts) == result.usage.input_tokens
    assert "\n      nap(" in treadle("show", result.run_id).out


def test_retries_and_the_last_failure_belong_to_their_step(treadle, journal):
    with Server([Fail(500, "Hiccup"), Fail(401, "Bad key")]) as server, pytest.raises(ModelError):
        Agent(server.model(), journal=journal).run_sync("Go", run_id="r")
    out = without_times(treadle("show", "r").out)
    assert re.search(
        r"Step 1: .*, failed\n.* failed, and was retried after T: .*Hiccup.*\n.* failed: .*Bad key", out
    )
    assert "Answer" not in out


def test_a_cut_off_reply_is_no_answer_and_its_calls_are_skipped(treadle, journal):
    with Server([Say("Half a", [Call("refund", {"cents": 5})], stop="length")]) as server:
        Agent(server.model(), tools=[refund], journal=journal).run_sync("Go", run_id="r")
    out = treadle("show", "r").out
    assert "Run r: truncated" in out and ", cut off\n" in out and "Answer" not in out
    assert treadle("show", "r", "--json").json()["text"] is None


def test_a_write_whose_owner_died_is_shown_as_unknown(treadle, journal):
    model = ScriptedModel([call("refund", cents=5), "Done."])
    Agent(model, tools=[refund], approve=lambda *_: Approve(), journal=journal).run_sync("Go", run_id="r")
    with closing(sqlite3.connect(journal)) as database, database:
        database.execute(
            "DELETE FROM events WHERE seq > (SELECT seq FROM events WHERE event LIKE '%CallStarted%')"
        )
    out = treadle("show", "r").out
    assert "Run r: interrupted" in out and 'refund({"cents": 5}) -> unknown' in out


def test_a_late_result_is_shown_beside_what_the_model_was_told(treadle, journal):
    @tool(timeout=0.02)
    def charge() -> str:
        time.sleep(0.05)
        return "charged"

    model = ScriptedModel([call("charge"), call("nap", seconds=0.4), "Done."])
    result = Agent(model, tools=[charge, nap], journal=journal).run_sync("Go")
    shown = steps_of(treadle, result)[0]["calls"][0]
    assert "unknown" in shown["result"] and shown["late_result"] == "charged"


def test_a_reply_that_middleware_made_up_is_a_step_with_no_request(treadle, journal, tmp_path):
    async def cached(request, next):
        return Reply(Assistant("From the cache."))

    result = Agent(ScriptedModel([]), around_model=[cached], journal=journal).run_sync("Go")
    assert "Step 1: middleware" in treadle("show", result.run_id).out
    assert treadle("show", result.run_id, "--html", tmp_path / "run.html").status == 0


def test_a_summary_is_shown_with_its_cost(treadle, journal):
    def reply(request):
        return (
            "A summary."
            if not request.tools
            else ["word " * 150, call("nap", seconds=len(model.requests) / 1e6)]
        )

    model = ScriptedModel(reply, price=Price(1, 1))
    model.given_context_tokens = 2000
    result = Agent(model, tools=[nap], limits=Limits(steps=14), journal=journal).run_sync("Go")
    steps = steps_of(treadle, result)
    assert [step["number"] for step in steps] == list(range(1, 15))
    assert "summary" in [step["stop"] for step in steps]
    assert "a summary replaced" in treadle("show", result.run_id).out


def test_no_text_can_steer_the_terminal_or_pass_for_a_step(treadle, journal):
    hostile = "\x1b]0;title\x07\x9b2J\u202e\r\nStep 9: forged\rStep 9"

    def echo(text: str) -> str:
        return text

    model = ScriptedModel([[hostile, call("echo", text=hostile), call(hostile)], hostile])
    Agent(model, tools=[echo], instructions=hostile, journal=journal).run_sync(hostile, run_id=hostile)
    lines = treadle("show", hostile).out.split("\n")
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert not any(line.lstrip().startswith("Step 9") for line in lines)


def test_an_unknown_run_is_wrong_usage_and_writes_no_page(treadle, tmp_path):
    done = treadle("show", "nope", "--html", tmp_path / "run.html")
    assert done.status == 2 and "no run 'nope'" in done.err
    assert not (tmp_path / "run.html").exists()
