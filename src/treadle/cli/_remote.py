"""The agent that `--temporal` and `--queue` name."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from treadle.cli._recipe import flag_for, given
from treadle.core._errors import ConfigError

if TYPE_CHECKING:
    from treadle.durable import RemoteAgent


def remote_agent(args: Namespace, journal: str) -> RemoteAgent[Any]:
    extras = ["yes"] * args.yes + ["max_usd_each"] * (getattr(args, "max_usd_each", None) is not None)
    if refused := [*given(args), *extras]:
        raise ConfigError(
            f"{flag_for(refused[0])} can't go with --temporal: the workers' agent has its own model, tools, "
            "approvals and limits. Set it on that agent."
        )
    from treadle.durable import RemoteAgent

    return RemoteAgent(args.queue, temporal=args.temporal, journal=journal)
