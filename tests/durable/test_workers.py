"""`treadle worker` as a process: killed, frozen, drained, and left without its servers."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.temporal import eventually, freeze, thaw

from treadle import Settle
from treadle.durable import RemoteAgent

CLERK = Path(__file__).with_name("clerk.py")


def treadle(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "treadle", *map(str, arguments)], capture_output=True, text=True
    )


def in_flight(remote, ledger, **prompts):
    """Start runs, and wait until each is in its call that waits at the gate."""
    for run_id, prompt in prompts.items():
        remote.start_sync(prompt, run_id=run_id)
    for run_id, prompt in prompts.items():
        before = prompt[: prompt.index(":gate")].split()
        eventually(lambda: len(ledger.calls(run_id)) == len(before))  # noqa: B023


def made(ledger, run_id):
    return [(tool, number, pid) for _, tool, number, pid in ledger.calls(run_id)]


def test_a_dead_workers_runs_go_on_and_its_write_in_flight_is_unknown(workers, remote, ledger):
    first = workers.start()
    in_flight(remote, ledger, reading="pay:0 look:gate pay:0", writing="pay:gate pay:0")
    first.kill()
    first.wait()
    ledger.open_gate()
    old, new = first.pid, workers.start().pid
    eventually(lambda: remote.get_sync("reading").status == "done")
    assert made(ledger, "reading") == [("pay", 0, old), ("look", 1, old), ("look", 1, new), ("pay", 2, new)]
    [pending] = eventually(lambda: remote.get_sync("writing").pending)
    assert (pending.tool, pending.reason) == ("pay", "unknown")
    eventually(lambda: remote.get_sync("writing").status == "paused")
    assert remote.resume_sync("writing", {pending.id: Settle("It went through.")}).text == "All done."
    assert made(ledger, "writing") == [("pay", 0, old), ("pay", 1, new)]


def test_a_worker_that_only_seemed_dead_begins_no_write_and_serves_again(workers, remote, ledger):
    first = workers.start()
    in_flight(remote, ledger, run="look:gate pay:0")
    freeze(first)
    ledger.open_gate()
    second = workers.start()
    result = remote.resume_sync("run")
    second.kill()
    thaw(first)
    assert remote.run_sync("pay:0", run_id="later").text == "All done."
    assert made(ledger, "run") == [("look", 0, first.pid), ("look", 0, second.pid), ("pay", 1, second.pid)]
    assert remote.get_sync("run").messages == result.messages


def test_a_drain_finishes_the_write_in_flight_and_hands_every_run_on(workers, remote, ledger):
    first = workers.start()
    in_flight(remote, ledger, reading="look:gate pay:0", writing="pay:gate pay:0")
    first.terminate()
    time.sleep(4)  # longer than a cancelled Agent waits for a write
    ledger.open_gate()
    assert first.wait(30) == 0
    assert [remote.get_sync(run_id).status for run_id in ("reading", "writing")] == ["running"] * 2
    old, new = first.pid, workers.start().pid
    eventually(lambda: all(remote.get_sync(run_id).status == "done" for run_id in ("reading", "writing")))
    assert made(ledger, "reading") == [("look", 0, old), ("look", 0, new), ("pay", 1, new)]
    assert made(ledger, "writing") == [("pay", 0, old), ("pay", 1, new)]
    assert "Traceback" not in workers.log(first)


def test_a_second_signal_cuts_the_drain_short(workers, remote, ledger):
    process = workers.start()
    in_flight(remote, ledger, run="pay:gate")
    process.send_signal(signal.SIGINT)
    eventually(lambda: "Handing runs on" in workers.log(process))
    process.terminate()
    assert process.wait(10) == -signal.SIGTERM


def test_a_drain_ends_although_temporal_is_down(workers, remote, ledger, temporal):
    process = workers.start()
    in_flight(remote, ledger, run="look:gate")
    temporal.stop()
    try:
        process.terminate()
        assert process.wait(60) == 0
    finally:
        temporal.start()
    assert remote.get_sync("run").status == "running"


@pytest.mark.parametrize("name", ["temporal", "postgres"])
def test_a_client_and_a_write_in_flight_outlast_a_servers_restart(workers, remote, ledger, request, name):
    server, process = request.getfixturevalue(name), workers.start()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(remote.run_sync, "pay:gate pay:0", run_id="waiting")
        try:
            eventually(ledger.calls)
            server.stop()
            arriving = threads.submit(remote.run_sync, "pay:0", run_id="arriving")
            time.sleep(5)  # longer than a lease lasts, or a heartbeat may be late
            server.start()
            assert arriving.result(60).text == "All done."
        finally:
            ledger.open_gate()
        assert waiting.result(60).text == "All done."
    assert made(ledger, "waiting") == [("pay", 0, process.pid), ("pay", 1, process.pid)]


@pytest.fixture
def cluster_flags(temporal, queue, journal):
    return ["--journal", journal, "--temporal", temporal.address, "--queue", queue]


def test_the_command_answers_a_pause_and_leaves_the_rest_to_a_worker(workers, remote, ledger, cluster_flags):
    first = workers.start()
    in_flight(remote, ledger, writing="pay:gate pay:0")
    first.kill()
    second = workers.start()
    eventually(lambda: remote.get_sync("writing").status == "paused")
    [pending] = remote.get_sync("writing").pending
    done = treadle("resume", "writing", "--settle", f"{pending.id}=ok", *cluster_flags)
    assert (done.returncode, done.stdout) == (0, "All done.\n"), done.stderr
    assert made(ledger, "writing") == [("pay", 0, first.pid), ("pay", 1, second.pid)]


def test_a_batch_goes_over_the_workers_once(workers, cluster_flags, ledger, tmp_path):
    pids = {workers.start("--concurrency=2").pid for _ in range(2)}
    prompts, out = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("".join(f"pay:0.5{n}\n" for n in range(8)))
    for _ in range(2):
        done = treadle("batch", prompts, "--out", out, *cluster_flags)
        assert done.returncode == 0, done.stderr
        lines = [json.loads(line) for line in out.read_text().splitlines()]
        assert [line["calls"][0]["arguments"]["wait"] for line in lines] == [f"0.5{n}" for n in range(8)]
    assert (len(ledger.calls()), {pid for *_, pid in ledger.calls()}) == (8, pids)


def test_settings_come_from_where_temporals_tools_find_them(
    workers, temporal, queue, journal, tmp_path, monkeypatch
):
    (tmp_path / "temporal.toml").write_text('[profile.staging]\nnamespace = "other"\n')
    workers.start(TEMPORAL_CONFIG_FILE=str(tmp_path / "temporal.toml"), TEMPORAL_PROFILE="staging")
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "other")
    assert (
        RemoteAgent(queue, temporal=temporal.address, journal=journal).run_sync("pay:0").text == "All done."
    )


@pytest.mark.parametrize(
    ("agent", "variables", "message"),
    [
        ("", {}, "FILE_OR_MODULE:AGENT"),
        (":pay", {}, "Its agents: agent, without_journal"),
        (":without_journal", {}, "postgresql://"),
        (":agent", {"TEMPORAL_NAMESPACE": "misspelt"}, "misspelt"),
        (":agent", {"TEMPORAL_PROFILE": "misspelt"}, "misspelt"),
        (":agent", {"TEMPORAL_API_KEY": "hunter2"}, "TEMPORAL_TLS"),  # A key is never sent in the clear.
    ],
)
def test_a_worker_that_cannot_serve_says_why(
    temporal, journal, ledger, monkeypatch, agent, variables, message
):
    for name, value in {"JOURNAL": journal, "LEDGER": str(ledger.path), **variables}.items():
        monkeypatch.setenv(name, value)
    done = treadle("worker", f"{CLERK}{agent}", "--temporal", temporal.address, "--queue", "q")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert message in done.stderr and "hunter2" not in done.stderr
