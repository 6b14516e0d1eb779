"""Answers one query from a read-only database. It runs as a script, on the standard library alone.

One SQL function call can run for hours, and one row can fill the memory, where no interrupt is looked
at. So a query gets a process of its own, which can be capped and killed.
"""

from __future__ import annotations

import faulthandler
import json
import sqlite3
import sys

MAX_MEMORY_BYTES = 256 * 2**20
MAX_VALUE_CHARS = 10_000
MAX_RESULT_CHARS = 1_000_000

_ACTIONS = {
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE),
    # Full-text and R-tree tables prepare these when they are merely opened. Running one fails all the same.
    *(sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE),
}
_DENIED_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_LOOKUP_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo"),
    *("foreign_key_list", "foreign_key_check", "integrity_check", "quick_check"),
}
_VALUE_PRAGMAS = {"data_version", "user_version", "schema_version", "encoding", "page_count", "page_size"}


def connect(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{uri}?mode=ro", uri=True, isolation_level=None)
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.execute("PRAGMA query_only = ON")
    connection.set_authorizer(_authorize)  # mode=ro alone lets ATTACH and VACUUM INTO create files
    return connection


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        name = (first or "").lower()
        allowed = name in _LOOKUP_PRAGMAS or (name in _VALUE_PRAGMAS and second is None)
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = second not in _DENIED_FUNCTIONS
    else:
        allowed = action in _ACTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def answer(uri: str, sql: str, max_rows: int) -> str:
    """The names of the columns and then the rows, as one JSON array a line."""
    cursor = connect(uri).execute(sql)
    if cursor.description is None:
        raise sqlite3.ProgrammingError("that is no query")
    lines = [json.dumps([column[0] for column in cursor.description], ensure_ascii=False)]
    room = MAX_RESULT_CHARS
    for count, row in enumerate(cursor):
        if count >= max_rows or room < 0:
            lines.append(f"[Only the first {count} rows are shown. Aggregate, filter, or page with OFFSET.]")
            break
        lines.append(json.dumps([_shown(value) for value in row], ensure_ascii=False))
        room -= len(lines[-1])
    return "\n".join(lines if len(lines) > 1 else [*lines, "[No rows.]"])


def _shown(value: object) -> object:
    if isinstance(value, bytes):
        return f"x'{value.hex()}'" if len(value) <= 64 else f"[a blob of {len(value):,} bytes]"
    if isinstance(value, str) and len(value) > MAX_VALUE_CHARS:
        return f"{value[:MAX_VALUE_CHARS]}[cut: {len(value):,} characters in all]"
    return value


def main() -> None:
    uri, sql, max_rows, timeout_s = json.load(sys.stdin)
    faulthandler.dump_traceback_later(timeout_s + 1, exit=True)  # in case our parent has died
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY_BYTES}")  # for the process
    try:
        reply = {"text": answer(uri, sql, max_rows)}
    except MemoryError:
        reply = {"error": f"it needs over {MAX_MEMORY_BYTES >> 20} MB of memory"}
    except (sqlite3.Error, ValueError) as error:
        reply = {"error": str(error)}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
