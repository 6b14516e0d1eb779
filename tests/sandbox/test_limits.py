"""How much a command may use, and that nothing of it outlives the call."""

import asyncio
import shlex
import subprocess
import sys
import uuid

import pytest
from support.real_tools import agent_for, eventually, processes_with, use

from treadle import Limits
from treadle.testing import call
from treadle.tools import Shell


def sh(workspace, command, **options):
    return use(Shell(workspace, **options), "shell", command=command)


@pytest.fixture
def marker():
    return f"marker-{uuid.uuid4()}"


def daemon(marker):
    """A process that leaves its session, ignores signals and closes its output."""
    return f"setsid sh -c 'trap \"\" TERM HUP; touch started; sleep 60; : {marker}' >/dev/null 2>&1 &"


@pytest.mark.parametrize(("write", "outcome"), [(False, "error"), (True, "unknown")])
def test_a_timeout_kills_every_process_and_keeps_the_output(workspace, marker, write, outcome):
    done = sh(workspace, f"echo begun; {daemon(marker)} sleep 60", timeout=0.5, write=write)
    assert done.outcome == outcome
    assert "timed out after 0.5 s" in done.result
    assert "begun" in done.result
    assert not processes_with(marker)


def test_background_processes_end_with_the_command(workspace, marker):
    done = sh(workspace, f"{daemon(marker)} until [ -e started ]; do sleep 0.01; done", write=True)
    assert done.outcome == "ok"
    assert not processes_with(marker)


def test_the_runs_own_timeout_kills_every_process(workspace, marker):
    reply = call("shell", command=f"{daemon(marker)} sleep 60")
    agent = agent_for(Shell(workspace, write=True), reply, limits=Limits(tool_seconds=0.5))
    assert agent.run_sync("Go.").calls[0].outcome == "unknown"
    assert eventually(lambda: not processes_with(marker))


async def test_cancelling_the_run_kills_every_process(workspace, marker):
    run = asyncio.create_task(
        agent_for(Shell(workspace), call("shell", command=f"sleep 60; : {marker}")).run("Go.")
    )
    assert await asyncio.to_thread(eventually, lambda: processes_with(marker))
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert await asyncio.to_thread(eventually, lambda: not processes_with(marker))


def test_every_process_ends_when_we_are_killed(workspace, marker):
    code = (
        "import asyncio, sys; from treadle.tools import Shell; "
        "(shell,) = Shell(sys.argv[1], write=True); asyncio.run(shell(sys.argv[2]))"
    )
    with subprocess.Popen([sys.executable, "-c", code, workspace, f"{daemon(marker)} sleep 60"]) as parent:
        started = eventually((workspace / "started").exists)
        parent.kill()
    assert started
    assert eventually(lambda: not processes_with(marker))


def test_long_output_keeps_both_ends(workspace):
    done = sh(workspace, "seq 1000000")
    assert done.result.startswith("1\n2\n")
    assert done.result.endswith("\n1000000\n")
    assert "[6,853,896 bytes left out]" in done.result


def test_a_flood_of_output_is_stopped(workspace):
    done = sh(workspace, "yes")
    assert "printed over 32 MB" in done.result
    assert len(done.result) < 40_000


def test_one_process_cannot_pass_the_memory_limit(workspace):
    assert "MemoryError" in sh(workspace, "python3 -c 'b\"x\" * 200_000_000'", memory_mb=100).result


@pytest.mark.parametrize(
    "command",
    [
        "for n in 1 2 3 4; do python3 -c 'import time; a = b\"x\" * 50_000_000; time.sleep(60)' & done; wait",
        "python3 -c 'import mmap, time; m = mmap.mmap(-1, 200_000_000); m[::4096]; time.sleep(60)'",
        "head -c 60M /dev/zero > /tmp/a; head -c 60M /dev/zero > /dev/shm/a; sleep 60",
    ],
    ids=["many processes", "shared memory", "temporary files"],
)
def test_the_memory_limit_is_for_the_whole_command(workspace, command):
    assert "over 100 MB of memory" in sh(workspace, command, memory_mb=100, timeout=30).result


def test_memory_that_forks_share_counts_once(workspace):
    code = "import os, time; a = b'x' * 50_000_000; os.fork(); os.fork(); time.sleep(0.4)"
    assert sh(workspace, f"python3 -c {shlex.quote(code)}", memory_mb=100).outcome == "ok"


def test_too_many_processes_are_stopped_also_for_root(workspace):
    done = sh(workspace, "for n in $(seq 1200); do sleep 60 & done; wait", timeout=50)
    assert "over 1024 processes" in done.result


def test_a_file_cannot_pass_a_gigabyte(workspace):
    done = sh(workspace, "truncate -s 1G fits && truncate -s 1025M big", write=True)
    assert done.outcome == "error"
    assert [(workspace / name).stat().st_size for name in ("fits", "big")] == [2**30, 0]
