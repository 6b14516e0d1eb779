"""`treadle runs`: list the runs in a journal, or delete one."""

import asyncio
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from treadle.cli._exits import Exit
from treadle.cli._figures import duration
from treadle.cli._options import journal_of
from treadle.cli._report import dollars, json_line
from treadle.cli._terminal import safe, say
from treadle.core._errors import ConfigError, JournalError
from treadle.core._events import Event, Stopped
from treadle.core._loop import replay
from treadle.journal import Journal, open_journal
from treadle.runtime._result import Usage

_AT_A_TERMINAL = 40  # runs that are listed without --limit
_PROMPT_CHARS = 200
_PROMPT_COLUMN_CHARS = 60
_MOST_PADDED_CHARS = 40  # so that one long id doesn't push every row apart

Row = dict[str, Any]


def main(args: Namespace) -> int:
    journal = open_journal(journal_of(args))
    if args.delete is not None:
        return _delete(journal, args)
    is_trimmed = args.limit is None and not args.json and sys.stdout.isatty()
    rows, faults = asyncio.run(_read(journal, args.status, _AT_A_TERMINAL + 1 if is_trimmed else args.limit))
    if args.json:
        sys.stdout.write(json_line(rows))
    elif rows:
        sys.stdout.writelines(_table(rows[:_AT_A_TERMINAL] if is_trimmed else rows, time.time()))
    elif not faults:
        say(f"The journal has no run that is {args.status}." if args.status else "The journal has no runs.")
    if is_trimmed and len(rows) > _AT_A_TERMINAL:
        say(f"These are the latest {_AT_A_TERMINAL}. Pass --limit for more.")
    for fault in faults:
        say(f"treadle: {fault}")
    return Exit.FAILED if faults else Exit.DONE


def _delete(journal: Journal, args: Namespace) -> int:
    if args.status or args.limit:
        raise ConfigError("--delete removes one run, by its id. Leave out --status and --limit.")
    if not asyncio.run(journal.delete(args.delete)):
        raise ConfigError(f"The journal has no run {args.delete!r}. `treadle runs` lists them.")
    if args.json:
        sys.stdout.write(json_line({"deleted": args.delete}))
    else:
        say(f"Deleted run {args.delete}.")
    return Exit.DONE


async def _read(journal: Journal, status: str | None, limit: int | None) -> tuple[list[Row], list[str]]:
    """Rows, newest first, reading no further than `limit` needs. A damaged run hides no other."""
    rows: list[Row] = []
    faults = []
    for run_id in await journal.run_ids():
        try:
            row = _row(run_id, *await journal.read(run_id), status)
        except JournalError as error:
            if error.__cause__ and not isinstance(error.__cause__, ValueError):  # The journal itself failed.
                raise
            faults.append(f"Run {run_id!r} is left out. {error}")
            continue
        if row:
            rows.append(row)
        if len(rows) == limit:
            break
    return rows, faults


def _row(run_id: str, events: list[Event], owned: bool, wanted: str | None) -> Row | None:
    if not events:  # It was deleted meanwhile.
        return None
    if wanted and isinstance(events[-1], Stopped) and events[-1].status != wanted:
        return None
    state = replay(events)
    status = state.status(owned=owned)
    if wanted and status != wanted:
        return None
    return {
        "run_id": run_id,
        "status": status,
        "reason": state.stopped.reason if state.stopped else None,
        "steps": state.steps,
        "usage": Usage(state.meter).as_dict(),
        "started_at": events[0].at,
        "updated_at": events[-1].at,
        "prompt": state.created.prompt.text[:_PROMPT_CHARS],
    }


def _table(rows: list[Row], now: float) -> Iterator[str]:
    lines = [("RUN", "STATUS", "STEPS", "COST", "AGE", "PROMPT"), *(_cells(row, now) for row in rows)]
    widths = [min(_MOST_PADDED_CHARS, max(map(len, column))) for column in zip(*lines, strict=True)]
    for *cells, prompt in lines:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<<>>>", widths, strict=False))
        yield f"{'  '.join(padded)}  {prompt}\n"


def _cells(row: Row, now: float) -> tuple[str, ...]:
    status, usd, prompt = row["status"], row["usage"]["usd"], " ".join(row["prompt"].split())
    if len(prompt) > _PROMPT_COLUMN_CHARS:
        prompt = prompt[:_PROMPT_COLUMN_CHARS] + "..."
    return (
        safe(row["run_id"], one_line=True),
        f"{status} ({row['reason']})" if status in ("paused", "limit") else status,
        str(row["steps"]),
        "?" if usd is None else dollars(usd),
        duration(max(0.0, now - row["started_at"])),
        safe(prompt, one_line=True),
    )
