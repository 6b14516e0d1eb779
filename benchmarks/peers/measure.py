"""One measurement of one runner, in this process: `measure.py RUNNER WORKLOAD URL`."""

import asyncio
import os
import sys
import time
from importlib import import_module

from jobs import PROMPT, Job

AT_ONCE = 300
JOBS = {
    "short": Job(),
    "long": Job(steps=100, tools=30, result_bytes=2048),
    "stream": Job(steps=1, deltas=2000),
    "paced": Job(steps=1, deltas=2000, gap_us=200),
    "crowd": Job(delay_ms=100),
    "cold": Job(),
}


def peak_mb():
    # getrusage would include what the parent held when it forked.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


async def main(runner, workload, url):
    job = JOBS[workload]
    run, stream = import_module(f"runners.{runner}").build(f"{url}/v1", job.name, job.functions())
    ask, expected = stream if job.deltas > 1 else run, job.answer

    async def checked():
        answer = await ask(PROMPT)
        assert answer == expected, f"{runner} answered {answer!r:.200}"

    print(*await measure(checked, workload, job), flush=True)
    os._exit(0)  # No runner is timed on its clean-up.


async def measure(checked, workload, job):
    await checked()
    if workload == "cold":
        return []
    if workload == "crowd":
        started = time.perf_counter()
        await asyncio.gather(*(checked() for _ in range(AT_ONCE)))
        return [(time.perf_counter() - started) * 1000, peak_mb()]
    runs, started, until = 0, time.process_time(), time.monotonic() + 1.5
    while time.monotonic() < until:
        await checked()
        runs += 1
    return [(time.process_time() - started) * 1000 / runs / job.steps]


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
