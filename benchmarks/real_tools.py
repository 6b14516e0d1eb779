"""What the ready-made tools cost, each beside the bare thing that it wraps.

    python benchmarks/real_tools.py

Targets: a sandboxed `true` takes under 30 ms, and an MCP call adds under 1 ms to the SDK's. Run it on
an idle machine: both pass between processes and threads, and on a busy one each pass waits for a core.
"""

import asyncio
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from inspect import isawaitable
from pathlib import Path

from mcp import Client, StdioServerParameters

from treadle.tools import MCP, Files, Shell, SQLite

TIME_SERVER = ["-m", "mcp_server_time", "--local-timezone", "UTC"]


async def compare(label, rounds, ours, bare, bare_label):
    """Print the two medians. The two take turns, so that both meet the same load."""
    times = {ours: [], bare: []}
    for _ in range(rounds + 1):
        for work, taken in times.items():
            began = time.perf_counter()
            if isawaitable(result := work()):
                await result
            taken.append((time.perf_counter() - began) * 1000)
    ours_ms, bare_ms = (statistics.median(taken[1:]) for taken in times.values())
    print(
        f"| {label} | {ours_ms:.2f} | {bare_label} | {bare_ms:.2f} "
        f"| {ours_ms - bare_ms:+.2f} | {ours_ms / bare_ms:.2f} |"
    )


def project(root, folders):
    """A repository with 20 small files in each folder, old enough for its listings to be reused."""
    (root / ".git").mkdir(parents=True)
    (root / ".env").write_text("KEY=1")
    for number in range(folders):
        (folder := root / f"package_{number // 50}/module_{number}").mkdir(parents=True)
        for name in range(20):
            (folder / f"file_{name}.py").write_text("def work(value):\n    return value + 1\n" * 20)
    time.sleep(2.1)
    return root


async def workspace_tools(root, size):
    (shell,) = Shell(root, write=True)
    _, read, search = Files(root)
    bwrap = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]
    grep = ["grep", "-rE", "absent[0-9]+", root]
    path = root / "package_0/module_0/file_0.py"
    await compare(f"shell `true`, {size}", 50, lambda: shell("true"), lambda: subprocess.run(bwrap), "bwrap")
    await compare(f"read_file, {size}", 50, lambda: read(str(path)), path.read_text, "read_text")
    await compare(
        f"search_files, {size}", 3, lambda: search("absent[0-9]+"), lambda: subprocess.run(grep), "grep"
    )


async def database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "CREATE TABLE t AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1000000) "
            "SELECT i FROM n"
        )
        (query,) = SQLite(path)
        for label, sql in (
            ("one row", "SELECT i FROM t LIMIT 1"),
            ("a million rows", "SELECT sum(i) FROM t"),
        ):
            ours, bare = (lambda sql=sql: query(sql)), (lambda sql=sql: connection.execute(sql).fetchall())
            await compare(f"query, {label}", 10, ours, bare, "sqlite3")


async def mcp_call():
    # The same protocol version, and no more checks than ours, so that only Treadle's part differs.
    parameters = StdioServerParameters(command=sys.executable, args=TIME_SERVER)
    async with (
        Client(parameters, mode="legacy", validate_tool_results=False) as client,
        MCP.stdio(sys.executable, *TIME_SERVER, only=["get_current_time"]) as server,
    ):
        (clock,) = server
        arguments = {"timezone": "UTC"}
        await compare(
            "MCP call",
            500,
            lambda: clock.invoke(clock.validate(arguments)),
            lambda: client.call_tool("get_current_time", arguments),
            "the SDK",
        )


async def main():
    print("| Job | Treadle, ms | Beside | ms | Added, ms | Ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        await workspace_tools(project(Path(temporary, "small"), 5), "100 files")
        await workspace_tools(project(Path(temporary, "large"), 2000), "40,000 files")
        await database(Path(temporary, "numbers.db"))
    await mcp_call()


if __name__ == "__main__":
    asyncio.run(main())
