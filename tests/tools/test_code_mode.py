import asyncio
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
from support.calling import attempt

from treadle import Agent, ConfigError, Limits, Tool, tool
from treadle.testing import ScriptedModel, call
from treadle.tools import CodeMode


@dataclass
class Record:
    id: int
    cents: int


@tool(effect="read")
def fetch(id: int, scale: int = 1) -> Record:
    """Fetch a record.

    Args:
        id: Its number.
    """
    if id < 0:
        raise KeyError(id)
    return Record(id, id * scale)


def run(code, tools=(fetch,), **options):
    return attempt(CodeMode(tools, **options), "run_code", code=code)


def test_only_what_is_printed_and_the_last_expression_come_back():
    code = "print('adding')\n{'total': sum([fetch(n, scale='2')['cents'] for n in range(50)])}"
    assert run(code).result == 'adding\n{"total":2450}'


def test_the_tools_are_described_as_python_functions():
    (run_code,) = CodeMode([fetch])
    signature = "def fetch(id: int, scale: int = 1) -> {'id': int, 'cents': int}:"
    assert f'{signature}\n    """Fetch a record.\n    id: Its number."""' in run_code.description


def test_names_that_python_cannot_call_get_ones_that_it_can():
    schema = {"properties": {"from": {"type": "string"}}}
    declarations = [{"name": name, "parameters": schema} for name in ("a.b", "a-b", "sum", "import")]
    tools = Tool.routed(declarations, lambda name, arguments: name + arguments.get("from", ""), effect="read")
    code = "[a_b(**{'from': '!'}), a_b_2(), sum_(), import_(), sum([1])]"
    assert run(code, tools).result == '["a-b!","a.b","sum","import",1]'


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("fetch(True)", "`id` must be an integer"),
        ("fetch(1, 2, 3)", "3 positional"),
        ("fetch(1, id=2)", "both by position and by name"),
        ("print('so far')\nfetch(-1)", "KeyError: -1\n\nPrinted before that:\nso far"),
        ("def (", "SyntaxError"),
        ("x = 1\n1 / 0", "line 2"),
        ("[0] * 10**9", "MemoryError"),
    ],
)
def test_a_failed_program_tells_the_model_why(code, shown):
    record = run(code)
    assert record.outcome == "error" and shown in record.result


def test_a_program_can_catch_a_failed_call():
    assert (
        run("try:\n    fetch(-1)\nexcept RuntimeError as error:\n    print(error)").result == "KeyError: -1"
    )


def test_a_program_may_sleep():
    code = "import asyncio, time\nstart = time.time()\ntime.sleep(0.02)\nasyncio.run(asyncio.sleep(0.02))\n"
    assert run(code + "time.time() - start > 0.03").result == "true"


def test_a_program_sees_no_files_and_no_environment(tmp_path, monkeypatch):
    (tmp_path / "note").write_text("private")
    monkeypatch.setenv("NOTE", "private")
    for code in (f"open({str(tmp_path / 'note')!r}).read()", "import os\nos.getenv('NOTE')"):
        record = run(code)
        assert record.outcome == "error" and "private" not in record.result.replace(str(tmp_path), "")


@pytest.mark.parametrize("code", ["while True: pass", "import time\nwhile True: time.sleep(0.2)", "wait()"])
def test_a_program_stops_at_its_time_limit(code):
    @tool(effect="read")
    async def wait():
        await asyncio.sleep(600)

    record = run(code, [wait], timeout=0.3)
    assert record.outcome == "error" and "TimeoutError" in record.result
    assert_no_program_runs()


def assert_no_program_runs():
    for thread in threading.enumerate():
        if thread.name == "treadle-wait":
            thread.join(20)
            assert not thread.is_alive()


@pytest.mark.parametrize("rest", ["pass", "ping()", "time.sleep(500)"])
async def test_a_cancelled_program_stops(rest):
    started = asyncio.Event()

    @tool(effect="read")
    async def ping():
        started.set()

    model = ScriptedModel([call("run_code", code=f"import time\nping()\nwhile True: {rest}")])
    task = asyncio.create_task(Agent(model, tools=[CodeMode([ping], timeout=600)]).run("Go."))
    await started.wait()
    await asyncio.sleep(0.02)
    task.cancel()
    await asyncio.wait([task])
    assert_no_program_runs()


@pytest.mark.parametrize(("limit", "finished"), [(10, False), (None, True)])
def test_inner_calls_count_against_the_limit_of_the_run_and_no_other(limit, finished):
    pings = []

    @tool(effect="read")
    async def ping():
        pings.append(1)

    model = ScriptedModel([call("run_code", code="for _ in range(1100): ping()"), "Done."])
    Agent(model, tools=[CodeMode([ping], timeout=60)], limits=Limits(calls=limit)).run_sync("Go.")
    assert len(pings) == 1100 if finished else 0 < len(pings) <= limit


@pytest.mark.parametrize("options", [{"effect": "write"}, {"effect": "idempotent"}, {"final": True}])
def test_only_plain_reads_are_taken(options):
    with pytest.raises(ConfigError, match="fetch"):
        CodeMode([tool(fetch, **options)])


def test_a_sub_agent_is_not_taken():
    helper = Agent(ScriptedModel([]), tools=[fetch]).as_tool("helper", "Helps.")
    with pytest.raises(ConfigError, match="sub-agent"):
        CodeMode([helper])


def test_a_child_forked_after_a_program_ran_is_told_why_and_harms_no_parent():
    script = """if True:
        import os
        from treadle import Agent
        from treadle.testing import ScriptedModel, call
        from treadle.tools import CodeMode, now

        def run():
            model = ScriptedModel([call("run_code", code="6 * 7"), "Done."])
            print(Agent(model, tools=[CodeMode([now])]).run_sync("Go.").calls[0].result, flush=True)

        run()
        if os.fork() == 0:
            run()
            os._exit(0)
        os.wait()
        run()
    """
    before, child, after = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert before == after == "42" and "forked" in child
