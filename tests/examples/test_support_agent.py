import asyncio
import contextlib
import re
import sqlite3
import subprocess
import sys

import aiohttp
from support.examples import EXAMPLES, environment
from support.server import Server, call


@contextlib.asynccontextmanager
async def serving(vendor, folder):
    """A client for the example's server, which is killed at the end."""
    command = [sys.executable, "-u", EXAMPLES / "support_agent.py", "--port", "0"]
    variables = environment(vendor) | {"SUPPORT_TOKEN": "secret"}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            async with aiohttp.ClientSession(url, headers={"Authorization": "Bearer secret"}) as client:
                yield client
        finally:
            process.kill()


async def test_a_refund_waits_through_a_restart_and_is_paid_once_however_many_approve(tmp_path):
    script = [call("find_order", order_id=17), call("refund", order_id=17, cents=1000), "Refunded."]
    with Server(script) as vendor:
        async with serving(vendor, tmp_path) as client:
            assert (await client.get("/tickets/881", headers={"Authorization": "Bearer x"})).status == 401
            ticket = await (await client.put("/tickets/881", json={"message": "Refund order 17"})).json()
        [pending] = ticket["pending"]
        assert (ticket["reply"], pending["arguments"]) == (None, {"order_id": 17, "cents": 1000})

        async with serving(vendor, tmp_path) as client:
            path = f"/tickets/881/pauses/{pending['id']}"
            answers = await asyncio.gather(
                *(client.post(path, json={"decision": "approve"}) for _ in range(5))
            )
            assert {200} <= {answer.status for answer in answers} <= {200, 409}
            assert (await client.post(path, json={"decision": "deny"})).status == 400
            assert (await (await client.get("/tickets/881")).json())["reply"] == "Refunded."
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        assert shop.execute("SELECT order_id, cents FROM refunds").fetchall() == [(17, 1000)]
