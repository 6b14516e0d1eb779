"""What the driver and the command line may count on from either journal."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support import forks

from treadle.core._errors import ConfigError, JournalError, RunBusy
from treadle.core._events import Warned
from treadle.journal import open_journal


async def store(journal, run_id, *texts):
    log = await journal.own(run_id)
    for text in texts:
        log.append(Warned(text))
    await log.close()


async def texts(journal, run_id):
    events, _ = await journal.read(run_id)
    return [event.text for event in events]


@pytest.fixture
def journal(where):
    return open_journal(where)


async def test_the_next_owner_gets_the_stored_events_and_adds_to_them(journal):
    await store(journal, "a", "one", "two")
    log = await journal.own("a")
    assert log.events == [Warned("one"), Warned("two")]
    log.append(Warned("three"))
    await log.flush(sync=True)
    assert await journal.read("a") == ([Warned("one"), Warned("two"), Warned("three")], True)
    await log.close()
    assert (await journal.read("a"))[1] is False


async def test_a_run_has_one_owner_at_a_time(journal):
    log = await journal.own("a")
    with pytest.raises(RunBusy, match="'a' has another owner"):
        await journal.own("a")
    with pytest.raises(RunBusy):
        forks.Child(lambda: asyncio.run(journal.own("a"))).result()
    await store(journal, "b", "another run is free")
    await log.close()
    forks.Child(lambda: asyncio.run(store(journal, "a", "free"))).result()
    assert await texts(journal, "a") == ["free"]


async def test_runs_are_listed_newest_first_and_an_empty_one_not_at_all(journal):
    for run_id in ("m", "z", "a", "m"):
        await store(journal, run_id, "text")
    await store(journal, "empty")
    assert await journal.run_ids() == ["a", "z", "m"]
    assert await journal.read("empty") == ([], False)


async def test_deleting_removes_one_run_but_not_from_its_owner(journal):
    await store(journal, "kept", "text")
    await store(journal, "a", "text")
    log = await journal.own("a")
    with pytest.raises(RunBusy):
        await journal.delete("a")
    await log.close()
    assert [await journal.delete("a"), await journal.delete("a")] == [True, False]
    assert await journal.run_ids() == ["kept"]
    await store(journal, "a", "anew")
    assert await texts(journal, "a") == ["anew"]


async def test_odd_run_ids_are_only_data(journal):
    ids = ["../../x", "a/b\\c", "'; DROP TABLE events; --", "%s $1 ?", '{"a",NULL}', "NULL", "1", "01", "1.0"]
    ids += ["A", "a", "a ", "\n", "é", "e\u0301", "".join(chr(0x1F300 + n) for n in range(512))]
    for run_id in ids:
        await store(journal, run_id, run_id)
    assert await journal.run_ids() == ids[::-1]
    assert [await texts(journal, run_id) for run_id in ids] == [[run_id] for run_id in ids]


async def test_a_run_id_that_cannot_be_stored_is_refused(journal):
    for run_id in ("", "x" * 513, "a\0b", "\udc80", 17):
        for method in (journal.own, journal.read, journal.delete):
            with pytest.raises(ConfigError, match="run id"):
                await method(run_id)


async def test_any_text_comes_back(journal):
    odd = ["", "\0", "a\x1eb\n\\", "😀\u2028", "é" * 3_000_000]
    await store(journal, "a", *odd, "bad \udc80 name")
    assert await texts(journal, "a") == [*odd, "bad \ufffd name"]


async def test_flushes_that_overlap_or_are_cancelled_store_each_event_once_and_in_order(journal):
    log = await journal.own("a")
    flushes = []
    for number in range(300):
        log.append(Warned(str(number)))
        flushes.append(asyncio.create_task(log.flush(sync=number % 7 == 0)))
        await asyncio.sleep(0)
        if number % 3 == 0:
            flushes[-1].cancel()
    await asyncio.wait(flushes)
    assert await texts(journal, "a") == [str(number) for number in range(300)]
    await log.close()


async def test_a_cancelled_take_leaves_the_run_free(journal):
    taking = asyncio.create_task(journal.own("a"))
    await asyncio.sleep(0)
    assert taking.cancel()
    await asyncio.wait([taking])
    await store(journal, "a", "free")


async def test_a_cancelled_close_still_stores_and_frees(journal):
    log = await journal.own("a")
    log.append(Warned("x" * 1_000_000))
    closing = asyncio.create_task(log.close())
    await asyncio.sleep(0)
    assert closing.cancel()
    assert await journal.read("a") == ([Warned("x" * 1_000_000)], False)


def test_one_journal_serves_many_threads_and_event_loops(journal):
    async def run(run_id):
        log = await journal.own(run_id)
        for number in range(30):
            log.append(Warned(f"{run_id} {number}"))
            await log.flush(sync=number % 10 == 0)
        await log.close()
        return await texts(journal, run_id)

    ids = [f"run {number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        stored = list(pool.map(lambda run_id: asyncio.run(run(run_id)), ids))
    assert stored == [[f"{run_id} {number}" for number in range(30)] for run_id in ids]


def test_processes_may_race_to_make_the_journal(journal):
    together = forks.barrier(8)

    def first_use(run_id):
        together.wait()
        asyncio.run(store(journal, run_id, "text"))

    for child in [forks.Child(first_use, run_id) for run_id in "abcdefgh"]:
        child.result()
    assert sorted(asyncio.run(journal.run_ids())) == list("abcdefgh")


async def test_looking_at_a_run_never_keeps_anyone_from_taking_it(journal):
    await store(journal, "a", "text")
    looking, enough = forks.event(), forks.event()

    async def look():
        while not enough.is_set():
            await journal.read("a")
            looking.set()

    with forks.Child(lambda: asyncio.run(look())) as child:
        assert looking.wait(forks.PATIENCE_S)
        for _ in range(300):
            await store(journal, "a")
        enough.set()
        child.result()


async def test_a_forked_child_can_neither_write_to_nor_free_its_parents_run(journal):
    log = await journal.own("a")

    async def meddle():
        log.append(Warned("child"))
        with pytest.raises((RunBusy, JournalError)):
            await log.flush()
        with suppress(RunBusy, JournalError):
            await log.close()
        return await journal.read("a")

    assert forks.Child(lambda: asyncio.run(meddle())).result() == ([], True)
    log.append(Warned("parent"))
    await log.close()
    assert await texts(journal, "a") == ["parent"]


@pytest.mark.parametrize(
    "damage",
    ["DELETE FROM treadle_events WHERE seq = 1", "UPDATE treadle_events SET event = 'junk' WHERE seq = 1"],
)
async def test_a_damaged_run_is_refused_and_can_be_deleted(journal, sql, damage):
    await store(journal, "a", "one", "two", "three")
    sql(damage)
    for method in (journal.own, journal.own, journal.read):
        with pytest.raises(JournalError, match="'a' is damaged"):
            await method("a")
    assert await journal.delete("a")


def test_one_place_has_one_journal(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    journal = open_journal("runs.db")
    monkeypatch.chdir("/")
    assert open_journal(tmp_path / "runs.db") is journal
    assert open_journal(f"{tmp_path}/link/./runs.db") is journal
    assert open_journal(tmp_path / "other.db") is not journal


@pytest.mark.parametrize(
    "place",
    [
        *("", ":memory:", "a\0b", True, b"runs.db", "sqlite:///runs.db"),
        "postgresql+psycopg://me:hunter2@127.0.0.1/runs",
        Path("postgresql://me:hunter2@127.0.0.1/runs"),
        "postgresql://me:a@hunter2@127.0.0.1/runs",
        "postgresql://me:hunter2/a@127.0.0.1/runs",
        "postgresql://me:%hunter2@127.0.0.1/runs",
        "postgresql://me:hunter2@[::1/runs",
    ],
    ids=repr,
)
def test_a_place_that_cannot_work_is_refused_without_quoting_a_password(place):
    with pytest.raises(ConfigError, match="postgresql://") as caught:
        open_journal(place)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None
