"""MCP over stdio, against a server that misbehaves on request."""

import asyncio
import base64
import gc
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mcp_servers import unruly
from support.real_tools import agent_for, eventually, processes_with, results_sent, use

from treadle import Agent, ConfigError, Limits
from treadle.testing import ScriptedModel, call
from treadle.tools import MCP

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "calls.log"


@pytest.fixture
def start(log):
    started = []

    def start(*mode, **options):
        started.append(MCP.stdio(sys.executable, unruly.__file__, log, *mode, **options))
        return started[-1]

    yield start
    for each in started:
        each.close()
    assert eventually(lambda: not processes_with(log))


def text(value):
    return {"type": "text", "text": value}


def test_all_pages_are_listed_and_every_tool_needs_approval(start, log):
    server = start()
    assert {each.name: each.effect for each in server} == dict.fromkeys(unruly.NAMES, "destructive")
    assert Agent(ScriptedModel([call("echo")]), tools=[server]).run_sync("Go.").status == "paused"
    assert not log.exists()


def test_a_trusted_servers_hints_set_the_effects(start):
    effects = {each.name: each.effect for each in start(trust=True, only=[*unruly.HINTS, "pid"])}
    assert list(effects.values()) == ["read", "write", "idempotent", "destructive", "destructive"]


def test_only_with_a_misspelt_name_is_an_error(start):
    with pytest.raises(ConfigError, match=r"\['ecko'\].*'echo'"):
        list(start(only=["ecko"]))


def test_a_tool_with_a_faulty_schema_is_left_out_with_a_warning(start, caplog):
    assert [each.name for each in start("bad-schema")] == unruly.NAMES[1:]
    assert "strnig" in caplog.text


def test_names_that_differ_only_in_illegal_characters_each_reach_their_tool(start, log):
    agent_for(start(), [call("docs_find"), call("docs_find_2")]).run_sync("Go.")
    assert log.read_text().split() == ["docs_find", "docs.find"]


def test_clashing_names_get_their_servers_prefix(start):
    def echo() -> str:
        return "ours"

    tools = [echo, start(name="a", only=["echo", "pid"]), start(name="b", only=["pid"])]
    calls = (
        agent_for(tools, [call(name) for name in ("echo", "a_echo", "a_pid", "b_pid")]).run_sync("Go.").calls
    )
    assert [each.result for each in calls[:2]] == ["ours", '["echo", {}]']
    assert int(calls[2].result) != int(calls[3].result)


def test_two_unnamed_copies_of_a_server_go_together(start):
    assert use([start(), start("copy", only=["pid"])], "echo").outcome == "ok"


@pytest.mark.parametrize(
    "options", [{"trust": True}, {"timeout": 60}, {"only": ["pid"]}, {"env": {"A": "1"}}]
)
def test_copies_that_differ_in_any_setting_are_both_reached(start, options):
    model, tools = ScriptedModel(["Done."]), [start(), start(**options)]
    Agent(model, tools=tools).run_sync("Go.")
    names = [each.name for each in model.requests[0].tools if each.name.endswith("_pid")]
    calls = agent_for(tools, [call(name) for name in names]).run_sync("Go.").calls
    assert len({int(each.result) for each in calls}) == 2


def test_a_server_that_is_given_twice_is_offered_once(start):
    first = start()
    assert use([first, start()], "pid").result == use(first, "pid").result


def test_a_slip_in_how_a_server_is_started_names_its_cause(start, tmp_path):
    with pytest.raises(ConfigError, match="word by word"):
        MCP.stdio("uvx", ["mcp-server-git"])
    with pytest.raises(ConfigError, match=r"`cwd`.*is not a folder"):
        list(start(cwd=tmp_path / "absent"))


@pytest.mark.parametrize(
    ("reply", "outcome", "result"),
    [
        ({"content": [text("a"), text("b")]}, "ok", "a\nb"),
        ({"content": [text("No such row")], "isError": True}, "error", "No such row"),
        ({"content": [], "structuredContent": {"n": 1}}, "ok", '{"n": 1}'),
        ({"content": [text('{"n":1}')], "structuredContent": {"n": 1}}, "ok", '{"n":1}'),
        ({"content": [text("hi")], "structuredContent": {"result": "hi"}}, "ok", "hi"),
        ({"content": [text("Found it")], "structuredContent": {"n": 1}}, "ok", 'Found it\n{"n": 1}'),
        ({"content": [text("cut \ud83d")]}, "ok", "cut \ufffd"),
        (
            {"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "c"}}]},
            "ok",
            "[resource a:b]\nc",
        ),
        (
            {"content": [{"type": "image", "data": "PHN2Zz4=", "mimeType": "image/svg+xml"}]},
            "ok",
            "[image/svg+xml content, which can't be shown]",
        ),
    ],
)
def test_results(start, reply, outcome, result):
    done = use(start(), "reply", json=json.dumps(reply))
    assert (done.outcome, done.result) == (outcome, result)


def test_a_picture_reaches_the_model(start):
    picture = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/jpeg"}
    (result,) = results_sent(start(), call("reply", json=json.dumps({"content": [text("Look"), picture]})))
    assert "Look" in result.text
    assert [(image.data, image.media_type) for image in result.images] == [(PNG, "image/png")]


def test_the_servers_own_error_is_a_plain_failure_and_it_keeps_running(start):
    first, refused, last = agent_for(start(), call("pid"), call("refuse"), call("pid")).run_sync("Go.").calls
    assert (refused.outcome, "Not today" in refused.result, first.result) == ("error", True, last.result)


def test_a_server_gets_its_env_and_none_of_our_secrets(start, monkeypatch):
    monkeypatch.setenv("TEST_API_KEY", "hunter2")
    seen = json.loads(use(start(env={"GIVEN": "é"}), "env").result)
    assert (seen["GIVEN"], seen["PATH"], "TEST_API_KEY" in seen) == ("é", os.environ["PATH"], False)


def test_stray_output_does_no_harm_and_stays_off_the_terminal(start, capfd):
    assert use(start(), "print", text='\xff log\n{"a": 1}\n[\n\n', times=3).outcome == "ok"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("mode", "cause"),
    [("exit", "status 1.*no licence key"), ("mute", "timed out after 2 s"), ("endless", "no end")],
)
def test_a_server_that_fails_to_start_is_named_with_the_cause(start, log, mode, cause):
    with pytest.raises(ConfigError, match=f"(?s)unruly.py.*{cause}"):
        list(start(mode, timeout=2))
    assert not processes_with(log)


def test_a_server_that_has_dropped_the_handshake_works(start):
    assert use(start("modern"), "echo").result == '["echo", {}]'


def test_a_missing_program_is_named():
    with pytest.raises(ConfigError, match="'no-such-program' was not found"):
        list(MCP.stdio("no-such-program"))


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("die", {}, "status 3. Its last output:\nStarting up\nout of  [31mcheese"),
        ("freeze", {}, "timed out after 2 s"),
        ("print", {"text": "no line end ", "times": 1}, "timed out after 2 s"),
        ("print", {"text": "junk\n", "repeat": 1000, "times": 10**9}, "not MCP"),
        ("print", {"text": "x", "repeat": 2**20, "times": 10**9}, "over 64 MB"),
        ("reply", {"json": '{"content": 7}'}, "content"),
    ],
    ids=["dies", "hangs", "garbles its reply", "floods", "endless line", "wrong shape"],
)
def test_a_lost_write_is_unknown_and_not_sent_again_and_the_server_restarts(
    start, log, name, arguments, cause
):
    server = start(timeout=2 if "timed out" in cause else 60)
    run = agent_for(server, call("pid"), call(name, **arguments), call("pid"), call(name)).run_sync("Go.")
    before, lost, after = run.calls[:3]
    assert (lost.outcome, cause in lost.result, "unruly.py" in lost.result) == ("unknown", True, True), lost
    assert processes_with(log) == [int(after.result)] != [int(before.result)]
    assert (run.status, run.pending[0].reason) == ("paused", "unknown")
    assert log.read_text().split() == ["pid", name, "pid"]


def test_a_death_is_noticed_although_a_child_holds_the_pipes(start, log):
    assert "status 3" in use(start("stubborn"), "die").result
    assert eventually(lambda: not processes_with(log))


def test_a_server_that_died_between_calls_is_restarted_unnoticed(start, log):
    server = start()
    pid = int(use(server, "pid").result)
    os.kill(pid, signal.SIGKILL)
    assert eventually(lambda: not Path(f"/proc/{pid}").exists())
    list(start("other"))  # time for the news to arrive
    assert use(server, "echo").outcome == "ok"


def test_a_call_whose_server_cannot_restart_is_a_plain_failure(tmp_path, log):
    script = tmp_path / "server.py"
    script.write_text(Path(unruly.__file__).read_text())
    with MCP.stdio(sys.executable, script, log) as server:
        use(server, "die")
        script.unlink()
        done = use(server, "append")
    assert (done.outcome, "did not start" in done.result) == ("error", True)


@pytest.mark.parametrize(("name", "restarted"), [("freeze", True), ("sleep", False)])
def test_after_the_run_gives_a_call_up_only_a_stuck_server_is_restarted(start, name, restarted):
    server = start()
    before = use(server, "pid").result
    run = agent_for(server, call(name, seconds=60), limits=Limits(tool_seconds=0.3)).run_sync("Go.")
    assert run.calls[0].outcome == "unknown"
    assert (int(use(server, "pid").result) != int(before)) == restarted


async def test_one_runs_timeout_lets_anothers_call_finish(start):
    (sleep,) = await asyncio.to_thread(list, start(timeout=3, only=["sleep"]))

    async def later():
        await asyncio.sleep(2)
        return await sleep(seconds=1.3)

    slow, other = await asyncio.gather(sleep(seconds=60), later(), return_exceptions=True)
    assert "timed out" in str(slow)
    assert other == '["sleep", {"seconds": 1.3}]'


def test_one_server_serves_many_threads_and_event_loops(start):
    server = start()
    with ThreadPoolExecutor(8) as pool:
        runs = pool.map(lambda _: asyncio.run(agent_for(server, call("pid")).run("Go.")), range(16))
        assert len({int(run.calls[0].result) for run in runs}) == 1


async def test_leaving_the_block_stops_even_a_stubborn_server_and_its_children(start, log):
    async with start("stubborn") as server:
        await agent_for(server, call("echo")).run("Go.")
        assert len(processes_with(log)) == 2
    assert eventually(lambda: not processes_with(log))


def test_a_closed_server_starts_again_when_called(start, log):
    with start() as server:
        use(server, "echo")
    assert not processes_with(log)
    assert use(server, "echo").outcome == "ok"


def test_a_server_that_nothing_refers_to_is_stopped(log):
    assert use(MCP.stdio(sys.executable, unruly.__file__, log), "echo").outcome == "ok"
    assert eventually(lambda: gc.collect() is not None and not processes_with(log))


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"], ids=["exit", "killed"])
def test_no_process_outlives_ours(log, ending):
    code = (
        "import os, sys; from treadle.tools import MCP; "
        f"tools = list(MCP.stdio(sys.executable, *sys.argv[1:])); print(len(tools), flush=True); {ending}"
    )
    ours = subprocess.run([sys.executable, "-c", code, unruly.__file__, log, "stubborn"], capture_output=True)
    assert (int(ours.stdout), ours.stderr) == (len(unruly.NAMES), b"")
    assert eventually(lambda: not processes_with(log))
