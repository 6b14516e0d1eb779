import pytest
from support.cli import model_flags
from support.server import Server, call

MIXED = """
import functools
from os.path import join
from shutil import rmtree
from neighbour import borrowed, borrowed_files
from starred import *
from treadle import Tool, tool
from treadle.tools import Files, calculate

remove = rmtree
NAMES = ["a", "b"]
NOTHING = []

def plain(a: int): ...
async def waiting(): ...
def _private(): ...
class Order: ...

@functools.cache
def cached(): ...

@tool(effect="read")
def decorated(): ...

def wipe(): ...
guarded = tool(wipe, name="wipe_all", effect="destructive")

def router(name, arguments): ...
routed = Tool.routed([{"name": "weather", "parameters": {"type": "object"}}], router)
files = Files(".")
"""


def offered(cli, *places):
    with Server(["Done."]) as server:
        ran = cli("run", "Go", *model_flags(server), *(f"--tools={place}" for place in places))
    assert ran.returncode == 0, ran.stderr
    return list(server.requests[0].tools)


@pytest.mark.parametrize("place", ["mixed.py", "mixed"])
def test_a_module_offers_what_it_defines_and_no_way_round_a_tool(cli, place):
    (cli.folder / "mixed.py").write_text(MIXED)
    (cli.folder / "starred.py").write_text("from treadle import tool\n@tool\ndef star(): ...")
    (cli.folder / "neighbour.py").write_text(
        "from treadle import tool\nfrom treadle.tools import Files\n"
        "@tool\ndef borrowed(): ...\nborrowed_files = Files('.', write=True)"
    )
    assert offered(cli, place) == [
        *("plain", "waiting", "cached", "decorated", "wipe_all", "weather"),
        *("list_files", "read_file", "search_files"),
    ]


def test_a_lambda_has_its_variables_name_and_a_mixed_list_loses_no_tool(cli):
    (cli.folder / "some.py").write_text(
        "from treadle.tools import Files\ndouble = lambda n: 2 * n\nTOOLS = [double, Files('.')]"
    )
    assert offered(cli, "some.py") == ["double", "list_files", "read_file", "search_files"]


def test_a_file_in_a_package_imports_the_rest_of_it(cli):
    (package := cli.folder / "src" / "shop").mkdir(parents=True)
    (package / "__init__.py").write_text("from . import db\ndef top(): ...")
    (package / "db.py").write_text("URL = 1")
    (package / "tools.py").write_text("from .db import URL\nimport shop.db\ndef find(): ...")
    assert offered(cli, "src/shop/tools.py", "src/shop/__init__.py") == ["find", "top"]


def test_all_narrows_what_is_offered(cli):
    (cli.folder / "some.py").write_text("__all__ = ['a']\ndef a(): ...\ndef main(): ...")
    assert offered(cli, "some.py") == ["a"]


def test_files_load_whatever_they_are_called_and_however_they_are_saved(cli):
    places = ["one/tools.py", "two/tools.py", "json.py", "aiohttp.py", "my tools-2.py"]
    for number, place in enumerate(places):
        (cli.folder / place).parent.mkdir(exist_ok=True)
        (cli.folder / place).write_text(f"def f{number}():\n    'Café'\n", "utf-8-sig", newline="\r\n")
    assert offered(cli, *places, places[2]) == ["f0", "f1", "f2", "f3", "f4"]


def test_a_tool_may_use_its_modules_connection_be_isolated_or_be_final(cli):
    (cli.folder / "odd-name.py").write_text(
        "import datetime, sqlite3\nfrom treadle import tool\n_db = sqlite3.connect(':memory:')\n"
        "def ask(): return _db.execute('select 6 * 7').fetchone()[0]\n"
        "@tool(isolate=True)\ndef apart(): return 'apart'\n"
        "@tool(final=True)\ndef finish(): return {'on': datetime.date(2020, 1, 2)}\n"
    )
    with Server([call("ask"), call("apart"), call("finish")]) as server:
        result = cli.json("run", "Go", *model_flags(server), "--tools", "odd-name.py")
    assert [each["result"] for each in result["calls"][:2]] == ["42", "apart"]
    assert result["output"] == {"on": "2020-01-02"}


@pytest.mark.parametrize(
    ("source", "place", "cause"),
    [
        ("", "missing.py", "There is no file"),
        ("", "missing", "No module named 'missing'"),
        ("def book(): ...", "calendar", "by the path of its file"),
        ("from os import getcwd", "bad.py", "defines no tools"),
        ("x = 1\n1 / 0", "bad.py", "bad.py, line 2"),
        ("x = 1\ndef (", "bad.py", "bad.py, line 2"),
        ("raise SystemExit(0)", "bad.py", "SystemExit"),
    ],
)
def test_a_module_that_gives_no_tools_is_wrong_usage(cli, source, place, cause):
    for name in ("bad.py", "calendar.py"):
        (cli.folder / name).write_text(source)
    with Server() as server:
        ran = cli("run", "Go", *model_flags(server), "--tools", place)
    (line,) = ran.stderr.splitlines()
    assert ran.returncode == 2
    assert cause in line
