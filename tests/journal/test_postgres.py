"""What is particular to PostgreSQL: leases, fencing, and a server that comes and goes."""

import asyncio
import signal
import socket
import time
import traceback

import pytest
from support import forks
from support.crashes import Ledger
from support.server import Say, Server, call

from treadle import Agent, JournalError, RunBusy, tool
from treadle.core._events import Warned
from treadle.journal import _postgres_server, open_journal


@pytest.fixture
def where(postgres):
    return postgres.new_database()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


def two_payments(seen):
    return "Paid." if len(seen.results) == 2 else call("pay", number=len(seen.results))


def payer(server, where, ledger, meanwhile=lambda number: None):
    def pay(number: int) -> str:
        """Pay a bill."""
        ledger.note(number)
        meanwhile(number)
        return "paid"

    return Agent(server.model(), tools=[pay], journal=where)


def test_a_frozen_owner_loses_its_run_within_ten_seconds_and_starts_no_write_when_it_thaws(where, ledger):
    asked, thawed = forks.event(), forks.event()

    async def reply(seen):
        if not asked.is_set():
            asked.set()
            await asyncio.to_thread(thawed.wait, forks.PATIENCE_S)
        return two_payments(seen)

    with Server(reply) as server:
        agent = payer(server, where, ledger)
        with forks.Child(lambda: agent.run_sync("Pay", run_id="job")) as frozen:
            assert asked.wait(forks.PATIENCE_S)
            frozen.signal(signal.SIGSTOP)
            thawed.set()  # its reply, which asks for a payment, is waiting when it wakes
            deadline = time.monotonic() + 10
            while agent.get_sync("job").status == "running" and time.monotonic() < deadline:
                time.sleep(0.1)
            assert agent.resume_sync("job").text == "Paid."
            frozen.signal(signal.SIGCONT)
            with pytest.raises(RunBusy):
                frozen.result()
        assert list(ledger) == [(0,), (1,)]
        assert agent.get_sync("job").text == "Paid."


async def test_a_blocked_event_loop_keeps_its_lease(where):
    log = await open_journal(where).own("job")
    time.sleep(5)
    with pytest.raises(RunBusy):
        await open_journal(where).own("job")
    await log.close()


async def test_abandon_takes_a_run_from_an_owner_that_waits_for_the_model(where, ledger):
    with Server([call("pay", number=0), Say(calls=[call("pay", number=1)], delay=600)]) as server:
        agent = payer(server, where, ledger)
        running = asyncio.create_task(agent.run("Pay", run_id="job"))
        while len(server.requests) < 2:
            await asyncio.sleep(0.01)
        assert (await agent.abandon("job")).status == "abandoned"
        with pytest.raises(RunBusy):
            await asyncio.wait_for(running, 30)
        assert (await agent.resume("job")).status == "abandoned"
    assert list(ledger) == [(0,)]


def test_abandon_during_a_write_leaves_it_unknown_and_lets_no_other_start(where, ledger):
    with Server(two_payments) as server:
        other = payer(server, where, ledger)
        agent = payer(
            server, where, ledger, lambda _: forks.Child(lambda: other.abandon_sync("job").status).result()
        )
        with pytest.raises(RunBusy):
            agent.run_sync("Pay", run_id="job")
    result = other.get_sync("job")
    assert (result.status, [each.outcome for each in result.calls]) == ("abandoned", ["unknown"])
    assert list(ledger) == [(0,)]


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_runs_ride_out_a_restart_of_the_server(postgres, where, ledger, mode):
    stopped = asyncio.Event()

    async def pay(number: int) -> str:
        """Pay a bill."""
        ledger.note(number)
        await stopped.wait()
        return "paid"

    with Server(two_payments) as server:
        agent = Agent(server.model(), tools=[tool(pay)], journal=where)
        runs = asyncio.gather(*(agent.run("Pay", run_id=str(number)) for number in range(20)))
        while len(list(ledger)) < 20:
            await asyncio.sleep(0.01)
        postgres.stop(mode)
        stopped.set()
        await asyncio.sleep(0.5)
        postgres.start()
        await runs
        assert [(await agent.get(str(number))).text for number in range(20)] == ["Paid."] * 20
    assert sorted(ledger) == [(0,)] * 20 + [(1,)] * 20


async def test_a_statement_whose_answer_is_lost_takes_effect_once(postgres, where):
    losing = [b"INSERT 0 1", b"SELECT 1"]  # the tags that end a take and an append
    armed = False

    async def relay(reader, writer, answers):
        while data := await reader.read(1 << 16):
            if answers and armed and losing and losing[0] in data:
                losing.pop(0)
                break
            writer.write(data)
        writer.close()

    async def connect(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", postgres.port)
        await asyncio.gather(relay(reader, upstream[1], False), relay(upstream[0], writer, True))

    proxy = await asyncio.start_server(connect, "127.0.0.1", 0)
    port = proxy.sockets[0].getsockname()[1]
    journal = open_journal(where.replace(f":{postgres.port}/", f":{port}/"))
    await journal.read("job")
    armed, append = True, losing.pop()
    log = await journal.own("job")
    losing.append(append)
    log.append(Warned("one"))
    await log.flush()
    log.append(Warned("two"))
    await log.close()
    assert (losing, await journal.read("job")) == ([], ([Warned("one"), Warned("two")], False))
    proxy.close()


def test_a_full_server_starts_no_write_and_the_run_goes_on_later(where, sql, ledger):
    with Server(two_payments) as server:
        agent = payer(server, where, ledger)
        asyncio.run(open_journal(where).run_ids())
        sql("""
            CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
            CREATE TRIGGER full_disk BEFORE INSERT ON treadle_events
            FOR EACH ROW WHEN (NEW.event LIKE '%CallStarted%') EXECUTE FUNCTION fail()
        """)
        with pytest.raises(JournalError, match="disk is full"):
            agent.run_sync("Pay", run_id="job")
        assert list(ledger) == []
        sql("DROP TRIGGER full_disk ON treadle_events")
        assert agent.resume_sync("job").text == "Paid."
    assert list(ledger) == [(0,), (1,)]


async def test_a_writes_start_is_synced_even_where_the_server_is_set_not_to(where, sql, ledger):
    await open_journal(where).run_ids()
    sql("""
        CREATE TABLE commits (type text, synced text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO commits VALUES (NEW.event::json ->> 'type', current_setting('synchronous_commit'));
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON treadle_events INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION note()
    """)
    with Server(two_payments) as server:
        await payer(server, f"{where}?options=-csynchronous_commit%3Doff", ledger).run("Pay")
    assert sql("SELECT DISTINCT * FROM commits WHERE type ~ 'Call|Stopped' ORDER BY type") == [
        ("CallFinished", "off"),
        ("CallStarted", "on"),
        ("Stopped", "on"),
    ]


@pytest.mark.parametrize("later", [[], [Warned("later")]])
async def test_events_that_a_crashed_server_forgot_are_sent_again(where, sql, later):
    journal = open_journal(where)
    log = await journal.own("job")
    log.append(Warned("synced"))
    await log.flush(sync=True)
    log.append(Warned("forgotten"))
    await log.flush()
    # What a crash does when it comes at the wrong moment.
    sql("DELETE FROM treadle_events WHERE seq = 1; UPDATE treadle_leases SET stored = 1")
    for event in later:
        log.append(event)
    await log.close()
    assert await journal.read("job") == ([Warned("synced"), Warned("forgotten"), *later], False)


async def test_errors_name_the_cause_and_never_the_password(postgres, where, monkeypatch):
    monkeypatch.setattr(_postgres_server, "_FIRST_CONTACT_S", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        faults = {
            "refused": where.replace(f":{postgres.port}/", f":{deaf.getsockname()[1]}/"),
            "authentication failed": where.replace("@", "wrong@"),
            "does not exist": postgres.url("missing"),
            "takes writes": f"{where}?options=-cdefault_transaction_read_only%3Don",
            "UTF8": postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"),
        }
        for cause, url in faults.items():
            with pytest.raises(JournalError, match=cause) as caught:
                await open_journal(url).own("job")
            assert postgres.password not in "".join(traceback.format_exception(caught.value))
