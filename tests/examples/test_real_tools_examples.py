"""The coding agent and the database example, run as scripts against a scripted model server."""

import json
import sqlite3
from contextlib import closing

from support.examples import run
from support.real_tools import require_sandbox
from support.server import Server, call


def test_the_coding_agent_fixes_a_bug_and_does_only_what_is_approved(tmp_path):
    require_sandbox()
    (tmp_path / "maths.py").write_text("def add(a, b):\n    return a - b\n")
    (tmp_path / "check.py").write_text("from maths import add\nassert add(1, 2) == 3\nprint('passed')\n")
    check = call("shell", command="python3 -B check.py")
    edit = call("edit_file", path="maths.py", old_text="a - b", new_text="a + b")
    with Server([check, call("shell", command="rm check.py"), edit, check, "Fixed."]) as vendor:
        answer = run(vendor, "coding_agent.py", "Fix it", "--workspace", tmp_path, typed="y\nn\ny\ny\n")
    failed, denied, _, passed = vendor.requests[-1].results
    assert "AssertionError" in failed and "said no" in denied
    assert (passed, answer) == ("passed\n", "Fixed.\n")


def test_the_database_example_shows_the_queries_behind_its_answer(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript("CREATE TABLE orders (cents); INSERT INTO orders VALUES (40), (2)")
    total = "SELECT sum(cents) FROM orders"
    script = [call("query", sql="DELETE FROM orders"), call("query", sql=total)]
    with Server([*script, lambda seen: seen.results[-1].splitlines()[-1]]) as vendor:
        printed = run(vendor, "ask_database.py", tmp_path / "shop.db", "How much did we sell?")
    assert json.loads(printed) == {"answer": "[42]", "queries": [total]}
