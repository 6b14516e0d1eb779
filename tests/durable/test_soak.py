"""Runs over three workers while everything fails in turn. `pytest -s` shows a report, and SEED varies it."""

import asyncio
import itertools
import os
import random
import statistics
import time
from collections import Counter

import pytest
from support.temporal import freeze, thaw

from treadle import Settle
from treadle.core._events import Opened
from treadle.journal import open_journal

RUNS, AT_ONCE, PAYMENTS = 200, 50, 6
SEED = int(os.environ.get("SEED", "1"))


class Havoc:
    def __init__(self, workers, temporal, postgres):
        self.faults, self.outages = Counter(), []
        self._workers, self._chance = workers, random.Random(SEED)
        self._processes = [workers.start() for _ in range(3)]
        self._restarts = [lambda: postgres.restart("immediate"), temporal.restart]
        self._frozen = set()

    async def wreak(self, results):
        """It keeps pace with the runs, so that a slow machine sees as much of it."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._restart_servers(results))
            while len(results) < RUNS:
                await asyncio.sleep(self._chance.uniform(1, 3))
                well = [p for p in self._processes if p not in self._frozen and self._workers.is_serving(p)]
                if len(well) < 2:
                    continue
                victim = self._chance.choice(well)
                if self._chance.random() < 0.5:
                    self._kill(victim)
                else:
                    group.create_task(self._freeze(victim, self._chance.uniform(1, 10)))

    def _kill(self, process):
        self.faults["kills"] += 1
        process.kill()
        self._processes[self._processes.index(process)] = self._workers.spawn()

    async def _freeze(self, process, seconds):
        self.faults["freezes"] += 1
        self._frozen.add(process)
        freeze(process)
        await asyncio.sleep(seconds)
        thaw(process)
        self._frozen.remove(process)

    async def _restart_servers(self, results):
        for third, restart in enumerate(self._restarts, 1):
            while len(results) < RUNS * third / 3:
                await asyncio.sleep(0.1)
            began = time.time()
            await asyncio.to_thread(restart)
            self.outages.append((began, time.time()))


async def takeovers(journal, run_ids):
    """For each change of owner, the times of the old one's last event and the new one's first."""
    found = []
    for run_id in run_ids:
        events, _ = await open_journal(journal).read(run_id)
        pairs = [
            (last.at, event.at) for last, event in itertools.pairwise(events) if isinstance(event, Opened)
        ]
        found += pairs[1:]
    return found


def report(havoc, results, spans):
    def summary(spans):
        seconds = [end - start for start, end in spans] or [0]
        return f"{len(spans)}, median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"

    met = [span for span in spans if any(span[0] < end and start < span[1] for start, end in havoc.outages)]
    print(f"\nSeed {SEED}: {dict(havoc.faults)}, {dict(Counter(result.status for result in results))}")
    print(f"Restarts of the servers: {summary(havoc.outages)}")
    print(f"Takeovers while both servers were up: {summary([span for span in spans if span not in met])}")
    print(f"Takeovers that met a restart: {summary(met)}")


@pytest.mark.timeout(400)
async def test_no_write_runs_twice_and_no_run_is_lost(workers, temporal, postgres, remote, journal, ledger):
    havoc, results = Havoc(workers, temporal, postgres), []

    async def keep_one_going(first):
        await asyncio.sleep(first / 8)
        for number in range(first, RUNS, AT_ONCE):
            results.append(await remote.run("look:0.8 pay:0.3 " * PAYMENTS, run_id=f"run-{number}"))

    await asyncio.gather(havoc.wreak(results), *map(keep_one_going, range(AT_ONCE)))
    spans = await takeovers(journal, [result.run_id for result in results])
    report(havoc, results, spans)

    def payments():
        return Counter((run_id, number) for run_id, tool, number, _ in ledger.calls() if tool == "pay")

    assert {(result.status, result.reason) for result in results} == {("done", None), ("paused", "unknown")}
    assert havoc.faults["kills"] and havoc.faults["freezes"] and spans
    assert set(payments().values()) == {1}

    paused = [result for result in results if result.status == "paused"]
    settled = await asyncio.gather(*(remote.resume(r, {r.pending[0].id: Settle("ok")}) for r in paused))
    assert {result.status for result in settled} == {"done"}
    in_doubt = {(result.run_id, result.pending[0].arguments["number"]) for result in paused}
    everything = {(result.run_id, 2 * n + 1) for result in results for n in range(PAYMENTS)}
    assert set(payments().values()) == {1}
    assert payments().keys() | in_doubt == everything
