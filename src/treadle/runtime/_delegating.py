"""An agent as another's tool. Its events go in its parent's log, so the two stop and resume as one."""

import os
from typing import Any

from treadle.core._events import FINAL, Created, Delegated
from treadle.core._loop import halts_parent
from treadle.core._messages import User
from treadle.core._state import Slot, State
from treadle.runtime._calling import Invocation, LeftOpen, host_of
from treadle.runtime._driver import Driver
from treadle.runtime._result import answer_of
from treadle.runtime._setup import Setup
from treadle.tools._context import Context
from treadle.tools._outcome import OutcomeUnknown, ToolError
from treadle.tools._tool import Tool, tool


def as_tool(setup: Setup, name: str, description: str) -> Tool[[str, Context[Any]], Any]:
    async def delegate(prompt: str, context: Context[Any]) -> str:
        if not prompt.strip():
            raise ToolError("prompt is empty. Say what you want done.")
        host = host_of(context)
        return _report(name, host.slot, await _drive(setup, host, prompt))

    # Entering a sub-agent again is safe, as for an idempotent tool: it goes on from its own events.
    box = setup.tools.box
    only_reads = box is not None and all(each.effect == "read" for each in box.tools)
    made = tool(delegate, name=name, description=description, effect="read" if only_reads else "idempotent")
    made.delegates = setup
    return made


async def _drive(setup: Setup, host: Invocation, prompt: str) -> State:
    parent, slot = host.driver, host.slot
    if slot.child is None:
        parent.record(Delegated(slot.index, Created(User((prompt,)), os.urandom(16).hex())))
    state = slot.child
    assert state
    if not (state.stopped and state.stopped.status in FINAL):
        try:
            driver = host.child = Driver(
                setup, await setup.toolbox(), state, parent.session, (parent, slot.index)
            )
            await driver.open()
            await driver.drive()
        except Exception as error:  # The journal's failure or the user's mistake: not the model's to mend.
            parent.fail(error)
            raise LeftOpen from error
    if state.stopped is None or halts_parent(state.stopped):
        raise LeftOpen
    return state


def _report(name: str, slot: Slot, state: State) -> str:
    assert state.stopped
    is_done = state.stopped.status == "done"
    in_doubt = bool(state.doubted(slot))
    if is_done and not in_doubt:
        return answer_of(state)
    writes = "".join(f"\n{write.as_line()}" for write in slot.writes())
    ending = (
        f"{name} answered: {answer_of(state)}"
        if is_done
        else f"{name} did not finish: {state.stopped.status} ({state.stopped.reason})."
    )
    text = f"{ending}\nIt had made these calls that change things:{writes}" if writes else ending
    raise (OutcomeUnknown if in_doubt else ToolError)(text)
