"""The agent that `--temporal` and `--queue` name."""

from argparse import Namespace
from typing import Any

from treadle.cli._recipe import flag_for, given
from treadle.core._errors import ConfigError
lazy from treadle.durable import RemoteAgent


def remote_agent(args: Namespace, journal: str) -> RemoteAgent[Any]:
    extras = ["yes"] * args.yes + ["max_usd_each"] * (getattr(args, "max_usd_each", None) is not None)
    if refused := [*given(args), *extras]:
        raise ConfigError(
            f"{flag_for(refused[0])} can't go with --temporal: the workers' agent has its own model, tools, "
            "approvals and limits. Set it on that agent."
        )
    return RemoteAgent(args.queue, temporal=args.temporal, journal=journal)
