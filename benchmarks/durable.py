"""What workers on Temporal cost: python benchmarks/durable.py [steps|runs|holding|takeover ...]

It starts PostgreSQL and Temporal's development server from PATH, and reads CPU and memory from Linux's /proc.
The model is scripted and the tools do nothing, so every figure is overhead. Servers, workers and the client
share this machine's cores, which caps runs a second: CPU for each run says more about a cluster.
"""

import asyncio
import os
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.postgres import Postgres
from support.temporal import Temporal, Workers, freeze

from treadle import Agent, Limits, tool
from treadle.core._events import Opened
from treadle.durable import RemoteAgent
from treadle.journal import open_journal
from treadle.testing import ScriptedModel, call

ROUNDS, STEPS, RUNS, HELD, TAKEN = 5, 1000, 500, 100, 20


@tool(effect="read")
async def read(n: int) -> str:
    """Read."""
    return "x" * 200


async def write(n: int) -> str:
    """Write."""
    return "x" * 200


@tool(effect="read")
async def hold(n: int) -> None:
    """Wait, as for a slow model."""
    await asyncio.Future()


def reply(request):
    """The prompt is a tool's name and a number of steps."""
    name, steps = request.messages[0].text.split()
    step = len(request.messages) // 2 + 1
    model.requests.clear()
    return call(name, n=step) if step < int(steps) else "Done."


model = ScriptedModel(reply)
agent = Agent(
    model, tools=[read, write, hold], limits=Limits(steps=None, calls=None), journal=os.environ.get("JOURNAL")
)


def stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_s(pid):
    """With that of its children, living and dead."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_s, children))
    except FileNotFoundError, ProcessLookupError:
        return 0.0


def resident_kb(pid):
    return int(stat(pid)[21]) * os.sysconf("SC_PAGE_SIZE") / 1024


class Cluster:
    def __init__(self, postgres, temporal, workers, queue, journal):
        self.workers, self.journal = workers, journal
        self.remote = RemoteAgent(queue, temporal=temporal.address, journal=journal)
        [(backend_parent,)] = postgres.sql("SELECT split_part(pg_read_file('postmaster.pid'), E'\\n', 1)")
        self._servers = {"Temporal": [temporal.process.pid], "PostgreSQL": [backend_parent]}

    def cpu_s(self, processes):
        groups = {"workers": [process.pid for process in processes], **self._servers}
        return {name: sum(map(cpu_s, pids)) for name, pids in groups.items()} | {
            "client": time.process_time()
        }

    def cpu_since(self, before, processes, share):
        used = {name: seconds - before[name] for name, seconds in self.cpu_s(processes).items()}
        return ", ".join(f"{name} {1000 * seconds / share:.2f}" for name, seconds in used.items())

    async def opened(self, run_id, times):
        """When the run was taken up for the given time."""
        while True:
            events, _ = await open_journal(self.journal).read(run_id)
            if len(found := [event.at for event in events if isinstance(event, Opened)]) >= times:
                return found[times - 1]
            await asyncio.sleep(0.2)

    async def hold(self, count):
        run_ids = [await self.remote.start("hold 2") for _ in range(count)]
        for run_id in run_ids:
            await self.opened(run_id, 1)
        return run_ids

    async def abandon(self, run_ids):
        await asyncio.gather(*map(self.remote.abandon, run_ids))


async def seconds_for(runner, prompt):
    began = time.perf_counter()
    assert (await runner.run(prompt)).text == "Done."
    return time.perf_counter() - began


async def steps(new_cluster):
    print(f"A step, in ms: a run of {STEPS:,} less a run of 1. Medians of {ROUNDS}, taken in turns.")
    with new_cluster() as cluster:
        cluster.workers.start()
        runners = {"embedded": agent, "with PostgreSQL": agent.replace(journal=cluster.journal)}
        runners["on a worker"] = cluster.remote
        for name in ("read", "write"):
            short, step = {key: [] for key in runners}, {key: [] for key in runners}
            for _ in range(ROUNDS):
                for key, runner in runners.items():
                    short[key].append(await seconds_for(runner, f"{name} 1"))
                    step[key].append(
                        (await seconds_for(runner, f"{name} {STEPS}") - short[key][-1]) / (STEPS - 1)
                    )
            ms = {key: 1000 * statistics.median(times) for key, times in step.items()}
            figures = ", ".join(f"{key} {value:.2f}" for key, value in ms.items())
            print(f"  {name}: {figures}; a worker adds {ms['on a worker'] - ms['embedded']:.2f}")
        print(f"  A whole run of 1 step on a worker: {1000 * statistics.median(short['on a worker']):.0f} ms")


async def runs(new_cluster):
    print(f"{RUNS} runs of 3 steps with writes, 100 at a time.")
    for count in (1, 2):
        with new_cluster() as cluster:
            processes = [cluster.workers.start() for _ in range(count)]
            await cluster.remote.run_many(["write 3"] * 20)
            before, began = cluster.cpu_s(processes), time.perf_counter()
            results = await cluster.remote.run_many(["write 3"] * RUNS)
            rate = RUNS / (time.perf_counter() - began)
            assert all(result.status == "done" for result in results)
            cpu = cluster.cpu_since(before, processes, RUNS)
            print(f"  {count} worker(s): {rate:.1f} runs a second. CPU in ms for each: {cpu}")


async def holding(new_cluster):
    print(f"{HELD} runs that wait on one worker, as for a model. Servers' idle work is included.")
    with new_cluster() as cluster:
        process = cluster.workers.start(f"--concurrency={2 * HELD}")
        await cluster.remote.run("read 3")
        empty_kb = resident_kb(process.pid)
        run_ids = await cluster.hold(HELD)
        before = cluster.cpu_s([process])
        await asyncio.sleep(10)
        print(f"  CPU in ms a second for each: {cluster.cpu_since(before, [process], 10 * HELD)}")
        each_kb = (resident_kb(process.pid) - empty_kb) / HELD
        print(f"  The worker's memory: {empty_kb / 1024:.0f} MB, and {each_kb:.0f} KB for each")
        await cluster.abandon(run_ids)


async def takeover(new_cluster):
    print(f"Seconds from a worker's end until another has taken up each of its {TAKEN} runs, over 3 rounds.")
    for name, stop in (("killed", lambda process: process.kill()), ("frozen", freeze)):
        seconds = []
        for _ in range(3):
            with new_cluster() as cluster:
                victim = cluster.workers.start()
                run_ids = await cluster.hold(TAKEN)
                cluster.workers.start()
                stop(victim)
                stopped = time.time()
                seconds += [await cluster.opened(run_id, 2) - stopped for run_id in run_ids]
                await cluster.abandon(run_ids)
        print(f"  {name}: median {statistics.median(seconds):.1f}, longest {max(seconds):.1f}")


def main():
    parts = {part.__name__: part for part in (steps, runs, holding, takeover)}
    for name in sys.argv[1:] or parts:
        with Postgres() as postgres, Temporal() as temporal:

            @contextmanager
            def new_cluster():
                queue, journal = os.urandom(4).hex(), postgres.url()
                with Workers(temporal.address, f"{__file__}:agent", queue, JOURNAL=journal) as workers:
                    yield Cluster(postgres, temporal, workers, queue, journal)

            asyncio.run(parts[name](new_cluster))
    print(f"Load on {os.cpu_count()} cores over the last five minutes: {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
