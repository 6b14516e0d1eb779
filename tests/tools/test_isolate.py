"""Tools that run in a child process."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time

import pytest
from support.calling import attempt
from support.server import Call, Server

from treadle import Agent, ConfigError, Context, Image, tool
from treadle.testing import ScriptedModel, call

MODULE = """
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING
lazy import xml.dom.minidom
lazy from operator import mul
lazy from not_installed import unused
from treadle import Agent, tool
from treadle.testing import ScriptedModel, call

if TYPE_CHECKING:
    from numbers import Number

@dataclass
class Point:
    x: int

@dataclass
class Factor:
    value: Number

def double(n: Number, factor: Factor = Factor(2)) -> Number:
    assert xml.dom.minidom.parseString("<a/>")
    return mul(factor.value, n)

@tool(isolate=True, final=True)
def stretch(point: Point, parent: int) -> Point:
    print("noise")
    assert os.getpid() != parent
    return Point(double(point.x))

def main():
    model = ScriptedModel([call("stretch", point={"x": 2}, parent=os.getpid())])
    print(Agent(model, tools=[stretch]).run_sync("Go.").output)
"""
BY_PATH = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("loaded", "mine.py")
module = sys.modules["loaded"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
module.main()
"""
HOLD = "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1]))).recv(1)"


class Counter:
    n = 1

    @tool(isolate=True)
    def bump(self, by: int):
        self.n += by
        return self.n


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (MODULE + "main()", ["mine.py"]),
        (MODULE, ["-c", BY_PATH]),
        (MODULE, ["-c", "import runpy; runpy.run_path('mine.py')['main']()"]),
        (
            "import threading\nlock = threading.Lock()" + MODULE.replace('print("noise")', "lock.acquire()"),
            ["-c", "import mine; mine.main()"],
        ),
    ],
    ids=["script", "by path", "runpy", "imported"],
)
def test_it_works_wherever_the_function_was_defined(tmp_path, source, arguments):
    (tmp_path / "mine.py").write_text(source)
    assert subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True) == "Point(x=4)\n"


def test_an_async_closure_gets_its_context_and_returns_images():
    image = Image(b"\x89PNG...")

    async def draw(context: Context):
        return [context.deps, image, (n for n in [1])]

    with Server([Call("draw"), "Done."]) as server:
        result = Agent(server.model("anthropic"), tools=[tool(draw, isolate=True)]).run_sync(
            "Go.", deps="acme"
        )
    assert result.calls[0].result == '["acme","[image 1]",[1]]'
    assert sum(turn.images for turn in server.requests[1].turns) == 1


def test_a_method_runs_on_a_copy_of_its_instance():
    counter = Counter()
    assert (attempt(counter.bump, "bump", by=2).result, counter.n) == ("3", 1)


@pytest.mark.parametrize(("effect", "outcome"), [("read", "error"), ("write", "unknown")])
def test_a_crash_is_only_a_result(effect, outcome):
    record = attempt(tool(lambda: os._exit(7), name="f", isolate=True, effect=effect), "f")
    assert record.outcome == outcome and "exit status 7" in record.result


@pytest.mark.parametrize(("error", "outcome"), [(ValueError("no"), "error"), (TimeoutError("no"), "unknown")])
def test_an_exception_means_what_it_would_in_process(error, outcome):
    def f():
        raise error

    record = attempt(tool(f, isolate=True), "f")
    assert record.outcome == outcome and f"{type(error).__name__}: no" in record.result


def test_a_timeout_ends_the_call():
    record = attempt(tool(lambda: time.sleep(600), name="f", isolate=True, effect="read", timeout=0.2), "f")
    assert record.outcome == "error"


@pytest.fixture
def listener():
    """A process that runs `HOLD` stays connected to this until it dies."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


def assert_hangs_up(connection):
    with connection:
        connection.settimeout(20)
        assert connection.recv(1) == b""


async def test_cancelling_kills_the_child_and_its_children(listener):
    command = [sys.executable, "-c", HOLD, str(listener.getsockname()[1])]
    hold = tool(lambda: subprocess.run(command), name="hold", isolate=True, effect="read")
    run = asyncio.create_task(Agent(ScriptedModel([call("hold")]), tools=[hold]).run("Go."))
    connection, _ = await asyncio.to_thread(listener.accept)
    run.cancel()
    await asyncio.wait([run])
    assert_hangs_up(connection)


def test_the_child_dies_with_its_parent(listener):
    program = f"""
import asyncio, subprocess, sys, treadle
command = [sys.executable, "-c", {HOLD!r}, "{listener.getsockname()[1]}"]
asyncio.run(treadle.tool(lambda: subprocess.run(command), name="hold", isolate=True).invoke({{}}))
"""
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            connection, _ = listener.accept()
        finally:
            parent.kill()
    assert_hangs_up(connection)


def test_a_function_that_cannot_be_sent_is_an_error_at_definition():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"can't be isolated.*lock"):
        tool(lambda: lock.locked(), name="f", isolate=True)
