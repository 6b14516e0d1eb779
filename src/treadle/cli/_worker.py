"""`treadle worker`: serve an agent on a Temporal queue until told to stop."""

import argparse
import asyncio
import signal
from typing import Any

from treadle.cli._exits import Exit
from treadle.cli._loading import load_module
from treadle.cli._terminal import say
from treadle.core._errors import ConfigError
from treadle.durable._serving import serve
from treadle.runtime._agent import Agent

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(args: argparse.Namespace) -> int:
    asyncio.run(_serve(_load_agent(args.agent), args))
    return Exit.DONE


def _load_agent(spec: str) -> Agent[Any]:
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise ConfigError(f"Name the agent as FILE_OR_MODULE:AGENT, such as support.py:agent, not {spec!r}.")
    found = vars(load_module(source))
    agents = {key: value for key, value in found.items() if isinstance(value, Agent)}
    if name not in agents:
        raise ConfigError(f"{source} has no Agent named {name!r}. Its agents: {', '.join(agents) or 'none'}.")
    return agents[name]


async def _serve(agent: Agent[Any], args: argparse.Namespace) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def drain(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stop.set)

    async with serve(agent, args.temporal, args.queue, args.concurrency):
        for number in _SIGNALS:
            signal.signal(number, drain)
        say(f"Serving {args.agent} on the queue {args.queue}.")
        await stop.wait()
        say("Handing runs on. A second signal stops at once.")
