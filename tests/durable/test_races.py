import asyncio
import time

import pytest
from support.server import Fail, Say, Server
from support.server import call as served_call
from temporalio.client import Client, Interceptor, OutboundInterceptor

from treadle import Approve, ConfigError, Limits, ModelError, RunBusy, tool
from treadle.core._events import Opened
from treadle.durable import RemoteAgent, RunWorkflow
from treadle.journal import open_journal
from treadle.testing import call


class Died(BaseException):
    pass


class Starts(Interceptor):
    """Sees the workflows that a client starts, and can have the client die just before or after one."""

    def __init__(self):
        self.handles, self.tickets, self.die = [], [], None

    def intercept_client(self, next):
        starts = self

        class Outbound(OutboundInterceptor):
            async def start_workflow(self, input):
                if starts.die == "before":
                    raise Died
                starts.tickets.append(input.args[0])
                starts.handles.append(await super().start_workflow(input))
                if starts.die == "after":
                    raise Died
                return starts.handles[-1]

        return Outbound(next)


@pytest.fixture
def starts():
    return Starts()


@pytest.fixture
def watched(client, starts, queue, journal):
    return RemoteAgent(queue, temporal=Client(client.service_client, interceptors=[starts]), journal=journal)


class Bank:
    def __init__(self, effect="write"):
        self.paid, self.began, self.gate = [], asyncio.Event(), asyncio.Event()
        self.gate.set()
        self.tools = [tool(self.pay, effect=effect)]

    async def pay(self, number: int) -> str:
        """Pay."""
        self.paid.append(number)
        self.began.set()
        await self.gate.wait()
        return "paid"


async def events_of(journal, run_id):
    return (await open_journal(journal).read(run_id))[0]


async def test_a_run_id_that_is_delivered_many_times_runs_once(serving, remote):
    bank = Bank()
    bank.gate.clear()
    async with serving([call("pay", number=1), "Paid."], tools=bank.tools):
        early = [asyncio.create_task(remote.run("Pay", run_id="r")) for _ in range(5)]
        await bank.began.wait()
        assert await remote.start("Pay", run_id="r") == "r"
        with pytest.raises(ConfigError, match="another prompt"):
            await remote.run("Pay twice", run_id="r")
        bank.gate.set()
        results = await asyncio.gather(*early, remote.run("Pay", run_id="r"))
    results.append(await remote.run("Pay", run_id="r"))
    assert ([result.text for result in results], bank.paid) == (["Paid."] * 7, [1])


async def test_two_approvals_at_once_pay_once(serving, remote):
    bank = Bank("destructive")
    async with serving([call("pay", number=1), "Paid."], tools=bank.tools):
        paused = await remote.run("Pay")
        results = await asyncio.gather(
            *(remote.resume(paused, {paused.pending[0].id: Approve()}) for _ in "ab")
        )
    assert ([result.text for result in results], bank.paid) == (["Paid."] * 2, [1])


async def test_a_decision_for_a_run_in_flight_is_refused_and_can_be_given_later(serving, remote):
    bank = Bank("destructive")
    bank.gate.clear()
    async with serving([[call("pay", number=1), call("pay", number=2)], "Paid."], tools=bank.tools):
        paused = await remote.run("Pay")
        first, second = ({pending.id: Approve()} for pending in paused.pending)
        waiting = asyncio.create_task(remote.resume(paused, first))
        await bank.began.wait()
        with pytest.raises(RunBusy):
            await remote.resume(paused, second)
        bank.gate.set()
        assert (await waiting).status == "paused"
        assert (await remote.resume(paused, second)).text == "Paid."
    assert bank.paid == [1, 2]


async def test_a_resume_that_comes_as_the_last_workflow_closes_is_not_lost(serving, remote):
    bank = Bank("destructive")
    async with serving([*(call("pay", number=n) for n in range(10)), "Paid."], tools=bank.tools):
        run_id, resumes = await remote.start("Pay"), []
        for _ in range(10):
            while (result := await remote.get(run_id)).status != "paused" or len(result.calls) < len(resumes):
                pass  # No pause, so as to see the stop before Temporal does.
            resumes.append(asyncio.create_task(remote.resume(run_id, {result.pending[0].id: Approve()})))
        results = await asyncio.gather(*resumes)
    assert [(r.status, len(r.calls)) for r in results] == [
        *(("paused", n) for n in range(1, 10)),
        ("done", 10),
    ]
    assert bank.paid == [*range(10)]


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_client_that_dies_while_queuing_leaves_nothing_half_done(serving, watched, starts, when):
    bank = Bank("destructive")

    async def die_in(action):
        starts.die = when
        with pytest.raises(Died):
            await action
        starts.die = None

    async with serving([call("pay", number=1), "Paid."], tools=bank.tools):
        await die_in(watched.start("Pay", run_id="r"))
        with pytest.raises(ConfigError, match="has no run"):
            await watched.get("r")
        paused = await watched.run("Pay", run_id="r")
        decisions = {paused.pending[0].id: Approve()}
        await die_in(watched.resume("r", decisions))
        assert (await watched.get("r")).pending == paused.pending
        assert (await watched.resume("r", decisions)).text == "Paid."
    assert bank.paid == [1]


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (Fail(401), "failed"),
        (Say("Cut", stop="length"), "truncated"),
        (served_call("pay", number=1), "limit"),
    ],
)
async def test_an_attempt_that_comes_after_the_stop_does_nothing(
    serving, watched, starts, client, queue, journal, step, status
):
    with Server([step]) as server:
        async with serving(server.model(), tools=Bank().tools, limits=Limits(steps=1)):
            [result] = await watched.run_many(["Pay"])
            before = await events_of(journal, result.run_id)
            await client.execute_workflow(RunWorkflow.run, starts.tickets[0], id=queue, task_queue=queue)
    assert result.status == status
    assert await events_of(journal, result.run_id) == before


async def test_two_journals_share_a_namespace_and_their_run_ids(
    serving, remote, temporal, new_journal, queue
):
    journal = new_journal()
    other = RemoteAgent(f"{queue}-2", temporal=temporal.address, journal=journal)
    await asyncio.gather(remote.start("Who?", run_id="r"), other.start("Who?", run_id="r"))
    async with serving(["First."]), serving(["Second."], queue=f"{queue}-2", journal=journal):
        assert ((await remote.resume("r")).text, (await other.resume("r")).text) == ("First.", "Second.")


async def test_a_worker_with_another_journal_leaves_its_own_run_of_that_id_alone(
    serving, remote, temporal, new_journal, queue
):
    journal = new_journal()
    await RemoteAgent(f"{queue}-idle", temporal=temporal.address, journal=journal).start("Hi", run_id="r")
    async with serving(["Wrong."], journal=journal) as model:
        with pytest.raises(ConfigError, match="same journal"):
            await remote.run("Hi", run_id="r")
    assert (model.requests, (await remote.get("r")).status) == ([], "failed")
    async with serving(["Right."]):
        assert (await remote.resume("r")).text == "Right."


@pytest.mark.parametrize("ending", ["cancel", "terminate"])
async def test_ending_the_workflow_does_not_end_the_run(serving, watched, starts, ending):
    bank = Bank()
    bank.gate.clear()
    async with serving([call("pay", number=1), "Paid."], tools=bank.tools):
        waiting = asyncio.create_task(watched.run("Pay"))
        await bank.began.wait()
        await getattr(starts.handles[0], ending)()
        await asyncio.sleep(2.5)  # for a heartbeat to bring the news
        bank.gate.set()
        assert (await waiting).text == "Paid."
    assert bank.paid == [1]


async def test_a_cancelled_workflow_hands_the_run_on_with_no_client_there(serving, watched, starts, journal):
    bank = Bank("read")
    bank.gate.clear()
    async with serving([call("pay", number=1), "Paid."], tools=bank.tools):
        run_id = await watched.start("Pay")
        await bank.began.wait()
        bank.began.clear()
        await starts.handles[0].cancel()
        await bank.began.wait()
        bank.gate.set()
        await starts.handles[0].result()
    assert (await watched.get(run_id)).text == "Paid."


@pytest.mark.parametrize("blocks", ["its thread", "the event loop"])
async def test_a_tool_that_blocks_past_the_heartbeat_timeout_keeps_its_run(serving, remote, journal, blocks):
    def in_thread() -> str:
        time.sleep(4)
        return "paid"

    async def in_loop() -> str:
        time.sleep(4)
        await asyncio.sleep(1.5)
        return "paid"

    pay = tool(in_thread if blocks == "its thread" else in_loop, name="pay", description="Pay.")
    async with serving([call("pay"), "Paid."], tools=[pay]):
        result = await remote.run("Pay")
    assert (result.text, result.calls[0].result) == ("Paid.", "paid")
    assert sum(isinstance(event, Opened) for event in await events_of(journal, result.run_id)) == 1


async def test_a_run_that_kills_every_worker_is_failed_in_the_end(serving, remote, journal):
    run_id = await remote.start("Crash")
    log = await open_journal(journal).own(run_id)
    for _ in range(10):
        log.append(Opened(""))  # all that a worker leaves, if it dies at once
    await log.close()
    async with serving(["Mended."]):
        with pytest.raises(ModelError, match="10 workers in a row died"):
            await remote.resume(run_id)
        assert (await remote.resume(run_id)).text == "Mended."


async def test_a_run_that_is_handed_on_goes_ahead_of_those_yet_to_begin(serving, remote):
    bank = Bank("read")
    bank.gate.clear()
    async with serving([call("pay", number=1)], tools=bank.tools, concurrency=1):
        await remote.start("Begun", run_id="begun")
        await bank.began.wait()
        waiting = [await remote.start(f"New {n}") for n in range(12)]
        await asyncio.sleep(1)
    bank.gate.set()

    async def take_time(request, next):
        await asyncio.sleep(0.3)
        return await next(request)

    async with serving(lambda _: "Done.", tools=bank.tools, around_model=[take_time], concurrency=1) as model:
        await asyncio.gather(*map(remote.resume, ["begun", *waiting]))
    assert [request.messages[0].text for request in model.requests].index("Begun") < 6
