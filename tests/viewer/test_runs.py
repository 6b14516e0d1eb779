import re
import sqlite3
import threading
from contextlib import closing

import pytest
from support.server import Say, Server

from treadle import Agent, Limits, Price, tool
from treadle.testing import ScriptedModel, call


@tool(effect="destructive")
def refund(cents: int) -> str:
    return "refunded"


@pytest.fixture
def three_runs(journal):
    def run(run_id, script, **options):
        agent = Agent(
            ScriptedModel(script, price=Price(100, 100)), tools=[refund], journal=journal, **options
        )
        return agent.run_sync(f"Prompt of {run_id}", run_id=run_id)

    return [
        run("first", ["Done."]),
        run("second", [call("refund", cents=5)]),
        run("third", [], limits=Limits(steps=0)),
    ]


def ids(done):
    return [row["run_id"] for row in done.json()]


def test_runs_are_listed_newest_first_with_status_cost_and_age(treadle, three_runs):
    header, *rows = (re.split(r"\s{2,}", line) for line in treadle("runs").out.splitlines())
    assert header == ["RUN", "STATUS", "STEPS", "COST", "AGE", "PROMPT"]
    assert [row[:3] for row in rows] == [
        ["third", "limit (steps)", "0"],
        ["second", "paused (approval)", "1"],
        ["first", "done", "1"],
    ]
    assert rows[2][3] == f"${three_runs[0].usage.usd:.4f}" != "$0.0000"
    assert re.fullmatch(r"[\d.]+ m?s", rows[2][4])
    assert rows[2][5] == "Prompt of first"


def test_the_limit_counts_runs_that_pass_the_filter(treadle, three_runs):
    assert ids(treadle("runs", "--json", "--limit", 2)) == ["third", "second"]
    assert ids(treadle("runs", "--json", "--status", "done", "--limit", 1)) == ["first"]
    assert ids(treadle("runs", "--json", "--status", "failed")) == []


def test_a_cost_that_was_not_stored_is_looked_up_and_an_unknown_one_is_not_zero(treadle, journal):
    with Server(lambda _: Say("Hi.", usage=(1000, 100))) as server:
        for name in ("claude-haiku-4-5", "unheard-of"):
            Agent(server.model("anthropic", name), journal=journal).run_sync("Hi", run_id=name)
    assert [row["usage"]["usd"] for row in treadle("runs", "--json").json()] == [None, pytest.approx(0.0015)]
    assert " ? " in treadle("runs").out.splitlines()[1]


def test_listing_a_journal_that_does_not_exist_makes_none(treadle, tmp_path):
    done = treadle("runs")
    assert (done.status, done.out) == (0, "")
    assert "no runs" in done.err
    assert treadle("runs", "--json").json() == []
    assert list(tmp_path.iterdir()) == []


def test_a_deleted_run_is_gone_and_the_others_stay(treadle, three_runs):
    assert treadle("runs", "--delete", "second", "--json").json() == {"deleted": "second"}
    assert ids(treadle("runs", "--json")) == ["third", "first"]
    assert treadle("show", "second").status == treadle("runs", "--delete", "second").status == 2


def test_delete_with_a_filter_deletes_nothing(treadle, three_runs):
    assert treadle("runs", "--delete", "second", "--status", "done").status == 2
    assert len(treadle("runs", "--json").json()) == 3


def test_a_run_in_progress_can_be_listed_and_shown_but_not_deleted(treadle, journal):
    entered, release = threading.Event(), threading.Event()

    def export() -> str:
        entered.set()
        return str(release.wait(30))

    agent = Agent(ScriptedModel([call("export"), "Done."]), tools=[export], journal=journal)
    runner = threading.Thread(target=agent.run_sync, args=("Export",), kwargs={"run_id": "live"})
    runner.start()
    try:
        assert entered.wait(30)
        assert ids(treadle("runs", "--json", "--status", "running")) == ["live"]
        assert "export({}) -> running" in treadle("show", "live").out
        assert treadle("runs", "--delete", "live").status == 5
    finally:
        release.set()
        runner.join()
    assert agent.get_sync("live").text == "Done."


@pytest.mark.parametrize("damage", ["not JSON", '{"type":"Queued"}'])
def test_a_damaged_run_is_named_and_hides_no_other(treadle, journal, three_runs, damage):
    with closing(sqlite3.connect(journal)) as database, database:
        database.execute("UPDATE events SET event = ? WHERE run_id = 'second' AND seq = 0", (damage,))
    done = treadle("runs", "--json")
    assert (done.status, ids(done)) == (1, ["third", "first"])
    assert "'second' is left out" in done.err


def test_an_id_or_a_prompt_can_neither_steer_the_terminal_nor_add_a_row(treadle, journal):
    hostile = "\x1b[2J\x9b1m\u202e\nforged  done"
    Agent(ScriptedModel(["Hi."]), journal=journal).run_sync(hostile, run_id=hostile)
    _, row = treadle("runs").out.splitlines()
    assert row.isascii() and row.isprintable()
    assert ids(treadle("runs", "--json")) == [hostile]
