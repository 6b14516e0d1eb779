"""Four servers that others wrote, through whole runs on every protocol."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest
from support.needs import require
from support.real_tools import approve_all, git, results_sent
from support.server import PROTOCOLS, Server, call

from treadle import Agent, testing
from treadle.tools import MCP

NODE_PROGRAMS = Path(__file__).parents[1] / "mcp_servers/node_modules/.bin"


def node_server(name, *args):
    program = NODE_PROGRAMS / f"mcp-server-{name}"
    require(
        shutil.which("node") and program.exists(), "needs Node.js and `npm ci --prefix tests/mcp_servers`"
    )
    return MCP.stdio(program, *args)


@pytest.fixture(scope="module", params=["everything", "filesystem", "git", "time"])
def case(request, tmp_path_factory):
    """A server, a call to it, and a part of the right result."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "notes.txt").write_text("café")
    git(folder, "init")
    if request.param == "everything":
        server, asked, expected = node_server("everything"), call("get-sum", a=20, b=22), "42"
    elif request.param == "filesystem":
        server = node_server("filesystem", folder)
        asked, expected = call("read_text_file", path=str(folder / "notes.txt")), "café"
    elif request.param == "git":
        server = MCP.stdio(sys.executable, "-m", "mcp_server_git")
        asked, expected = call("git_status", repo_path=str(folder)), "notes.txt"
    else:
        server = MCP.stdio(sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC")
        asked = call("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
        expected = "T21:00"
    with server:
        yield server, asked, expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_tool_is_accepted_and_a_call_goes_through_sync_and_async(case, protocol, caplog):
    tools, asked, expected = case
    with Server([asked, "Done."] * 2) as vendor:
        agent = Agent(vendor.model(protocol), tools=[tools], approve=approve_all)
        runs = [agent.run_sync("Go."), asyncio.run(agent.run("Go."))]
    assert [(run.text, run.calls[0].outcome) for run in runs] == [("Done.", "ok")] * 2
    assert [expected in request.results[0] for request in vendor.requests[1::2]] == [True, True]
    assert list(vendor.requests[0].tools) == [each.name for each in tools]
    assert "left out" not in caplog.text


def test_pictures_and_structured_results_of_a_real_server():
    calls = [testing.call("get-tiny-image"), testing.call("get-structured-content", location="Chicago")]
    with node_server("everything") as server:
        picture, weather = results_sent(server, calls)
    assert [image.media_type for image in picture.images] == ["image/png"]
    assert weather.text.count("temperature") == 1
