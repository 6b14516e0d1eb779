"""A SQLite journal and the disk under it: what is synced when, and disks that are full or read-only."""

import ctypes
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support import forks
from support.needs import require
from support.server import Server, call

from treadle import Agent, JournalError, Limits, Settle, tool
from treadle.testing import ScriptedModel
from treadle.testing import call as scripted_call

TRACED = """
import asyncio, os, sys
from treadle import Agent, Limits, tool
from treadle.testing import ScriptedModel, call

@tool(effect="read")
async def look(number: int) -> str:
    "Look."
    return "x" * 30_000

@tool
async def pay(number: int) -> str:
    "Pay."
    os.write(1, b"PAYING")
    return "paid"

async def main():
    script = [call("pay" if number % 100 == 50 else "look", number=number) for number in range(400)]
    agent = Agent(ScriptedModel([*script, "Done."]), tools=[look, pay], journal=sys.argv[1],
                  limits=Limits(steps=None))
    await agent.run("Go")
    os.write(1, b"FINISHED")

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def system_calls(tmp_path_factory):
    """Each as (thread, text), up to the end of a run that is long enough for a checkpoint."""
    strace = require(shutil.which("strace"), "strace is not on PATH. Install the strace package.")
    folder = tmp_path_factory.mktemp("traced")
    options = ["-f", "-y", "-s", "4096", "-e", "trace=write,pwrite64,fsync,fdatasync", "-o", folder / "trace"]
    program = [sys.executable, "-c", TRACED, folder / "runs.db"]
    subprocess.run([strace, *options, *program], check=True, stdout=subprocess.DEVNULL)
    lines = [tuple(line.split(maxsplit=1)) for line in (folder / "trace").read_text().splitlines()]
    return lines[: next(place for place, (_, text) in enumerate(lines) if '"FINISHED"' in text) + 1]


def is_sync(text, file=""):
    return bool(re.match(rf"f(data)?sync\(\d+<.*{file}>", text))


def test_that_a_write_is_starting_is_synced_before_it_starts(system_calls):
    written, synced, payments = "", "", 0
    for _, text in system_calls:
        if text.startswith("pwrite64(") and "runs.db-wal>" in text:
            written += text
        elif is_sync(text, "runs.db-wal") and text.endswith("= 0"):
            written, synced = "", written
        elif '"PAYING"' in text:
            assert re.search(rf'CallStarted[^}}]*call\\":{100 * payments + 50}\b', synced)
            payments += 1
    assert payments == 4


def test_the_event_loop_never_syncs_and_reads_cost_no_sync(system_calls):
    loop_thread = system_calls[-1][0]
    syncs = [(thread, text) for thread, text in system_calls if is_sync(text)]
    assert [text for thread, text in syncs if thread == loop_thread] == []
    assert any(is_sync(text, "runs.db") for _, text in syncs[-8:]), "there was no checkpoint"
    assert len(syncs) < 40


class Disk:
    """A real file system of 1 MB, which only the calling process sees."""

    def __init__(self, folder):
        self._folder = folder
        self._libc = ctypes.CDLL(None)

    def mount(self):
        user, group = os.geteuid(), os.getegid()
        if sys.platform != "linux" or self._libc.unshare(0x1002_0000):  # CLONE_NEWUSER | CLONE_NEWNS
            return False
        with suppress(PermissionError):
            for name, text in {
                "setgroups": "deny",
                "uid_map": f"0 {user} 1",
                "gid_map": f"0 {group} 1",
            }.items():
                Path("/proc/self", name).write_text(text)
        return self._mount(0)

    def set_read_only(self):
        assert self._mount(0x21)  # MS_REMOUNT | MS_RDONLY

    def fill(self):
        with open(self._folder / "filler", "wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(4096))

    def free(self):
        (self._folder / "filler").unlink()

    def _mount(self, flags):
        return not self._libc.mount(
            b"tmpfs", bytes(self._folder), b"tmpfs", ctypes.c_ulong(flags), b"size=1m"
        )


@pytest.fixture
def on_small_disk(tmp_path):
    def run(scenario):
        def mounted():
            disk = Disk(tmp_path)
            return disk.mount() and (scenario(disk) or True)

        require(forks.Child(mounted).result(), "A test can't mount a disk here. Allow Linux user namespaces.")

    return run


@pytest.mark.parametrize("fills", ["before the run", "before the write", "during the write"])
def test_a_full_disk_is_a_clear_error_and_the_run_goes_on_once_there_is_room(on_small_disk, tmp_path, fills):
    def scenario(disk):
        payments, moments = [], {fills}

        def reach(moment):
            if moment in moments:
                moments.remove(moment)
                disk.fill()

        def pay(number: int) -> str:
            """Pay a bill."""
            payments.append(number)
            if number == 1:
                reach("during the write")
            return "paid"

        async def watch(request, next):
            if payments:
                reach("before the write")
            return await next(request)

        agent = Agent(server.model(), tools=[pay], journal=tmp_path / "runs.db", around_model=[watch])
        reach("before the run")
        with pytest.raises(JournalError, match=r"runs\.db.*disk is full"):
            agent.run_sync("Pay", run_id="job")
        assert payments == {"before the run": [], "before the write": [0], "during the write": [0, 1]}[fills]
        disk.free()
        result = agent.run_sync("Pay", run_id="job")
        if fills == "during the write":
            assert result.pending[0].reason == "unknown"
            result = agent.resume_sync("job", {result.pending[0].id: Settle("paid")})
        assert (result.text, payments) == ("Paid.", [0, 1, 2])

    with Server(
        lambda seen: "Paid." if seen.results[2:] else call("pay", number=len(seen.results))
    ) as server:
        on_small_disk(scenario)


@pytest.mark.parametrize("has_journal", [False, True])
def test_a_read_only_folder_is_a_clear_error(on_small_disk, tmp_path, has_journal):
    def scenario(disk):
        if has_journal:
            shutil.copy(Path(__file__).parent / "fixtures/format-1.db", tmp_path / "runs.db")
        disk.set_read_only()
        with pytest.raises(JournalError, match=r"runs\.db.*read-only or closed"):
            Agent(ScriptedModel([]), journal=tmp_path / "runs.db").run_sync("Go")

    on_small_disk(scenario)


def make_other_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE events (name TEXT)")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("Dear diary,\n" * 100),
        lambda path: path.write_text("x"),
        make_other_database,
    ],
    ids=["text", "one byte", "another program's database"],
)
def test_a_file_that_is_no_journal_is_refused_and_left_as_it_is(tmp_path, make):
    path = tmp_path / "runs.db"
    make(path)
    before = path.read_bytes(), path.stat().st_mode
    agent = Agent(ScriptedModel([]), journal=path)
    for use in (agent.run_sync, agent.get_sync):
        with pytest.raises(JournalError, match=r"runs\.db is not a Treadle journal"):
            use("job")
    assert (path.read_bytes(), path.stat().st_mode, os.listdir(tmp_path)) == (*before, ["runs.db"])


def test_a_folder_is_no_journal(tmp_path):
    with pytest.raises(JournalError, match="is not a Treadle journal"):
        Agent(ScriptedModel([]), journal=tmp_path).run_sync("Go")


def test_the_journal_grows_in_line_with_the_run(tmp_path):
    @tool(effect="read")
    async def look(number: int) -> str:
        """Look."""
        return f"{number:0200}"

    def size_after(steps):
        path = tmp_path / f"{steps}.db"
        model = ScriptedModel(
            [*(scripted_call("look", number=number) for number in range(steps - 1)), "Done."]
        )
        agent = Agent(model, tools=[look], limits=Limits(steps=None, calls=None), journal=path)
        assert forks.Child(lambda: agent.run_sync("Go").steps).result() == steps
        with closing(sqlite3.connect(path)) as last_to_close:
            last_to_close.execute("SELECT count(*) FROM events")
        return path.stat().st_size

    assert 5 < size_after(1000) / size_after(100) <= 11
