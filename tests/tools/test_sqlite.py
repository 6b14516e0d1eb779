import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support.needs import require
from support.real_tools import eventually, processes_with, use

from treadle import ConfigError
from treadle.tools import SQLite

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def create(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


@pytest.fixture
def path(tmp_path):
    return create(
        tmp_path / "shop #1?é.db",
        """CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT, photo BLOB);
        INSERT INTO orders VALUES (1, 'café', x'00ff'), (2, NULL, zeroblob(5000));
        CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('late delivery');""",
    )


def test_the_tool_is_a_read_with_the_schema_in_its_description(path):
    (query,) = SQLite(path)
    assert (query.name, query.effect) == ("query", "read")
    assert "CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT, photo BLOB);" in query.description


@pytest.mark.parametrize(
    ("sql", "last_lines"),
    [
        (
            "SELECT * FROM orders;",
            '["id", "item", "photo"]\n[1, "café", "x\'00ff\'"]\n[2, null, "[a blob of 5,000 bytes]"]',
        ),
        ("SELECT id FROM orders WHERE 0", '["id"]\n[No rows.]'),
        ("SELECT body FROM notes WHERE notes MATCH 'late'", '["late delivery"]'),
        ("SELECT value FROM json_each('[7]')", "[7]"),
        ("SELECT CAST(x'41ff' AS TEXT)", '["A\ufffd"]'),
        ("PRAGMA journal_mode", '["delete"]'),
        ("PRAGMA table_info(orders)", '[2, "photo", "BLOB", 0, null, 0]'),
        ("SELECT count(*) FROM pragma_table_info('orders')", "[3]"),
    ],
)
def test_queries_are_answered(path, sql, last_lines):
    assert use(SQLite(path), "query", sql=sql).result.endswith(last_lines)


@pytest.mark.parametrize(
    "sql",
    [
        *("DELETE FROM orders", "WITH x AS (SELECT 1) UPDATE orders SET item = 'x' RETURNING id"),
        *(
            "DROP TABLE orders",
            "CREATE TEMP TABLE t (a)",
            "SELECT 1; DELETE FROM orders",
            "REINDEX",
            "ANALYZE",
        ),
        *("ATTACH '{other}' AS o", "VACUUM INTO '{other}'", "VACUUM", "BEGIN EXCLUSIVE", ""),
        *("PRAGMA user_version = 7", "PRAGMA journal_mode = WAL", "PRAGMA query_only(0)", "PRAGMA optimize"),
        *("SELECT load_extension('{other}')", "INSERT INTO notes(notes) VALUES ('rebuild')", "SELECT '\0'"),
    ],
)
def test_nothing_can_be_changed_or_created(path, sql):
    before = path.read_bytes()
    done = use(SQLite(path), "query", sql=sql.format(other=path.parent / "other.db"))
    assert (done.outcome, done.result[:17]) == ("error", "The query failed:")
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_rows_are_capped_and_the_model_is_told(path):
    lines = use(SQLite(path, max_rows=3), "query", sql=f"{ENDLESS} SELECT i FROM n").result.splitlines()
    assert lines[1:4] == ["[1]", "[2]", "[3]"]
    assert lines[4].startswith("[Only the first 3 rows")


@pytest.mark.parametrize(
    "sql",
    [
        f"{ENDLESS} SELECT count(*) FROM n",
        "SELECT instr(printf('%.*c', 20000000, 'a'), printf('%.*c', 10000000, 'a') || 'b')",
    ],
    ids=["many steps", "one slow step"],
)
def test_time_is_capped(path, sql):
    assert "timed out after 0.5 s" in use(SQLite(path, timeout=0.5), "query", sql=sql).result


def test_memory_is_capped(path):
    assert "over 256 MB" in use(SQLite(path), "query", sql="SELECT randomblob(500000000)").result


def readers(parent):
    found = [Path(f"/proc/{pid}") for pid in processes_with("_sqlite_reader.py")]
    return {int(each.name) for each in found if f"PPid:\t{parent}\n" in (each / "status").read_text()}


def test_queries_share_a_process_and_the_caps_hold_for_each(path):
    (query,), hasty = SQLite(path, timeout=1e12), SQLite(path, timeout=0.3)
    use(hasty, "query", sql="SELECT 1")
    before = readers(os.getpid())
    assert not eventually(lambda: readers(os.getpid()) != before, 0.5)  # an idle one outlives its timer
    for _ in range(2):
        assert "over 256 MB" in use(query, "query", sql="SELECT randomblob(500000000)").result
        assert query("SELECT length(randomblob(150000000)) AS n") == '["n"]\n[150000000]'
    assert readers(os.getpid()) == before != set()
    assert "timed out" in use(hasty, "query", sql=f"{ENDLESS} SELECT count(*) FROM n").result
    assert len(readers(os.getpid())) == len(before) - 1
    assert query("SELECT 1").endswith("[1]")


def test_no_lock_is_kept_between_queries_and_changes_are_seen(path):
    (query,) = SQLite(path, max_rows=1)
    assert "Only the first 1" in query("SELECT o.id FROM orders o, orders, orders")
    create(path, "PRAGMA busy_timeout = 0; CREATE TABLE later (a); INSERT INTO later VALUES (7)")
    assert query("SELECT a FROM later") == '["a"]\n[7]'


def test_queries_at_once_get_their_own_answers(path):
    (query,) = SQLite(path)
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(query, [f"SELECT {n} AS n" for n in range(60)]))
    assert answers == [f'["n"]\n[{n}]' for n in range(60)]
    assert len(readers(os.getpid())) <= 4


def test_an_idle_process_that_was_killed_is_replaced(path):
    (query,) = SQLite(path)
    query("SELECT 1")
    for pid in readers(os.getpid()):
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert query("SELECT 2").endswith("[2]")


def test_a_fork_gets_a_process_of_its_own_and_none_outlives_its_parent(path):
    require(sys.platform == "linux", "needs Linux, for /proc")
    code = (
        "import os, sys; from treadle.tools import SQLite; (query,) = SQLite(sys.argv[1]); query('SELECT 1');"
        "os.fork(); query('SELECT 2'); os.write(1, b'%d\\n' % os.getpid()); sys.stdin.read(); os._exit(0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as parent:
        (first,), (second,) = (readers(int(parent.stdout.readline())) for _ in range(2))
    assert eventually(lambda: not {first, second} & set(processes_with("_sqlite_reader.py")))


def test_a_live_database_is_read_as_last_committed(tmp_path):
    with closing(sqlite3.connect(tmp_path / "live.db")) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (a); INSERT INTO t VALUES (1)")
        writer.execute("INSERT INTO t VALUES (2)")
        assert use(SQLite(tmp_path / "live.db"), "query", sql="SELECT a FROM t").result == '["a"]\n[1]'


def test_a_huge_schema_is_given_as_names(tmp_path):
    columns = ", ".join(f"column_{number} TEXT" for number in range(50))
    script = "".join(f"CREATE TABLE t{number} ({columns});" for number in range(30))
    (query,) = SQLite(create(tmp_path / "big.db", f"BEGIN; {script} COMMIT"))
    assert query.description.endswith("t28, t29")


def test_two_databases_go_together(path, tmp_path):
    other = create(tmp_path / "hr.db", "CREATE TABLE staff (name)")
    assert use([SQLite(path), SQLite(other)], "hr_query", sql="SELECT * FROM staff").outcome == "ok"


def test_a_missing_or_foreign_file_is_an_error_and_none_is_created(tmp_path):
    with pytest.raises(ConfigError, match="no database at"):
        SQLite(tmp_path / "a.db")
    assert not os.listdir(tmp_path)
    (tmp_path / "a.db").write_text("id,item\n1,tea\n")
    with pytest.raises(ConfigError, match="not a database"):
        SQLite(tmp_path / "a.db")
