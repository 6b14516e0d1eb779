"""Answers queries from read-only databases. It runs as a script, on the standard library alone.

One SQL function call can run for hours, and one row can fill the memory, where no interrupt is looked
at. So queries run, one at a time, in a process that can be capped and ended. Each gets a new connection,
and so sees nothing of the one before.
"""

import faulthandler
import json
import sqlite3
import sys
from contextlib import closing

MAX_MEMORY_BYTES = 256 * 2**20
MAX_VALUE_CHARS = 10_000
MAX_RESULT_CHARS = 1_000_000
_LONGEST_TIMER_S = 2**21  # that every platform can set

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
_VALUE_PRAGMAS = {
    *("data_version", "user_version", "schema_version", "application_id"),
    *("encoding", "journal_mode", "page_count", "page_size", "freelist_count"),
}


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


def _table(cursor: sqlite3.Cursor, max_rows: int) -> str:
    """The names of the columns and then the rows, as one JSON array a line."""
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


def _reply(uri: str, sql: str, max_rows: int) -> dict[str, str]:
    try:
        with closing(connect(uri)) as connection:
            return {"text": _table(connection.execute(sql), max_rows)}
    except MemoryError:
        return {"error": f"it needs over {MAX_MEMORY_BYTES >> 20} MB of memory"}
    except (sqlite3.Error, ValueError) as error:
        return {"error": str(error)}


def main() -> None:
    """A line of JSON in, a line of JSON out, until the input ends as our parent does."""
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY_BYTES}")  # for the process
    for line in sys.stdin:
        uri, sql, max_rows, timeout_s = json.loads(line)
        # A thread in C, which ends the process whatever the query is doing, and even if our parent has died.
        faulthandler.dump_traceback_later(min(timeout_s, _LONGEST_TIMER_S), exit=True)
        reply = _reply(uri, sql, max_rows)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
