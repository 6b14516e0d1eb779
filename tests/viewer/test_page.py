import re
import stat
from html.parser import HTMLParser

import pytest
from support.browser import CHROMIUM, MISSING, open_page
from support.needs import require
from support.server import Call, Fail, Say, Server

from treadle import Agent, Deny, Image, Limits, Settle, tool
from treadle.testing import ScriptedModel, call

PNG = b"\x89PNG\r\n\x1a\n"


class Document(HTMLParser):
    """The elements of a page, each with the names of its attributes, and its text."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        if attrs != [("class", "tick")]:  # How many of these there are depends on how long the run took.
            self.elements.append((tag, *(name for name, _ in attrs)))

    def handle_data(self, data):
        self.text += data


def in_browser(path):
    require(CHROMIUM, MISSING)
    done = open_page(path, "--dump-dom", "--enable-logging=stderr")
    return Document(done.stdout), [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


FIELDS = (
    *("run", "model", "prompt", "instructions", "retry", "reply", "id", "unknown", "key", "value", "tool"),
    *("result", "cut", "failure", "denial", "settled", "agent", "task", "role", "report", "type", "answer"),
)


def page_with(text, treadle, journal, path):
    """Draw a run in which every field that a user, a model, a vendor or a tool fills holds `text`."""
    the = {field: f"{field}:{text}" for field in FIELDS}

    def echo(**arguments):
        return [the["result"], Image(PNG), Image(b"<svg/>", the["type"])]

    def long() -> str:
        return "x" * 3000 + the["cut"] + "x" * 3000

    def fail() -> str:
        raise ValueError(the["failure"])

    calls = [
        Call("echo", {the["key"]: the["value"]}, the["id"]),
        *(Call(name) for name in (the["unknown"], "long", "fail", the["tool"], the["tool"])),
        Call(the["agent"], {"prompt": the["task"]}),
    ]
    helper = Agent(ScriptedModel([the["report"]]), instructions=the["role"])
    tools = [echo, long, fail, tool(fail, name=the["tool"], effect="destructive")]
    with Server([Fail(500, the["retry"]), Say(the["reply"], calls), the["answer"]], strict=False) as server:
        agent = Agent(
            server.model(name=the["model"]),
            tools=[*tools, helper.as_tool(the["agent"], "Helps.")],
            instructions=the["instructions"],
            limits=Limits(result_chars=2000),
            journal=journal,
        )
        first, second = agent.run_sync([the["prompt"], Image(PNG)], run_id=the["run"]).pending
        assert treadle("show", the["run"], "--html", path.with_suffix(".paused.html")).status == 0
        agent.resume_sync(the["run"], {first.id: Deny(the["denial"]), second.id: Settle(the["settled"])})
    assert treadle("show", the["run"], "--html", path).status == 0
    return path


def test_markup_in_any_field_stays_text_in_a_browser(treadle, journal, tmp_path):
    markup = (
        "</title></style></pre>'><script>console.log(1)</script><img src=x onerror=console.log(2)>&lt;<!--"
    )
    hostile = page_with(markup + '" onclick="x', treadle, journal, tmp_path / "hostile.html")
    plain = page_with("plain", treadle, journal, tmp_path / "plain.html")
    shown, console = in_browser(hostile)
    assert console == []  # Nothing ran, and the policy had nothing to block, our own style included.
    assert shown.elements == Document(plain.read_text()).elements
    assert [field for field in FIELDS if f"{field}:{markup}" not in shown.text] == []
    paused = (Document(page.with_suffix(".paused.html").read_text()) for page in (hostile, plain))
    assert next(paused).elements == next(paused).elements


@pytest.fixture
def page(treadle, journal, tmp_path):
    Agent(ScriptedModel(["Left \u202e right \x00 end"]), journal=journal).run_sync("Hi", run_id="r")
    assert treadle("show", "r", "--html", tmp_path / "run.html").out == ""
    return tmp_path / "run.html"


def test_the_policy_stops_scripts_and_loads_even_if_markup_got_in(page, tmp_path):
    (tmp_path / "extra.css").write_text("")
    extra = "<script>document.body.append('SCRIPT' + 'RAN')</script><link rel=stylesheet href=extra.css>"
    page.write_text(page.read_text().replace("</body>", f"{extra}</body>"))
    shown, console = in_browser(page)
    assert "SCRIPTRAN" not in shown.text
    assert sum("Content Security Policy" in line for line in console) == 2


def test_the_page_refers_to_nothing_outside_itself(page):
    assert not re.search(r"https?:|url\(|@import|href=|src=|<script", page.read_text())


def test_characters_that_would_hide_or_reorder_text_are_spelt_out(page):
    assert r"Left \u202e right \u0000 end" in Document(page.read_text()).text


def test_the_page_is_private_also_where_it_replaces_a_file(page, treadle):
    first = page.read_bytes()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    page.write_text("old" * len(first))
    page.chmod(0o644)
    treadle("show", "r", "--html", page)
    assert (stat.S_IMODE(page.stat().st_mode), page.read_bytes()) == (0o600, first)


def test_the_page_never_replaces_a_journal(page, treadle, journal):
    done = treadle("show", "r", "--html", journal)
    assert done.status == 2 and "is a database" in done.err
    assert treadle("show", "r").status == 0


def test_a_folder_that_is_missing_is_named(page, treadle, tmp_path):
    done = treadle("show", "r", "--html", tmp_path / "nowhere" / "run.html")
    assert done.status == 2 and "nowhere" in done.err


def test_a_run_with_no_steps_has_a_page_that_shows_no_answer(treadle, journal, tmp_path):
    Agent(ScriptedModel([]), limits=Limits(steps=0), journal=journal).run_sync("Hi", run_id="r")
    treadle("show", "r", "--html", tmp_path / "run.html")
    assert "No answerlimit: steps" in Document((tmp_path / "run.html").read_text()).text


def test_a_browser_gets_every_row_of_a_thousand_steps(treadle, journal, tmp_path):
    @tool(effect="read")
    async def fetch(page: int) -> str:
        return f"page {page} of many"

    model = ScriptedModel([*(call("fetch", page=page) for page in range(999)), "Done."])
    Agent(model, tools=[fetch], limits=Limits(steps=None, calls=None), journal=journal).run_sync(
        "Go", run_id="r"
    )
    treadle("show", "r", "--html", tmp_path / "run.html")
    shown, _ = in_browser(tmp_path / "run.html")
    assert sum(element[0] == "details" for element in shown.elements) == 1999
    assert "page 998 of many" in shown.text
