"""The command's start-up, and how a batch scales: python benchmarks/cli.py

Times `treadle --help` beside bare Python. Then runs batches of 1,000 and 10,000 prompts against a loopback
server, whose answers are 2 KB. Its first answer comes last, so every other result has to wait for its turn.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.server import Server

TREADLE = Path(sys.executable).with_name("treadle")

# A child's peak memory starts at its parent's, so a small process stands between this one and the batch.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(*command):
    started = time.perf_counter()
    ran = subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started, ran.stdout


def start_up():
    pairs = [(timed(sys.executable, "-c", "")[0], timed(TREADLE, "--help")[0]) for _ in range(21)]
    bare, ours = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
    print(f"treadle --help: {ours:.0f} ms, {ours / bare:.1f} times bare Python's {bare:.0f} ms")


def batch(count):
    """Seconds, seconds of CPU, and peak megabytes."""

    async def answer(seen):
        while seen.prompts == ["0"] and len(server.requests) < count:
            await asyncio.sleep(0.02)
        return seen.prompts[0] + " " + "x" * 2000

    with tempfile.TemporaryDirectory() as folder, Server(answer, strict=False) as server:
        prompts, out, journal = (Path(folder, name) for name in ("in.txt", "out.jsonl", "runs.db"))
        prompts.write_text(os.linesep.join(map(str, range(count))))
        seconds, measured = timed(
            *(sys.executable, "-c", MEASURE, TREADLE, "batch", prompts, "--out", out, "--journal", journal),
            *("--model", "openai-chat:test", "--base-url", server.base_url(), "--concurrency", "16"),
        )
        with out.open() as lines:
            assert [int(json.loads(line)["text"].split()[0]) for line in lines] == list(range(count))
    cpu, megabytes = map(float, measured.split())
    print(f"{count:>6,} prompts: {seconds:.1f} s, {cpu:.1f} s of CPU, {megabytes:.0f} MB at the peak")
    return seconds, cpu, megabytes


if __name__ == "__main__":
    start_up()
    ratios = [large / small for small, large in zip(batch(1_000), batch(10_000), strict=True)]
    print("Ten times the prompts: {:.1f} times the time, {:.1f} the CPU, {:.2f} the memory".format(*ratios))
