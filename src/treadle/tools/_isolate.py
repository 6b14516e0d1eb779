"""Running one call in a child process that can be killed. This is no security boundary.

The job goes in on standard input, which then stays open so that the child notices our death. The answer
comes back already rendered, so no value is lost for want of a way to pickle it.
"""

import asyncio
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO, Any

import msgspec

from treadle.core._errors import ConfigError
from treadle.tools._outcome import (
    OutcomeUnknown,
    Rendered,
    ToolError,
    describe_failure,
    may_have_happened,
    render,
)
from treadle.tools._portable import pack
from treadle.tools._thread import in_thread
from treadle.tools._tool import call_through

_BOOT = (
    "import pickle, sys; sys.path[:], job = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve(job)"
)


class _Answer(msgspec.Struct):
    result: Rendered | None = None
    failure: str = ""
    in_doubt: bool = False


def check_portable(function: Callable[..., Any], name: str) -> None:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise ConfigError(f"Tool {name!r} can't be isolated: this program has no Python to start.")
    try:
        pack(function)
    except Exception as error:
        raise ConfigError(
            f"Tool {name!r} can't be isolated: it uses something that can't be sent to another process "
            f"({error}). Create that inside the function, or define the function at the top level of a "
            "module that can be imported."
        ) from None


async def run_isolated(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Rendered:
    """Cancelling this kills the child and the processes that it started."""
    try:
        job = pickle.dumps((sys.path, pack((function, args, kwargs))))
    except Exception as error:
        raise ToolError(f"The tool did not run: its inputs can't be sent to its process ({error}).") from None
    with tempfile.TemporaryFile() as answers:  # not a pipe, which a grandchild could hold open
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT], stdin=subprocess.PIPE, stdout=answers, start_new_session=True
        )
        ended = in_thread(lambda: _attend(child, job))
        try:
            await asyncio.shield(ended)
        except BaseException:
            _kill_tree(child.pid)
            await asyncio.wait([ended], timeout=1)
            raise
        return _read_answer(answers, child)


def _attend(child: subprocess.Popen[bytes], job: bytes) -> None:
    assert child.stdin is not None
    with suppress(OSError), child.stdin:
        child.stdin.write(job)
        child.stdin.flush()
        child.wait()
    child.wait()


def _read_answer(answers: IO[bytes], child: subprocess.Popen[bytes]) -> Rendered:
    answers.seek(0)
    try:
        answer = msgspec.msgpack.decode(answers.read(), type=_Answer)
    except msgspec.DecodeError:
        _kill_tree(child.pid)
        status = child.returncode
        how = f"signal {-status}: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        raise OutcomeUnknown(f"The tool's process crashed ({how}).") from None
    if answer.result is None:
        raise (OutcomeUnknown if answer.in_doubt else ToolError)(answer.failure)
    return answer.result


def _kill_tree(pid: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
    else:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a zombie
            os.killpg(pid, signal.SIGKILL)


def serve(job: bytes) -> None:
    """The child's side. The function gets an empty input, and what it prints goes to standard error."""
    sys.stdout.flush()
    lifeline, answers, pid = os.dup(0), os.dup(1), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    try:
        value = call_through(*pickle.loads(job))
        answer = _Answer(render(asyncio.run(_awaited(value)) if inspect.isawaitable(value) else value))
    except BaseException as error:
        answer = _Answer(None, describe_failure(error), may_have_happened(error))
    if os.getpid() == pid:  # a fork of the function's has no say
        with open(answers, "wb") as file:
            file.seek(0)
            file.write(msgspec.msgpack.encode(answer))
            file.truncate()


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    _kill_tree(os.getpid())
