"""What is particular to a journal in a file."""

import asyncio
import importlib
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from support import forks

from treadle.core._errors import JournalError, RunBusy
from treadle.core._events import Warned
from treadle.journal import _locks, _sqlite, open_journal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


async def store(path, run_id, *texts):
    log = await open_journal(path).own(run_id)
    for text in texts:
        log.append(Warned(text))
    await log.close()


def in_new_process(path, statement):
    """Unlike a forked child, it closes the journal as it exits."""
    program = (
        f"import asyncio, sys\nfrom treadle.journal import *\nj = open_journal(sys.argv[1])\n{statement}"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout.strip()


def everything_in(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


async def test_reading_creates_nothing(tmp_path):
    journal = open_journal(tmp_path / "new/runs.db")
    assert await journal.read("a") == ([], False)
    assert await journal.run_ids() == []
    assert await journal.delete("a") is False
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("made_beforehand", [False, True])
async def test_the_files_are_private_and_no_more_for_more_runs(tmp_path, made_beforehand):
    path = tmp_path / "odd ?#% name" / "runs.db"
    if made_beforehand:
        path.parent.mkdir()
        path.touch(0o644)
    held = await open_journal(path).own("held")
    for number in range(50):
        await store(path, str(number), "text")
    modes = {file.name: file.stat().st_mode & 0o777 for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["runs.db", "runs.db-lock", "runs.db-shm", "runs.db-wal"], 0o600)
    await held.close()


async def test_a_journal_that_is_not_in_use_lets_go_of_its_files(path, monkeypatch):
    monkeypatch.setattr(_sqlite, "_IDLE_S", 0.01)
    await store(path, "a", "one")
    async with asyncio.timeout(10):
        while len(os.listdir(path.parent)) > 2:
            await asyncio.sleep(0.01)
    await store(path, "a", "two")
    assert await open_journal(path).read("a") == ([Warned("one"), Warned("two")], False)


def test_a_process_that_exits_leaves_all_in_the_one_file(path):
    in_new_process(
        path,
        "from treadle.core._events import Queued\n"
        "log = asyncio.run(j.own('a')); log.append(Queued()); asyncio.run(log.close())",
    )
    assert sorted(os.listdir(path.parent)) == ["runs.db", "runs.db-lock"]


@pytest.mark.parametrize("platform", [sys.platform, "darwin"], ids=["own locks", "classic POSIX locks"])
def test_a_run_is_free_as_soon_as_its_owner_dies_although_its_children_live(path, platform):
    def own_and_breed(ready):
        asyncio.run(open_journal(path).own("a"))
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], close_fds=False)
        if os.fork() == 0:
            ready.set()
        time.sleep(60)

    def watch():
        sys.platform = platform
        importlib.reload(_locks)
        os.setsid()
        journal, ready = open_journal(path), forks.event()
        with forks.Child(own_and_breed, ready) as owner:
            assert ready.wait(forks.PATIENCE_S)
            assert asyncio.run(journal.read("a")) == ([], True)
            with pytest.raises(RunBusy):
                asyncio.run(journal.own("a"))
            owner.kill()
        assert asyncio.run(journal.read("a")) == ([], False)
        asyncio.run(journal.own("a"))
        with pytest.raises(RunBusy):
            asyncio.run(journal.own("a"))

    def watch_then_end_the_orphans():
        try:
            watch()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.killpg(os.getpid(), signal.SIGTERM)  # the group that this child began

    forks.Child(watch_then_end_the_orphans).result()


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, closing a file drops the process's locks.")
async def test_a_tool_that_reads_the_journals_files_costs_neither_the_run_nor_its_events(path):
    log = await open_journal(path).own("a")
    log.append(Warned("before"))
    await log.flush()
    everything_in(path.parent)
    count = "events, owned = asyncio.run(j.read('a')); print(len(events), owned)"
    assert in_new_process(path, count) == "1 True"
    log.append(Warned("after"))
    await log.flush()
    assert in_new_process(path, count) == "2 True"
    await log.close()


async def test_two_owners_cannot_both_record_even_if_the_lock_file_is_removed(path):
    log = await open_journal(path).own("a")
    os.remove(f"{path}-lock")
    forks.Child(lambda: asyncio.run(store(path, "a", "second"))).result()
    log.append(Warned("first"))
    with pytest.raises(RunBusy, match="passed to another owner"):
        await log.close()
    assert await open_journal(path).read("a") == ([Warned("second")], False)


async def test_a_journal_that_was_removed_takes_no_write_and_is_made_anew(path):
    log = await open_journal(path).own("a")
    log.append(Warned("old"))
    await log.flush()
    path.unlink()
    log.append(Warned("a write starts"))
    with pytest.raises(JournalError, match="moved or removed"):
        await log.flush(sync=True)
    await store(path, "b", "new")
    assert await open_journal(path).run_ids() == ["b"]


async def test_a_second_name_by_hard_link_is_refused(path):
    await store(path, "a", "text")
    os.link(path, path.with_name("same.db"))
    with pytest.raises(JournalError, match="hard links"):
        await store(path.with_name("same.db"), "a", "text")


async def test_another_writers_lock_is_outwaited_off_the_event_loop(path):
    logs = [await open_journal(path).own(run_id) for run_id in "abc"]
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        for log in logs:
            log.append(Warned("text"))
        closes = asyncio.gather(*(log.close() for log in logs))
        await asyncio.sleep(0.1)
        assert not closes.done()
    await closes
    assert sorted(await open_journal(path).run_ids()) == ["a", "b", "c"]


async def test_a_failed_flush_is_made_good_by_the_next_once_and_in_order(path, monkeypatch):
    monkeypatch.setattr(_sqlite, "_PATIENCE_S", 0.05)
    log, other_log = [await open_journal(path).own(run_id) for run_id in "ab"]
    log.append(Warned("one"))
    other_log.append(Warned("never"))
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        for step in (log.flush, other_log.close):
            with pytest.raises(JournalError, match="kept it locked"):
                await step()
    log.append(Warned("two"))
    await log.close()
    assert await open_journal(path).read("a") == ([Warned("one"), Warned("two")], False)
    assert await open_journal(path).read("b") == ([], False)


async def test_the_write_ahead_log_stays_small(path):
    log = await open_journal(path).own("a")
    for _ in range(600):
        log.append(Warned("x" * 50_000))
        await log.flush()
    assert os.path.getsize(f"{path}-wal") < 16 << 20 < os.path.getsize(path)
    await log.close()


async def test_a_deleted_runs_text_is_nowhere_in_the_files_and_its_space_comes_back(path):
    journal, dice = open_journal(path), random.Random(1)
    logs = {f"{number:03}": await journal.own(f"{number:03}") for number in range(100)}
    for run_id in dice.choices(list(logs), k=2000):
        logs[run_id].append(Warned(f"text{run_id}." * dice.choice([1, 5, 20, 100, 300, 900])))
        await logs[run_id].flush()
    for log in logs.values():
        await log.close()
    assert b"text000." in everything_in(path.parent)
    for run_id in dice.sample(list(logs), len(logs)):
        assert await journal.delete(run_id)
        assert everything_in(path.parent).count(f"text{run_id}.".encode()) == 0
    assert path.stat().st_size < 100_000
