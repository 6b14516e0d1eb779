"""What a journal adds to a run: python benchmarks/journal.py

The model is scripted and the tool does nothing, so the difference from a run with no journal is the journal's
whole cost. Journals take turns, and each figure is a median. PostgreSQL is included if its programs are on
PATH; its CPU is the client's alone.
"""

import asyncio
import shutil
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.postgres import Postgres

from treadle import Agent, Limits, tool
from treadle.testing import ScriptedModel, call

ROUNDS = 7
WORKLOADS = {  # the tool's effect, its result's size, steps in a run, runs in turn, runs at once
    "1,000 steps, a read": ("read", 200, 1000, 1, 1),
    "1,000 steps, a read of 20 KB": ("read", 20_000, 1000, 1, 1),
    "300 steps, a write": ("write", 200, 300, 1, 1),
    "3 steps, a read": ("read", 200, 3, 200, 1),
    "3 steps, a write, 300 at once": ("write", 200, 3, 1, 300),
}


def new_agent(journal, effect, size, steps):
    async def act(number: int) -> str:
        """Do nothing."""
        return "x" * size

    def reply(request):
        step = len(request.messages) // 2 + 1
        return call("act", number=step) if step < steps else "Done."

    limits = Limits(steps=None, calls=None)
    return Agent(ScriptedModel(reply), tools=[tool(act, effect=effect)], limits=limits, journal=journal)


async def measure(journal, effect, size, steps, in_turn, at_once):
    """Microseconds a step: of CPU, and on the clock."""
    agent = new_agent(journal, effect, size, steps)
    await new_agent(journal, effect, size, 2).run("Warm up")
    cpu, clock = time.process_time(), time.perf_counter()
    for _ in range(in_turn):
        results = await asyncio.gather(*(agent.run("Go") for _ in range(at_once)))
        assert all(result.text == "Done." and result.steps == steps for result in results)
    scale = 1e6 / (steps * in_turn * at_once)
    return (time.process_time() - cpu) * scale, (time.perf_counter() - clock) * scale


async def size_after(steps, folder):
    path = folder / f"{steps}-steps.db"
    await new_agent(path, "read", 200, steps).run("Go")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path.stat().st_size


async def main(journals, folder):
    print(f"{'µs a step':32}{'journal':12}{'CPU':>8}{'added':>8}{'clock':>8}{'added':>8}")
    for title, workload in WORKLOADS.items():
        rounds = [[await measure(where, *workload) for where in journals.values()] for _ in range(ROUNDS)]
        medians = [
            [statistics.median(each) for each in zip(*taken, strict=True)]
            for taken in zip(*rounds, strict=True)
        ]
        bare_cpu, bare_clock = medians[0]
        for name, (cpu, clock) in zip(journals, medians, strict=True):
            print(f"{title:32}{name:12}{cpu:8.0f}{cpu - bare_cpu:8.0f}{clock:8.0f}{clock - bare_clock:8.0f}")
    small, large = await size_after(100, folder), await size_after(1000, folder)
    print(f"\nSQLite file: {small:,} bytes for 100 steps, {large:,} for 1,000 ({large / small:.1f} times)")


if __name__ == "__main__":
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        journals = {"none": None, "SQLite": folder / "runs.db"}
        if shutil.which("pg_ctl"):
            journals["PostgreSQL"] = stack.enter_context(Postgres()).url()
        asyncio.run(main(journals, folder))
