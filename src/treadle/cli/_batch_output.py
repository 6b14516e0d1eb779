"""A batch's results: the file, in input order, and the totals."""

import contextlib
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from treadle.cli._report import dollars


class InOrder:
    """Writes lines by position. One that comes early waits in `spill`, so a slow run holds no memory."""

    def __init__(self, out: IO[bytes], spill: IO[bytes], count: int) -> None:
        self._out, self._spill = out, spill
        self._offsets = array("q", [-1]) * (count + 1)
        self._next = 0

    def put(self, position: int, line: bytes) -> None:
        if position != self._next:
            self._offsets[position] = self._spill.seek(0, os.SEEK_END)
            self._spill.write(line)
            return
        while True:
            self._out.write(line)
            self._out.flush()
            self._next += 1
            if self._offsets[self._next] < 0:
                return
            self._spill.seek(self._offsets[self._next])
            line = self._spill.readline()


class Totals:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.usd: float | None = 0.0
        self.examples: dict[str, dict[str, Any]] = {}  # by status, a run that is not done

    def add(self, record: dict[str, Any]) -> None:
        status, usd = record["status"], record["usage"]["usd"]
        self.statuses[status] += 1
        self.usd = None if self.usd is None or usd is None else self.usd + usd
        if status != "done":
            self.examples.setdefault(status, record)

    def __str__(self) -> str:
        return ", ".join(
            [*(f"{n:,} {status}" for status, n in self.statuses.most_common()), dollars(self.usd)]
        )


@contextlib.contextmanager
def progress_bar(count: int) -> Iterator[Callable[[Totals], None]]:
    """A function that moves the bar. There is none to move unless standard error is a terminal."""
    if not os.isatty(2):
        yield lambda totals: None
        return
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=count)
        yield lambda totals: bar.update(task, advance=1, description=str(totals))
