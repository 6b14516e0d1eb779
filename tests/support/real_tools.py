"""Using a tool as a run does, and watching the processes that it starts."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from support.needs import require
from treadle import Agent, Approve
from treadle.testing import ScriptedModel, call


def approve_all(pending, context):
    return Approve()


def agent_for(tools, *replies, **options):
    return Agent(ScriptedModel([*replies, "Done."]), tools=[tools], approve=approve_all, **options)


def use(tools, name, /, **arguments):
    """The record of one approved call: its `outcome` and `result`."""
    return agent_for(tools, call(name, **arguments)).run_sync("Go.").calls[0]


def results_sent(tools, reply):
    """The results of a reply's calls as the model gets them, pictures included."""
    model = ScriptedModel([reply, "Done."])
    Agent(model, tools=[tools], approve=approve_all).run_sync("Go.")
    return model.requests[-1].messages[-1].results


def require_sandbox():
    require(sys.platform == "linux" and shutil.which("bwrap"), "needs Linux and `apt install bubblewrap`")


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "-C", folder, *identity, *arguments], check=True, capture_output=True)


def processes_with(marker):
    """The ids of the live processes that have `marker` in their command line."""
    require(sys.platform == "linux", "needs Linux, for /proc")
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if str(marker).encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())
