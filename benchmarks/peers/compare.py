"""Treadle beside its peers, a hand-written loop and the floor.

uv run --with-requirements benchmarks/peers/requirements.txt benchmarks/peers/compare.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import chart
import server

RIVALS = {
    "openai SDK loop": "openai_sdk",
    "pydantic-ai": "with_pydantic_ai",
    "openai-agents": "with_openai_agents",
    "LangChain": "with_langchain",
    "Agno": "with_agno",
}
RUNNERS = {"Floor": "floor", "Treadle": "treadle_plain", "Treadle, journal": "treadle_journal", **RIVALS}
ROWS = {
    "short": ["3 steps, 5 tools: CPU ms a model call"],
    "long": ["100 steps, 30 tools, 2 KB results: CPU ms a model call"],
    "stream": ["2,000 deltas in a burst: CPU ms"],
    "paced": ["2,000 deltas, one at a time: CPU ms"],
    "crowd": ["300 runs at once: wall ms", "300 runs at once: peak MB"],
    "cold": ["New process, one 3-step run: wall ms"],
}
QUIET = {"LANGSMITH_TRACING": "false", "AGNO_TELEMETRY": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
CACHED = {"PYTHONDONTWRITEBYTECODE": ""}  # or every start would compile its imports again


def measure(runner, workload, url):
    command = [sys.executable, Path(__file__).resolve().with_name("measure.py"), runner, workload, url]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        output = subprocess.check_output(command, cwd=folder, env=os.environ | QUIET | CACHED, text=True)
        wall_ms = (time.perf_counter() - started) * 1000
    return [wall_ms] if workload == "cold" else [float(each) for each in output.splitlines()[-1].split()]


def lead(by_runner):
    """The best rival's median over Treadle's, and how that ratio ranged over the rounds."""
    rivals = [samples for name, samples in by_runner.items() if name in RIVALS]
    if not rivals or "Treadle" not in by_runner:
        return ""
    best, ours = min(rivals, key=statistics.median), by_runner["Treadle"]
    ratios = [theirs / own for theirs, own in zip(best, ours, strict=True)]
    ratio = statistics.median(best) / statistics.median(ours)
    return f"**{ratio:.1f}** ({min(ratios):.1f} to {max(ratios):.1f})"


def table(samples, medians, names):
    yield f"| Workload | {' | '.join(names)} | Best rival ÷ Treadle |"
    yield f"|---|{'--:|' * (len(names) + 1)}"
    for row, figures in medians.items():
        cells = [row, *(chart.rounded(figures[name]) for name in names), lead(samples[row])]
        yield f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    options = parser.parse_args()

    samples = defaultdict(lambda: defaultdict(list))
    with server.running() as url:
        for name in options.runners:  # Compile and cache every runner's imports.
            measure(RUNNERS[name], "cold", url)
        for workload in options.workloads:
            for _ in range(options.rounds):
                for name in options.runners:
                    for row, figure in zip(
                        ROWS[workload], measure(RUNNERS[name], workload, url), strict=True
                    ):
                        samples[row][name].append(figure)
    medians = {
        row: {name: statistics.median(each) for name, each in by.items()} for row, by in samples.items()
    }
    print(*table(samples, medians, options.runners), sep="\n")
    if options.chart:
        options.chart.write_text(chart.draw(medians), encoding="utf-8")


if __name__ == "__main__":
    main()
