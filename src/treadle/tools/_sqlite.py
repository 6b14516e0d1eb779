"""The `query` tool: questions to a SQLite database, which can't change it."""

import atexit
import json
import os
import sqlite3
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from treadle.core._errors import ConfigError
from treadle.tools import _sqlite_reader
from treadle.tools._options import positive
from treadle.tools._outcome import ToolError
from treadle.tools._tool import Tool, Toolset, tool

MAX_SCHEMA_CHARS = 12_000
MAX_IDLE_READERS = 4

_TABLES = r"""
    SELECT name, sql FROM sqlite_master
    WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'
"""


class SQLite(Toolset):
    """The read-only tool `query(sql)`, whose description holds the schema as it is now.

    A query returns at most `max_rows` rows, and is killed after `timeout` seconds.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_rows: int = 200, timeout: float = 10) -> None:
        self._path = Path(path).expanduser().resolve()
        self._max_rows, self._timeout_s = positive("max_rows", max_rows), positive("timeout", timeout)
        description = (
            "Run one read-only SQLite statement. The result is the names of the columns and then at most "
            f"{max_rows} rows, as one JSON array a line.\n\n{_schema(self._path)}"
        )
        self._tool = tool(self._query, name="query", description=description, effect="read")

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        yield self._tool

    def renamed(self, member: Tool[..., Any]) -> Tool[..., Any]:
        return tool(member, name=f"{self._path.stem}_query")

    def _query(self, sql: str) -> str:
        reader, began = _idle_reader() or _Reader(), time.monotonic()
        reply = reader.ask([self._path.as_uri(), sql, self._max_rows, self._timeout_s])
        if reply is None and time.monotonic() - began >= self._timeout_s:
            raise ToolError(f"The query timed out after {self._timeout_s:g} s. Make it do less.")
        if reply is None:
            raise ToolError(f"The query's process ended with status {reader.process.returncode}.")
        if "error" in reply:
            raise ToolError(
                f"The query failed: {reply['error'].rstrip('.')}. Send one SELECT; the database is read-only."
            )
        return reply["text"]


class _Reader:
    """A process that runs `_sqlite_reader`. Starting one costs as much as dozens of small queries."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", _sqlite_reader.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of Ctrl-C, which is for us to handle
        )

    def ask(self, request: list[Any]) -> dict[str, str] | None:
        """The reply, or None if the process ended first. Afterwards the reader is idle or closed."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        reply = None
        try:
            with suppress(OSError, json.JSONDecodeError):
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
                reply = json.loads(self.process.stdout.readline())
        finally:
            if reply is not None and len(_idle) < MAX_IDLE_READERS:
                _idle.append(self)
            else:
                self.close()
        return reply

    def close(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


_idle: list[_Reader] = []  # shared by all databases and threads


def _idle_reader() -> _Reader | None:
    with suppress(IndexError):
        # In a fork of this process, `poll` takes the parent's readers for ended, so none is shared.
        while (reader := _idle.pop()).process.poll() is not None:
            reader.close()
        return reader
    return None


@atexit.register
def _close_idle_readers() -> None:
    while reader := _idle_reader():
        reader.close()


def _schema(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"There is no database at {path}. Give the path of an existing SQLite file.")
    try:
        with closing(_sqlite_reader.connect(path.as_uri())) as connection:
            tables = dict(connection.execute(_TABLES))
    except sqlite3.Error as error:
        raise ConfigError(f"{path} can't be read as a SQLite database: {error}.") from None
    schema = "\n".join(f"{sql};" for sql in tables.values())
    if len(schema) <= MAX_SCHEMA_CHARS:
        return f"The schema:\n{schema or '(no tables)'}"
    names = textwrap.shorten(", ".join(tables), MAX_SCHEMA_CHARS, break_on_hyphens=False)
    return f"Look up columns with `SELECT sql FROM sqlite_master WHERE name = ...`. The tables: {names}"
