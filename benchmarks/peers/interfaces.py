"""Each way of calling Treadle beside the async `openai-chat` path: uv run benchmarks/peers/interfaces.py

The variants take turns in one process. Each cell is the median CPU of a model call and, in brackets, the
median of its ratio to the first variant in the same round, which a machine's changing pace disturbs less.
"""

import asyncio
import functools
import gc
import inspect
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import server
from jobs import PROMPT, RECEIPT, Job
from pydantic import PositiveInt

from treadle import Agent, Limits, Model, Price, tool

JOB_S, TURN_S = 45, 0.05
JOBS = {
    "3 steps": Job(),
    "100 steps, 20 KB results": Job(100, 100, 20_000),
    "1,000 steps": Job(1000, 30, 200),
    "20,000 deltas": Job(1, deltas=20_000),
}
UNLIMITED = Limits(steps=None, calls=None)


def agent_for(url, job, protocol="openai-chat", adapt=lambda function: function, **options):
    base_url = url if protocol in ("anthropic", "gemini") else f"{url}/v1"
    model = Model(f"{protocol}:{job.name}", base_url=base_url, price=Price(1, 1), context_tokens=10**8)
    return Agent(model, tools=[adapt(each) for each in job.functions()], **{"limits": UNLIMITED, **options})


def blocking(function, **options):
    @functools.wraps(function)
    def lookup(**arguments):
        try:
            function(**arguments).send(None)
        except StopIteration as done:
            return done.value

    return tool(lookup, **options)


def validated(function):
    function.__annotations__["record"] = PositiveInt | int  # a hint that only pydantic can check
    return function


async def run(agent):
    return await agent.run(PROMPT)


async def stream(agent):
    return [event async for event in agent.stream(PROMPT)][-1].result


async def run_many(agent):
    return (await agent.run_many([PROMPT]))[0]


def run_sync(agent):
    return agent.run_sync(PROMPT)


def stream_sync(agent):
    return list(agent.stream_sync(PROMPT))[-1].result


async def passing(request, next):
    return await next(request)


def variants(folder, is_streamed):
    """Each is a way to run, and the agent's options. The first is what the rest are compared with."""
    way = stream if is_streamed else run
    yield "async, openai-chat", way, {}
    for protocol in ("openai-responses", "anthropic", "gemini"):
        yield f"async, {protocol}", way, {"protocol": protocol}
    if not is_streamed:
        yield "run_sync", run_sync, {}
        yield "run_sync, blocking tools", run_sync, {"adapt": blocking}
        yield "stream", stream, {}
    yield "stream_sync", stream_sync, {}
    if not is_streamed:
        yield "async, blocking tools", run, {"adapt": functools.partial(blocking, effect="read")}
        yield "pydantic arguments", run, {"adapt": validated}
        yield "middleware", run, {"around_model": [passing], "around_tool": [passing]}
        yield "a budget", run, {"limits": Limits(steps=None, calls=None, usd=1e6)}
        yield "run_many", run_many, {}
        yield "SQLite journal, reads", run, {"journal": f"{folder}/runs.db", "adapt": tool(effect="read")}


def cpu_us(loop, way, agent, job):
    expected, runs = job.answer, 0

    def is_over():
        return runs and time.monotonic() > until

    async def in_loop():
        nonlocal runs
        while not is_over():
            assert (await way(agent)).text == expected
            runs += 1

    started, until = time.process_time(), time.monotonic() + TURN_S
    if inspect.iscoroutinefunction(way):
        loop.run(in_loop())
    while not is_over():
        assert way(agent).text == expected
        runs += 1
    return (time.process_time() - started) * 1e6 / runs / job.steps


def compare(loop, url, folder):
    samples = defaultdict(lambda: defaultdict(list))
    for title, job in JOBS.items():
        built = [
            (name, way, agent_for(url, job, **options))
            for name, way, options in variants(folder, job.deltas > 1)
        ]
        until = time.monotonic() + JOB_S
        while time.monotonic() < until:
            for name, way, agent in built:
                samples[name][title].append(cpu_us(loop, way, agent, job))
    base = next(iter(samples.values()))
    print(f"| CPU µs a model call | {' | '.join(JOBS)} |\n|---|{'--:|' * len(JOBS)}")
    for name, by in samples.items():
        print(f"| {name} | {' | '.join(cell(by[t], base[t]) if t in by else '' for t in JOBS)} |")


def cell(samples, base):
    ratio = statistics.median(sample / other for sample, other in zip(samples, base, strict=True))
    return f"{statistics.median(samples):,.0f} ({ratio:.2f})"


async def resuming(url, folder):
    for steps in (100, 1000):
        job = Job(steps + 1, 30, 2000)
        agent = agent_for(url, job, journal=f"{folder}/resumed.db", adapt=tool(effect="read"))
        stopped = await agent.replace(limits=Limits(steps=steps, calls=None)).run(PROMPT)
        started = time.process_time()
        assert (await agent.resume(stopped.run_id)).text == job.answer
        print(f"Resuming after {steps:,} steps: {(time.process_time() - started) * 1000:.1f} ms of CPU")


def resident_mb():
    gc.collect()
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024


async def soak(url):
    agent, sizes = agent_for(url, Job()), []
    for count in (10_000, 90_000):
        for _ in range(count // 50):
            results = await asyncio.gather(*(agent.run(PROMPT) for _ in range(50)))
            assert all(RECEIPT in result.calls[1].result for result in results)
        sizes.append(resident_mb())
    print("Memory after 10,000 and 100,000 runs: {:.1f} and {:.1f} MB".format(*sizes))


def main():
    with server.running() as url, tempfile.TemporaryDirectory() as folder, asyncio.Runner() as loop:
        if "--soak" in sys.argv:
            loop.run(soak(url))
        else:
            compare(loop, url, folder)
            loop.run(resuming(url, folder))


if __name__ == "__main__":
    main()
