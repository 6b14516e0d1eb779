"""A run that outgrows its context window, beside a plain loop: uv run benchmarks/long_run.py

500 steps each fetch 10 KB, behind a server that refuses more than 32,000 tokens, at 4 bytes a token. At the
end the model asks for a fact from the middle of the third result. Treadle isn't told the window's size.
"""

import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.long_jobs import Job, fetch
from support.server import PROTOCOLS, Server

from treadle import Agent, Limits

STEPS, WINDOW = 500, 32_000


def plain_loop(server):
    """The step at which a loop that resends everything is refused."""
    messages = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "The task."}]
    tools = [{"type": "function", "function": {"name": "fetch", "parameters": fetch.parameters}}]
    while True:
        body = json.dumps({"model": "test", "messages": messages, "tools": tools}).encode()
        try:
            with urllib.request.urlopen(f"{server.base_url()}/chat/completions", body) as response:
                message = json.load(response)["choices"][0]["message"]
        except urllib.error.HTTPError as error:
            assert b"too long" in error.read()
            return len(messages) // 2
        [call] = message["tool_calls"]
        result = fetch(**json.loads(call["function"]["arguments"]))
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]


def main():
    with Server(Job(STEPS, WINDOW)) as server:
        print(f"plain loop: refused at step {plain_loop(server)}")
    for protocol in PROTOCOLS:
        job = Job(STEPS, WINDOW)
        with Server(job) as server:
            agent = Agent(
                server.model(protocol),
                tools=[fetch],
                instructions="Rules.",
                limits=Limits(steps=None, calls=None),
            )
            assert f"secret-3={3 * 7919}" in agent.run_sync("The task.").text
        megabytes = sum(len(request.raw) for request in server.requests) / 1e6
        print(
            f"{protocol}: done. Summaries {job.summaries}, refusals {job.overflows}, {megabytes:.0f} MB sent"
        )


if __name__ == "__main__":
    main()
