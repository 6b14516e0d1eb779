"""What Catalog and CodeMode save: TREADLE_BFCL=FOLDER python benchmarks/catalog.py

The folder holds the single-call sets of the Berkeley Function Calling Leaderboard v4 (Apache-2.0, at
github.com/ShishirPatil/gorilla), which its contributors wrote and labelled. `tools.jsonl` has one declaration
for each name (`name`, `description`, `parameters` in JSON Schema), and `questions.jsonl` has each `question`
with its `tool`. Without the variable, only CodeMode is measured. Sizes are those of request bodies that a
loopback server received.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.server import Server, call

from treadle import Agent, Limits, Tool, tool
from treadle.testing import ScriptedModel
from treadle.tools import Catalog, CodeMode

RECORDS = 50


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def measure_catalog(folder):
    declarations, questions = read_lines(folder / "tools.jsonl"), read_lines(folder / "questions.jsonl")
    started = time.perf_counter()
    tools = Tool.routed(declarations, lambda name, arguments: name, effect="read")
    catalog = Catalog(tools)
    with_catalog = Agent(ScriptedModel([]), tools=[catalog])
    print(f"{len(tools)} tools load, with index and agent, in {time.perf_counter() - started:.2f} s")

    hits, times_ms = 0, []
    for each in questions:
        started = time.perf_counter()
        found = catalog.search(each["question"])
        times_ms.append(1000 * (time.perf_counter() - started))
        hits += each["tool"] in [match.name for match in found]
    print(f"right tool in the top 5: {hits / len(questions):.1%} of {len(questions)} questions")
    p99 = statistics.quantiles(times_ms, n=100)[-1]
    print(
        f"a search takes {statistics.mean(times_ms):.2f} ms on average, {p99:.2f} ms at the 99th percentile"
    )

    script = [[call(each.name, **example(each.parameters)) for each in tools], "Done."]
    with Server(script, strict=False) as server:
        calls = with_catalog.replace(model=server.model(), limits=Limits(calls=None)).run_sync("Go.").calls
    print(f"called by name: {sum(each.result == each.tool for each in calls)} of {len(tools)}")

    with Server(lambda seen: "Done.") as server:
        agent = with_catalog.replace(model=server.model())
        for each in questions:
            agent.run_sync(each["question"])
        sizes = [len(seen.raw) for seen in server.requests]
    # No vendor takes this many tools in one request, so that request's size is added up from parts.
    with Server(lambda seen: "Done.") as server:
        for start in range(0, len(tools), 100):
            Agent(server.model(), tools=tools[start : start + 100]).run_sync("Go.")
        Agent(server.model()).run_sync("Go.")
        *parts, bare = [len(seen.raw) for seen in server.requests]
    everything, mean = bare + sum(part - bare for part in parts), statistics.mean(sizes)
    print(
        f"a first request has {mean:,.0f} bytes, against {everything:,} with every tool declared: "
        f"{everything / mean:.0f} times smaller (at worst {everything / max(sizes):.0f})"
    )


def example(schema):
    """The smallest value that a schema asks for."""
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {
            name: example(schema.get("properties", {}).get(name, {})) for name in schema.get("required", ())
        }
    return {"integer": 1, "number": 1, "boolean": True, "array": []}.get(schema.get("type"), "a")


@tool(effect="read")
def fetch_order(number: int) -> dict:
    """Fetch an order, whose total is in `cents`."""
    return {
        "number": number,
        "cents": 100 * number,
        "status": "shipped",
        "placed": "2025-01-31T09:30:00Z",
        "customer": {"id": f"c{number:06}", "email": f"customer{number}@example.com", "country": "NO"},
        "lines": [{"sku": f"A{line}", "title": "Cotton thread, 200 m", "quantity": 2} for line in range(3)],
    }


def run_job(tools, script):
    with Server([*script, "Done."]) as server:
        agent = Agent(server.model(), tools=tools, limits=Limits(steps=None))
        result = agent.run_sync(f"Add up the totals of orders 0 to {RECORDS - 1}.")
    assert result.text == "Done." and all(each.outcome == "ok" for each in result.calls)
    return result, sum(len(seen.raw) for seen in server.requests)


def measure_code_mode():
    program = f"sum(fetch_order(n)['cents'] for n in range({RECORDS}))"
    result, sent = run_job([CodeMode([fetch_order])], [call("run_code", code=program)])
    assert result.calls[0].result == str(100 * sum(range(RECORDS)))
    record_bytes = len(json.dumps(fetch_order(1), separators=(",", ":")))
    print(f"summing {RECORDS} records of {record_bytes} bytes through CodeMode sends {sent:,} bytes")
    calls = [call("fetch_order", number=n) for n in range(RECORDS)]
    for label, script in (("one call a step", calls), ("all calls in one reply", [calls])):
        plain = run_job([fetch_order], script)[1]
        print(f"  without it, {label}: {plain:,} bytes, {plain / sent:.1f} times as many")


if __name__ == "__main__":
    if folder := os.environ.get("TREADLE_BFCL"):
        measure_catalog(Path(folder))
    measure_code_mode()
