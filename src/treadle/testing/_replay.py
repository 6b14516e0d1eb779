"""A recorded run as a regression test."""

import os
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Literal, get_args

from treadle.core._errors import ConfigError
from treadle.core._loop import apply, begin
from treadle.journal import open_journal
from treadle.runtime import _runs as runs
from treadle.runtime._agent import Agent
from treadle.runtime._blocking import wait_for
from treadle.runtime._result import Result
from treadle.runtime._session import Session
from treadle.testing._follower import Follower, Parted, Recording

Ignorable = Literal["instructions", "declarations", "middleware"]


def replay[Output](
    agent: Agent[Output],
    run: Result[Any] | str,
    *,
    journal: str | os.PathLike[str] | None = None,
    deps: Any = None,
    ignore: Collection[Ignorable] = (),
) -> Result[Output]:
    """Check that `agent` would still do what a recorded run did, and return that run's result.

    Raises `AssertionError` with the first point at which it differs. No model is called, no tool runs and
    nothing is stored. An instructions function, `approve=` and middleware do run, and are given `deps`.

    Args:
        run: A `Result`, or the id of a run in `journal`, which is the agent's own unless given.
        ignore: Any of "instructions", "declarations" (what the model is told of tools) and "middleware".
    """
    __tracebackhide__ = True  # pytest then points at the test
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored - set(get_args(Ignorable)):
        raise ConfigError(f"replay can ignore {', '.join(get_args(Ignorable))}, not {min(unknown)!r}.")
    setup = agent._setup
    store, run_id = runs.locate(run, setup.journal if journal is None else open_journal(journal))
    events, owned = wait_for(lambda _: store.read(run_id))
    result: Result[Output] = Result(runs.state_of(events, run_id), run_id, None, setup.restore, owned=owned)
    recording = Recording(events, ignored)

    async def walk(session: Session) -> None:
        session.run_id, state = run_id, begin(result._state.created)
        follower = Follower(setup, await setup.toolbox(), state, session, None, recording)
        with suppress(Parted):
            for event in events[1:]:
                await follower.check(event)
                apply(state, event)
            follower.check_ending()

    wait_for(lambda caller: walk(Session(deps, None, caller)))
    if recording.found:
        raise AssertionError("\n".join([f"The agent now differs from run {run_id!r}.", *recording.found]))
    return result
