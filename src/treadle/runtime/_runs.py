"""Starting, resuming, reading and abandoning a run: everything around the driver that concerns ownership."""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from treadle.core._decisions import Decision
from treadle.core._errors import ConfigError, ModelError, RunBusy
from treadle.core._events import FINAL, Created, Delegated, Event, History, Stopped
from treadle.core._history import parse
from treadle.core._loop import apply, begin, replay
from treadle.core._messages import Image, User, clean_text
from treadle.core._state import State
from treadle.journal._base import Journal, Log
from treadle.journal._memory import MemoryLog
from treadle.runtime._deciding import events_for
from treadle.runtime._driver import Driver
from treadle.runtime._result import Restore, Result
from treadle.runtime._session import Session
from treadle.runtime._setup import Setup

Prompt = str | Sequence[str | Image]
Store = Journal | MemoryLog


def new_run_id() -> str:
    return f"run-{os.urandom(8).hex()}"


def creation(prompt: Prompt, history: Iterable[Any] | None, labels: dict[str, Any] | None = None) -> Created:
    parts = tuple(prompt) if isinstance(prompt, list | tuple) else (prompt,)
    if not all(isinstance(part, str | Image) for part in parts):
        raise ConfigError(
            "prompt must be text, or a list of text and Images. Earlier messages go in history=."
        )
    if not any(isinstance(part, Image) or str(part).strip() for part in parts):
        raise ConfigError("The prompt is empty. Say what the agent should do.")
    user = User(tuple(clean_text(part) if isinstance(part, str) else part for part in parts))
    return Created(
        user, os.urandom(16).hex(), parse(history) if history else History(), labels or {}, at=time.time()
    )


def check_run_id(run_id: object) -> None:
    if not isinstance(run_id, str) or not run_id:
        raise ConfigError(f"A run id must be text that isn't empty, not {run_id!r}.")


def check_same_start(state: State, created: Created, run_id: str) -> None:
    stored, given = (
        msgspec.json.encode((c.prompt, c.history), order="sorted") for c in (state.created, created)
    )
    if stored != given:
        raise ConfigError(
            f"Run {run_id!r} already exists with another prompt or history. Use a new run_id, or resume it."
        )


def locate(run: Result[Any] | str, journal: Journal | None) -> tuple[Store, str]:
    if isinstance(run, Result):
        store, run_id = run._store or journal, run.run_id
    else:
        check_run_id(run)
        store, run_id = journal, run
    if store is None:
        raise ConfigError(
            "Finding a run by its id needs a journal: pass journal= to the Agent, or pass the Result."
        )
    return store, run_id


def state_of(events: list[Event], run_id: str) -> State:
    if not events:
        raise ConfigError(
            f"The journal has no run {run_id!r}. Check the id and the journal; `treadle runs` lists them."
        )
    return replay(events)


def stamp(state: State, event: Event) -> Event:
    """Date an event that is recorded outside the driver, and apply it."""
    inner = event
    event.at = time.time()
    while isinstance(inner, Delegated):
        inner = inner.event
        inner.at = event.at
    apply(state, event)
    return event


def conclude(result: Result[Any]) -> Result[Any]:
    if result.status == "failed":
        raise ModelError(result.reason or "The run failed.", result)
    return result


async def start(setup: Setup, session: Session, created: Created, run_id: str | None) -> Result[Any]:
    if run_id is not None:
        check_run_id(run_id)
        if setup.journal is None:
            raise ConfigError("run_id= needs a journal to keep the run in. Pass journal= to the Agent.")
    return await _own(setup, session, setup.journal or MemoryLog(), run_id or new_run_id(), created, None)


async def resume(
    setup: Setup, session: Session, run: Result[Any] | str, decisions: Mapping[str, Decision] | None
) -> Result[Any]:
    return await _own(setup, session, *locate(run, setup.journal), None, decisions)


async def _own(
    setup: Setup,
    session: Session,
    store: Store,
    run_id: str,
    created: Created | None,
    decisions: Mapping[str, Decision] | None,
) -> Result[Any]:
    session.run_id, session.log = run_id, await store.own(run_id)
    return await carry_on(setup, session, store, created, decisions)


async def carry_on(
    setup: Setup,
    session: Session,
    store: Store,
    created: Created | None = None,
    decisions: Mapping[str, Decision] | None = None,
) -> Result[Any]:
    """Drive the run that `session` owns until it stops, and free it."""
    run_id, log = session.run_id, session.log
    state = driver = None
    try:
        try:
            state, session.unsaved = take_up(log.events, run_id, created, decisions)
            may_unpause = bool(session.unsaved) or setup.approve is not None
            if has_work(state, run_id, session.deps, is_resume=created is None, may_unpause=may_unpause):
                driver = await _open(setup, session, state)
                await _drive_while_owned(driver, log)
        finally:
            await log.close()
    except (asyncio.CancelledError, KeyboardInterrupt) as error:
        error.result = state and Result(state, run_id, store, setup.restore)  # type: ignore[union-attr]
        raise
    result: Result[Any] = Result(state, run_id, store, setup.restore)
    if driver and result.status == "done":
        _keep_output(result, driver)
    return conclude(result)


async def _open(setup: Setup, session: Session, state: State) -> Driver:
    try:
        driver = Driver(setup, await setup.toolbox(), state, session)
        await driver.open()
    except asyncio.CancelledError:
        if not session.hands_on:
            session.unsaved.append(stamp(state, Stopped("cancelled")))
            session.hand_to_log()
        raise
    return driver


def take_up(
    events: list[Event], run_id: str, created: Created | None, decisions: Mapping[str, Decision] | None
) -> tuple[State, list[Event]]:
    """The state of a run once it is started or given `decisions`, and the events that this adds."""
    if created and not events:
        return begin(created), [created]
    state = state_of(events, run_id)
    if created:
        check_same_start(state, created, run_id)
    return state, [stamp(state, event) for event in events_for(state, decisions)]


def has_work(state: State, run_id: str, deps: Any, *, is_resume: bool, may_unpause: bool) -> bool:
    status = state.status(owned=True)
    if status in FINAL or (status == "truncated" and not is_resume):
        return False
    if state.has_deps and deps is None:
        raise ConfigError(
            f"Run {run_id} was given deps, which are never stored. Pass deps= again, to an Agent."
        )
    return status != "paused" or may_unpause


async def _drive_while_owned(driver: Driver, log: Log) -> None:
    task, loop, was_lost = asyncio.current_task(), asyncio.get_running_loop(), False
    assert task

    def stop() -> None:
        nonlocal was_lost
        if driver.is_open and not was_lost:
            was_lost = task.cancel()

    def on_lost() -> None:
        if driver.is_open:
            loop.call_soon_threadsafe(stop)

    log.on_lost(on_lost)
    try:
        await driver.drive()
    except asyncio.CancelledError:
        if was_lost and task.uncancel() == 0:
            raise RunBusy(
                f"Run {driver.session.run_id} was abandoned, or has passed to another owner."
            ) from None
        raise
    finally:
        driver.session.hand_to_log()


def _keep_output(result: Result[Any], driver: Driver) -> None:
    """Hand over the very value that this owner has, instead of one rebuilt from JSON."""
    final = driver.state.final
    if final and final.index in driver.final_values:
        result.output = driver.final_values[final.index]
    elif driver.planner.answer and (final is None or final.plan.is_answer):
        result.output = driver.planner.answer[0]


async def get(store: Store, run_id: str, restore: Restore | None = None) -> Result[Any]:
    events, owned = await store.read(run_id)
    return Result(state_of(events, run_id), run_id, store, restore, owned=owned)


async def abandon(store: Store, run_id: str, restore: Restore | None = None) -> Result[Any]:
    log = await store.own(run_id, force=True)
    try:
        state = state_of(log.events, run_id)
        if state.status(owned=True) not in FINAL:
            log.append(stamp(state, Stopped("abandoned")))
            await log.flush(sync=True)  # Others will now go on beside it, so it must stay ended.
    finally:
        await log.close()
    return Result(state, run_id, store, restore)
